"""Success checks. Each is a separate task, attached to the task or file that it checks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from longhaul.config.placeholders import CODE, PARAMS, named_in
from longhaul.config.success import Condition
from longhaul.plan.task import LocalFile, Task
from longhaul.schema import key_settings
from longhaul.store.code import Code, named_files
from longhaul.store.variables import read_by, variable_digests

SUCCESS, SUBJECT = "success", "subject"

Source = TypeVar("Source", bound=Task | LocalFile)


def with_success_check(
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
    """A copy of `subject`, with the same key, whose downstream tasks wait for these conditions.

    `label` is their key in the config. `name` is needed if the subject is a local file.
    `with_code` are the roles of the subject's inputs that its {code} is made from.
    """
    if not conditions:
        return subject
    settings: dict[str, Any] = {"conditions": key_settings(conditions)}
    used = named_in(condition.sh or "" for condition in conditions)
    if named := {key: value for key, value in (params or {}).items() if f"{PARAMS}.{key}" in used}:
        settings["params"] = key_settings(named)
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
        # The stage's copy of its code is not an output and may be purged, so the check freezes one.
        codes += subject.code
        inputs |= {role: each for role, each in subject.inputs.items() if role in with_code}
        options[CODE] = subject.settings.get(CODE)
    success_check = Task(
        SUCCESS,
        f"{subject.name}.{subject.stage}" if isinstance(subject, Task) else name,
        settings,
        inputs,
        # A condition sees the files' layout, so another layout is checked again.
        layout={"layout": layout} if (layout := layout_seen(subject)) else {},
        options=options,
        code=tuple(codes),
    )
    return replace(subject, success_check=success_check)


def layout_seen(source: Task | LocalFile) -> dict[str, Any]:
    """The layout that a command can observe. A download's layout is only its URL."""
    return source.layout if isinstance(source, Task) and source.stage != "download" else {}


def success_checks_of(source: Task | LocalFile) -> Iterator[tuple[Task | LocalFile, Task]]:
    """Yield (subject, check) for `source` and each of its ancestors that has a success check."""
    left, seen = [source], set()
    while left:
        if id(each := left.pop()) not in seen:
            seen.add(id(each))
            left += each.inputs.values() if isinstance(each, Task) else ()
            if isinstance(each, Task) and each.blocks_downstream:
                yield each, each
            if each.success_check:
                yield each, each.success_check
