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
from longhaul.store.outdating import changed_file
from longhaul.store.receipt import Receipt
from longhaul.store.redaction import HIDDEN_PART, redacted

CHANGES_LISTED = 4
VALUE_CHARACTERS = 24
CODE_FILE = re.compile(r"(?:^|\.)code\.(.+)")
VARIABLE = re.compile(r"(?:^|\.)(?:environment\.|code\.\$)(\w+)$")
SHA256 = re.compile(r"[0-9a-f]{64}")


@dataclass(frozen=True)
class Change:
    task: str  # where it has its root: the task itself, or an earlier one
    what: str
    values: tuple[str, str] | None = None
    is_root_known: bool = True

    def in_words(self, most: int | None = None) -> str:
        if self.values is None:
            return self.what
        cut = (v if most is None or len(v) <= most else f"{v[: most - 1]}…" for v in self.values)
        return f"{self.what}: {' → '.join(cut)}"


def why(task: Task, store: Store, shown_keys: Collection[str]) -> str:
    """`shown_keys` are the tasks in results/, which users take for "the last run"."""
    if reason := own_history(store.folder(task.stage, task.name, task.key)):
        return reason
    shown = (store.folder(task.stage, task.name, key) for key in shown_keys)
    earlier = [r for each in shown if each.name == task.name and (r := each.receipt())]
    earlier = earlier or [r for f in store.namesakes(task.stage, task.name) if (r := f.receipt())]
    if not earlier:
        return "it has not been run yet"
    last = max(earlier, key=lambda receipt: receipt.run["finished"])
    lines = (change.in_words(VALUE_CHARACTERS) for change in changes(task, last, store))
    return _some(list(dict.fromkeys(lines)))


def own_history(folder: TaskFolder) -> str | None:
    """The reason, if this very task has been run or begun before."""
    if receipt := folder.receipt():
        if missing := receipt.missing(folder.path):
            return f"purged from the store: {_some(missing)}"
        if folder.finished():
            return "what it was made from is made again, so it is repeated if that differs"
        if file := changed_file(receipt):
            return f"the content of {file} has changed"
        return "what it was made from has been made again, with other bytes"
    if damage := durable.read_json(folder.damage_path):
        return f"found damaged, and set aside: {_some(damage.get('files', []))}"
    if folder.work.exists():
        return "it was begun and not finished, and carries on"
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
    were = {role: source["identity"] for role, source in before.inputs.items()}
    are = {role: source.identity for role, source in task.inputs.items()}
    if not own and were == are and before.key != task.key:
        yield Change(title, "a hidden value has changed")
    for role, source in task.inputs.items():
        if role not in were:
            yield Change(title, f"it has the new input {role}")
        elif were[role] == are[role]:
            continue
        elif isinstance(source, LocalFile):
            yield Change(title, f"the content of {source.path} has changed")
        # Stages may be joined by far more paths than there are stages.
        elif (source, key := before.inputs[role]["key"]) in followed:
            continue
        elif earlier := store.find(key, [source.stage]):
            followed.add((source, key))
            yield from _changes(source, earlier, store, followed)
        else:
            what = f"its input, {source.stage} {source.name}, has changed"
            yield Change(title, what, is_root_known=False)
    yield from (Change(title, f"it has lost the input {role}") for role in were if role not in are)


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
        how = "has changed" if old and new else "is set now" if new else "is not set or used now"
        return Change(title, f"${variable[1]} {how}")
    if (file := CODE_FILE.search(name)) and SHA256.fullmatch(str(old or new)):
        how = (
            "has been edited" if old and new else "is new to its code" if new else "is not used now"
        )
        return Change(title, f"{file[1]} {how}")
    if old and new and HIDDEN_PART.search(f"{old} {new}"):
        return Change(title, f"{name} has changed")
    if name == "address" and old and new:
        return Change(title, "its first address has changed")
    return Change(title, name, (_shown(old), _shown(new)))


def _shown(value: Any) -> str:
    if isinstance(value, str) and value.isprintable():
        return value
    return "unset" if value is None else json.dumps(value, ensure_ascii=False)


def _some(items: list[str]) -> str:
    more = len(items) - CHANGES_LISTED
    return "; ".join(items[:CHANGES_LISTED]) + (f"; and {more} more" if more > 0 else "")
