"""Why a task has to run, in plain words."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from longhaul import durable
from longhaul.plan.task import LocalFile, Task
from longhaul.schema import flattened
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.receipt import Receipt
from longhaul.store.redaction import HIDDEN_PART, redacted
from longhaul.store.staleness import changed_file

CHANGES_LISTED = 4
VALUE_CHARACTERS = 24
CODE_FILE = re.compile(r"(?:^|\.)code\.(.+)")
VARIABLE = re.compile(r"(?:^|\.)(?:environment\.|code\.\$)(\w+)$")
SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Change:
    task: str  # where the change originates: the task itself, or an upstream one
    what: str
    values: tuple[str, str] | None = None
    is_root_known: bool = True

    def describe(self, max_length: int | None = None) -> str:
        if self.values is None:
            return self.what
        cut = (
            v if max_length is None or len(v) <= max_length else f"{v[: max_length - 1]}…"
            for v in self.values
        )
        return f"{self.what}: {' → '.join(cut)}"


def why(task: Task, store: Store, published_keys: Collection[str]) -> str:
    """Why the task has to run.

    It is compared with its version in `published_keys`, if any, since users think of what is in
    results/ as "the last run".
    """
    if reason := rerun_reason(store.folder(task.stage, task.name, task.key)):
        return reason
    published = (store.folder(task.stage, task.name, key) for key in published_keys)
    earlier = [r for each in published if each.name == task.name and (r := each.receipt())]
    earlier = earlier or [
        r for f in store.folders_named(task.stage, task.name) if (r := f.receipt())
    ]
    if not earlier:
        return "it has not been run yet"
    last = max(earlier, key=lambda receipt: receipt.run["finished"])
    lines = (change.describe(VALUE_CHARACTERS) for change in changes(task, last, store))
    return _abbreviated(list(dict.fromkeys(lines)))


def rerun_reason(folder: TaskFolder) -> str | None:
    """Why a task must run again, if it has run or started before under this same key."""
    if receipt := folder.receipt():
        if missing := receipt.missing(folder.path):
            return f"purged from the store: {_abbreviated(missing)}"
        if folder.finished():
            return "an input is being rebuilt, so it reruns if that input changes"
        if file := changed_file(receipt):
            return f"the content of {file} has changed"
        return "an input was rebuilt, and its content changed"
    if damage := durable.read_json(folder.damage_path):
        return f"found damaged, and set aside: {_abbreviated(damage.get('files', []))}"
    if folder.work.exists():
        return "it was started but not finished, so it resumes"
    return None


def changes(task: Task, before: Receipt, store: Store) -> list[Change]:
    """What differs from an earlier run, followed upstream to its cause."""
    return list(dict.fromkeys(_changes(task, before, store, set())))


def _changes(
    task: Task, before: Receipt, store: Store, followed: set[tuple[Task, str]]
) -> Iterator[Change]:
    title = f"{task.stage} {task.name}"
    own = _setting_changes(title, redacted(before.settings), task.recorded)
    if before.stage_version != task.version:
        own.append(Change(title, f"this longhaul has a newer {task.stage} stage"))
    yield from own
    old_inputs = {role: source["identity"] for role, source in before.inputs.items()}
    new_inputs = {role: source.identity for role, source in task.inputs.items()}
    if not own and old_inputs == new_inputs and before.key != task.key:
        yield Change(title, "a hidden value has changed")
    for role, source in task.inputs.items():
        if role not in old_inputs:
            yield Change(title, f"it has the new input {role}")
        elif old_inputs[role] == new_inputs[role]:
            continue
        elif isinstance(source, LocalFile):
            yield Change(title, f"the content of {source.path} has changed")
        # Follow each input once: a DAG can have far more paths than tasks.
        elif (source, key := before.inputs[role]["key"]) in followed:
            continue
        elif earlier := store.find(key, [source.stage]):
            followed.add((source, key))
            yield from _changes(source, earlier, store, followed)
        else:
            what = f"its input, {source.stage} {source.name}, has changed"
            yield Change(title, what, is_root_known=False)
    yield from (
        Change(title, f"it no longer has the input {role}")
        for role in old_inputs
        if role not in new_inputs
    )


def _setting_changes(title: str, before: dict[str, Any], after: dict[str, Any]) -> list[Change]:
    if before == after:
        return []
    steps = [
        ", ".join(step["step"] for step in each.get("prepare", [])) for each in (before, after)
    ]
    found = []
    if steps[0] != steps[1]:
        found.append(Change(title, f"prepare: [{steps[0]}] → [{steps[1]}]"))
        before, after = before | {"prepare": []}, after | {"prepare": []}
    old, new = flattened(before), flattened(after)
    return found + [
        _setting_change(title, name, old.get(name), new.get(name))
        for name in old | new
        if old.get(name) != new.get(name)
    ]


def _setting_change(title: str, name: str, old: Any, new: Any) -> Change:
    if variable := VARIABLE.search(name):
        how = "has changed" if old and new else "is set now" if new else "is no longer set or used"
        return Change(title, f"${variable[1]} {how}")
    if (file := CODE_FILE.search(name)) and SHA256.fullmatch(str(old or new)):
        how = (
            "has been edited"
            if old and new
            else "was added to its code"
            if new
            else "is no longer used"
        )
        return Change(title, f"{file[1]} {how}")
    if old and new and HIDDEN_PART.search(f"{old} {new}"):
        return Change(title, f"{name} has changed")
    if name == "address" and old and new:
        return Change(title, "its first URL has changed")
    return Change(title, name, (_format_value(old), _format_value(new)))


def _format_value(value: Any) -> str:
    if isinstance(value, str) and value.isprintable():
        return value
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _abbreviated(items: list[str]) -> str:
    more = len(items) - CHANGES_LISTED
    return "; ".join(items[:CHANGES_LISTED]) + (f"; and {more} more" if more > 0 else "")
