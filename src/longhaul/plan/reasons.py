"""Why a task has to run, in plain words."""

import json
from collections.abc import Collection
from typing import Any

from longhaul.plan.task import STAGE_VERSIONS, LocalFile, Task
from longhaul.schema import flattened
from longhaul.store.folders import Store
from longhaul.store.receipt import Receipt

CHANGES_LISTED = 4
VALUE_CHARACTERS = 24


def why(task: Task, store: Store, shown_keys: Collection[str]) -> str:
    """`shown_keys` are the tasks in results/, which users take for "the last run"."""
    folder = store.folder(task.stage, task.name, task.key)
    if receipt := folder.receipt():
        return f"purged from the store: {_some(receipt.missing(folder.path))}"
    if folder.work.exists():
        return "it was begun and not finished, and carries on"
    earlier = [r for each in store.namesakes(task.stage, task.name) if (r := each.receipt())]
    if not earlier:
        return "it has not been run yet"
    last = max(earlier, key=lambda receipt: (receipt.key in shown_keys, receipt.run["finished"]))
    return _some(list(dict.fromkeys(_changes(task, last, store))))


def _changes(task: Task, before: Receipt, store: Store) -> list[str]:
    """What differs from an earlier run, followed upstream to its cause."""
    changes = _setting_changes(before.settings, task.settings | task.layout)
    if before.stage_version != STAGE_VERSIONS[task.stage]:
        changes.append(f"this longhaul has a newer {task.stage} stage")
    for role, source in task.inputs.items():
        was = before.inputs.get(role)
        if was is None:
            changes.append(f"it has the new input {role}")
        elif was["identity"] == source.identity:
            continue
        elif isinstance(source, LocalFile):
            changes.append(f"the content of {source.path} has changed")
        elif earlier := store.folder(source.stage, source.name, was["key"]).receipt():
            changes += _changes(source, earlier, store)
        else:
            changes.append(f"its input, {source.stage} {source.name}, has changed")
    changes += [
        f"it has lost the input {role}" for role in before.inputs if role not in task.inputs
    ]
    return changes


def _setting_changes(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    steps = [[step["step"] for step in each.get("prepare", [])] for each in (before, after)]
    changes = []
    if steps[0] != steps[1]:
        changes.append(f"prepare: [{', '.join(steps[0])}] → [{', '.join(steps[1])}]")
        before, after = before | {"prepare": []}, after | {"prepare": []}
    old, new = flattened(before), flattened(after)
    return changes + [
        f"{name}: {_shown(old.get(name))} → {_shown(new.get(name))}"
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _shown(value: Any) -> str:
    text = "unset" if value is None else value if isinstance(value, str) else json.dumps(value)
    return text if len(text) <= VALUE_CHARACTERS else f"{text[: VALUE_CHARACTERS - 1]}…"


def _some(items: list[str]) -> str:
    more = len(items) - CHANGES_LISTED
    return "; ".join(items[:CHANGES_LISTED]) + (f"; and {more} more" if more > 0 else "")
