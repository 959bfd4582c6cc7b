"""A task is one stage with its settings and inputs. Its key is a checksum of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from longhaul.config.resources import Resources
from longhaul.errors import LonghaulError
from longhaul.schema import checksum
from longhaul.store.code import Code
from longhaul.store.folders import folder_name
from longhaul.store.listings import Listing
from longhaul.store.redaction import redacted

# Raise a stage's version when the same settings and inputs come to give another result. Nothing
# else about an upgrade changes a key. tests/workflow/test_stage_versions.py guards them.
STAGE_VERSIONS = {
    "download": 1,
    "simulate": 1,
    "decompress": 1,
    "reconstruct": 2,
    "prepare": 4,
    "shard": 3,
    "join": 1,
    "export": 1,
    "train": 2,
    "infer": 1,
    "run": 1,
    "success": 1,
}
# Where only some of a stage's tasks come out otherwise, only those run again. A scope is a model's
# name, or a kind of dataset. To raise a whole stage, take a number above all of its rows here.
SCOPED_VERSIONS: dict[tuple[str, str], int] = {
    ("prepare", "scan"): 5,
    ("prepare", "misread"): 5,
    ("train", "ptychonn"): 3,
    ("infer", "ptychonn"): 2,
    ("infer", "autophasenn"): 2,
}
ONE_THREAD = Resources(threads=1)


def stage_version(stage: str, scope: str = "") -> int:
    return max(STAGE_VERSIONS[stage], SCOPED_VERSIONS.get((stage, scope), 0))


@dataclass(frozen=True)
class LocalFile:
    """A file or folder that is read where it lies. It stands for the task of its identity."""

    identity: str
    path: Path
    sha256: str
    absence: str | None = None  # the error, if it is gone; that matters only to a job that reads it
    listing: Listing | None = None  # of a folder
    gate: "Task | None" = None  # as a task's
    linked: Mapping[str, str] = field(default_factory=dict)  # files that it links to → their sha256

    def require(self) -> Path:
        if self.absence:
            raise LonghaulError(self.absence)
        return self.path


@dataclass(frozen=True, eq=False)
class Task:
    stage: str
    name: str
    settings: dict[str, Any]
    inputs: Mapping[str, "Task | LocalFile"] = field(default_factory=dict)
    # Settings that decide how the result lies in files, but not what it is.
    layout: dict[str, Any] = field(default_factory=dict)
    # All else that the job needs to know. None of it may change the result.
    options: dict[str, Any] = field(default_factory=dict)
    resources: Resources = ONE_THREAD
    # Raises if the task is sure to fail. It is called only if the task has to run.
    check: Callable[[], None] = lambda: None
    # The results folder and the place in it that show this task.
    shown_in: tuple[Path, str] | None = None
    # Users' files, frozen before its job is submitted. Its settings must hold their digests.
    code: tuple[Code, ...] = ()
    # Its success conditions, which all that follows it waits for. They are in no key but their own.
    gate: "Task | None" = None
    # Whether all that follows it waits for it as for a gate, even what is done already.
    is_own_gate: bool = False
    scope: str = ""  # see SCOPED_VERSIONS

    @property
    def version(self) -> int:
        return stage_version(self.stage, self.scope)

    @cached_property
    def identity(self) -> str:
        """What later tasks are keyed by. So other compression, say, retrains nothing."""
        inputs = {role: source.identity for role, source in self.inputs.items()}
        return checksum([self.stage, self.version, self.settings, inputs])

    @cached_property
    def key(self) -> str:
        return checksum([self.identity, self.layout]) if self.layout else self.identity

    @property
    def recorded(self) -> dict[str, Any]:
        """Its settings as its receipt has them."""
        return dict(redacted(self.settings | self.layout))

    @property
    def label(self) -> str:
        return folder_name(self.name, self.key)

    @property
    def earlier_tasks(self) -> list["Task"]:
        return [source for source in self.inputs.values() if isinstance(source, Task)]
