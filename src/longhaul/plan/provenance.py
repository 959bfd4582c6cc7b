"""How a task's result came about, in a form that may be published."""

from typing import Any

from longhaul.fetch.addresses import public_address
from longhaul.plan.task import STAGE_VERSIONS, LocalFile, Task


def lineage(task: Task) -> list[dict[str, Any]]:
    """The task and all before it, earliest first. No password, query or folder is named."""
    earlier = {entry["key"]: entry for each in task.earlier_tasks for entry in lineage(each)}
    entry = {
        "stage": task.stage,
        "stage_version": STAGE_VERSIONS[task.stage],
        "name": task.name,
        "key": task.key,
        "settings": task.settings | task.layout,
        "inputs": {role: {"identity": source.identity} for role, source in task.inputs.items()},
    }
    urls = task.options.get("source", {}).get("url")
    if urls and task.stage == "download":
        entry["urls"] = [public_address(url) for url in urls if not url.startswith("file:")]
    local = {s.path.name: s.sha256 for s in task.inputs.values() if isinstance(s, LocalFile)}
    return [*earlier.values(), entry | ({"local_files": local} if local else {})]
