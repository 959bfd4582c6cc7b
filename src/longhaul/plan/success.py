"""A stage's success conditions are a task of their own: its gate."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from longhaul.config.placeholders import CODE, PARAMS, named_in
from longhaul.config.success import Condition
from longhaul.plan.task import LocalFile, Task
from longhaul.schema import decisive
from longhaul.store.code import Code, named_files
from longhaul.store.variables import read_by, variable_digests

SUCCESS, SUBJECT = "success", "subject"

Source = TypeVar("Source", bound=Task | LocalFile)


def gated(
    subject: Source,
    conditions: Sequence[Condition],
    label: str,
    *,
    name: str = "",
    file_name: str | None = None,
    params: Mapping[str, Any] | None = None,
    with_code: Sequence[str] = (),
    secrets: Sequence[str] = (),
    untracked: Sequence[str] = (),
) -> Source:
    """The same task, with the same key, but what follows it waits for these conditions.

    `label` is their setting. A local file has no name as a task has, and needs `name`.
    `with_code` are the roles of the subject's inputs that its {code} is made from.
    """
    if not conditions:
        return subject
    settings: dict[str, Any] = {"conditions": decisive(conditions)}
    used = named_in(condition.sh or "" for condition in conditions)
    if named := {key: value for key, value in (params or {}).items() if f"{PARAMS}.{key}" in used}:
        settings["params"] = decisive(named)
    read = read_by(condition.sh or "" for condition in conditions)
    if variables := variable_digests(read.difference(secrets, untracked)):
        settings["environment"] = variables
    codes = []
    for condition, stated in zip(conditions, settings["conditions"], strict=True):
        if condition.code:
            codes.append(Code.of(label, named_files(label, condition.code)))
            stated["code"] = dict(codes[-1].sha256s)
    inputs: dict[str, Task | LocalFile] = {SUBJECT: subject}
    options: dict[str, Any] = {"label": label, "file_name": file_name, "secrets": list(secrets)}
    options["untracked"] = list(untracked)
    if file_name:
        settings["file_name"] = file_name
    borrows = any(CODE in named_in([each.sh or ""]) and not each.code for each in conditions)
    if borrows and isinstance(subject, Task):
        # The stage's own copy is no output, so it may be purged while the stage stays done.
        codes += subject.code
        inputs |= {role: each for role, each in subject.inputs.items() if role in with_code}
        options[CODE] = subject.settings.get(CODE)
    gate = Task(
        SUCCESS,
        f"{subject.name}.{subject.stage}" if isinstance(subject, Task) else name,
        settings,
        inputs,
        # A condition sees the files as they lie.
        layout={"layout": layout} if (layout := layout_seen(subject)) else {},
        options=options,
        code=tuple(codes),
    )
    return replace(subject, gate=gate)


def layout_seen(source: Task | LocalFile) -> dict[str, Any]:
    """What a command can see of how its files lie. A download's says only where it came from."""
    return source.layout if isinstance(source, Task) and source.stage != "download" else {}


def with_gates(source: Task | LocalFile) -> Iterator[tuple[Task | LocalFile, Task]]:
    """Each that has a gate, among `source` and all before it, with that gate."""
    left, seen = [source], set()
    while left:
        if id(each := left.pop()) not in seen:
            seen.add(id(each))
            left += each.inputs.values() if isinstance(each, Task) else ()
            if isinstance(each, Task) and each.is_own_gate:
                yield each, each
            if each.gate:
                yield each, each.gate
