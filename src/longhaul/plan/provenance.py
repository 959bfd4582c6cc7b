"""A task's provenance, without secrets, for an exported dataset."""

from typing import Any

from longhaul.fetch.addresses import public_address
from longhaul.plan.task import LocalFile, Task
from longhaul.store.redaction import redacted


def lineage(task: Task) -> list[dict[str, Any]]:
    """The task and its ancestors, earliest first, without secrets or local folders."""
    entries: dict[str, dict[str, Any]] = {}

    def walk(each: Task) -> None:
        if each.key not in entries:
            for earlier in each.input_tasks:
                walk(earlier)
            entries[each.key] = _entry(each)

    walk(task)
    return list(entries.values())


def _entry(task: Task) -> dict[str, Any]:
    settings = task.settings | task.layout
    entry = {
        "stage": task.stage,
        "stage_version": task.version,
        "name": task.name,
        "key": task.key,
        "settings": redacted(settings),
        "inputs": {role: {"identity": source.identity} for role, source in task.inputs.items()},
    }
    urls = task.options.get("source", {}).get("url")
    if urls and task.stage == "download":
        entry["urls"] = [public_address(url) for url in urls if not url.startswith("file:")]
    local = {s.path.name: s.sha256 for s in task.inputs.values() if isinstance(s, LocalFile)}
    return entry | ({"local_files": local} if local else {})
