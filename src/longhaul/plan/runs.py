"""The tasks of a `run` list of shell stages."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from longhaul.config.placeholders import CODE, STAGES
from longhaul.config.resources import Resources
from longhaul.config.run import RunStage
from longhaul.config.success import Condition
from longhaul.errors import LonghaulError
from longhaul.fetch.git import Repository, local_commit
from longhaul.plan.success import layout_seen, with_success_check
from longhaul.plan.task import LocalFile, Task
from longhaul.schema import checksum, key_settings
from longhaul.store.code import Code, named_files
from longhaul.store.variables import SEARCH_PATHS, read_by, variable_digests, worth_keying
from longhaul.usercode import syntax

RUN = "run"
# The roles of the inputs that no placeholder names.
AFTER, GIT = "after", "git"
VARIABLE = re.compile(r"\$\{?(\w+)\}?")


class Named(NamedTuple):
    """What a placeholder stands for. `seen_as` goes to stages/commands/inputs.py."""

    source: Task | LocalFile
    seen_as: dict[str, Any]


@dataclass(frozen=True)
class RunList:
    """Tasks are planned lazily, so a later stage's missing files do not block an earlier one."""

    name: str
    label: str  # of the dataset or experiment in the config
    stages: Sequence[RunStage]
    # Resolves the placeholders that name something outside the list, such as {model}.
    named: Callable[[str], Named | None] = lambda _: None
    results: Path | None = None
    resources: Resources = field(default_factory=Resources)
    success: Sequence[Condition] = ()  # added to those of the last stage
    site_setup: Sequence[str] = ()  # for the stages that have none of their own
    _tasks: dict[str, Task] = field(default_factory=dict, init=False)

    @property
    def names(self) -> list[str]:
        return [stage.name for stage in self.stages]

    @property
    def tasks(self) -> dict[str, Task]:
        return {name: self.task(name) for name in self.names}

    def task(self, name: str) -> Task:
        if name not in self._tasks:
            self._tasks[name] = self._plan(self.names.index(name))
        return self._tasks[name]

    def _plan(self, index: int) -> Task:
        stage = self.stages[index]
        name, label = f"{self.name}.{stage.name}", f"{self.label}.run[{index}]"
        named = {role: each for role in stage.placeholders if (each := self._named(role))}
        inputs = {role: each.source for role, each in named.items()}
        if index:
            inputs[AFTER] = self.task(self.stages[index - 1].name)
        if stage.git:
            inputs[GIT] = _plan_checkout(f"{name}.git", f"{label}.git", stage.git)
        code = Code.of(label, named_files(f"{label}.code", stage.code)) if stage.code else None
        settings = key_settings(stage) | {CODE: dict(code.sha256s) if code else None}
        settings |= _as_seen(named) | {"env_order": _order_of(stage.env)}
        resources = Resources(**self.resources.given | stage.resources.given)
        setup = resources.setup if "setup" in resources.given else self.site_setup
        settings["environment"] = variable_digests(_variables_read(stage, code), setup)
        task = Task(
            RUN,
            name,
            {key: value for key, value in settings.items() if value},
            inputs,
            options={
                "label": f"{label} ({stage.name})",
                "save_s": stage.save_s,
                "secrets": sorted(_secrets(stage)),
                "untracked": list(stage.untracked),
                "seen_as": {role: each.seen_as for role, each in named.items()},
            },
            resources=resources,
            publish_to=(self.results, stage.name) if self.results else None,
            code=(code,) if code else (),
        )
        extra = self.success if stage is self.stages[-1] else ()
        where = f"{self.label if extra and not stage.success else label}.success"
        return with_success_check(
            task,
            (*stage.success, *extra),
            where,
            params=stage.params,
            with_code=[GIT],
            secrets=stage.secrets,
            untracked=stage.untracked,
        )

    def _named(self, placeholder: str) -> Named | None:
        kind, _, name = placeholder.partition(".")
        if kind == STAGES and name in self.names:
            return Named(self.task(name), {})
        return self.named(placeholder)


def _as_seen(named: Mapping[str, Named]) -> dict[str, Any]:
    """The inputs' layouts and file names: a command sees them, but identities omit them."""
    layouts, names = {}, {}
    for role, (source, seen_as) in named.items():
        if layout := layout_seen(source):
            layouts[role] = layout
        # The names of a folder's or a list's files are in its identity already.
        if isinstance(source, Task):
            is_many = "list" in source.inputs or "addresses" in source.settings
        else:
            is_many = bool(source.listing)
        if seen_as.get("name") and not is_many:
            names[role] = seen_as["name"]
    return {"layout_of": layouts, "name_of": names}


def _variables_read(stage: RunStage, code: Code | None) -> set[str]:
    """The environment variables that the stage reads, other than secret and untracked ones."""
    taken, given = read_by(stage.command), set[str]()
    for name, path in code.paths.items() if code else ():
        # The file may not parse, if it is written for another Python version.
        with suppress(LonghaulError):
            taken |= (
                worth_keying(syntax.variables(syntax.parsed(path, name)))
                if name.endswith(".py")
                else set()
            )
    taken -= stage.env.keys()
    for name, text in stage.env.items():
        # A search path that it only extends is inherited in any case.
        taken |= _named_in(text) - given - {name}.intersection(SEARCH_PATHS)
        given.add(name)
    return taken - _secrets(stage) - set(stage.untracked)


def _secrets(stage: RunStage) -> set[str]:
    """With `env: {API_TOKEN: $MY_TOKEN}`, to declare either name declares both."""
    declared = set(stage.secrets)
    return declared.union(*(_named_in(stage.env.get(name, "")) for name in declared))


def _named_in(text: str) -> set[str]:
    return set(VARIABLE.findall(text.replace("$$", "")))


def _order_of(env: Mapping[str, str]) -> list[str]:
    """The order of `env` enters the key only if one variable refers to another."""
    read = {(n, o) for n, text in env.items() for o in VARIABLE.findall(text)}
    return list(env) if any(other in env and other != name for name, other in read) else []


def _plan_checkout(name: str, label: str, repository: Repository) -> Task:
    if repository.folder and not repository.is_pinned:
        repository = repository.model_copy(update={"commit": local_commit(repository, label)})
    # Keyed by its commit if pinned, or else by a hash of its URL, which may hold a password.
    known_by = {"address": checksum(repository.url), "ref": repository.commit or repository.ref}
    settings = key_settings({"commit": repository.commit} if repository.is_pinned else known_by)
    return Task(
        "download", name, {GIT: settings}, options={"label": label, GIT: repository.model_dump()}
    )
