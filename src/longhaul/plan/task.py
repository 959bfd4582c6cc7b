"""A task is one stage with its settings and inputs. Its key is a checksum of them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from longhaul import registry
from longhaul.config.resources import Resources
from longhaul.errors import LonghaulError
from longhaul.schema import checksum
from longhaul.stage import Stage
from longhaul.store.code import Code
from longhaul.store.folders import folder_name
from longhaul.store.listings import Listing
from longhaul.store.redaction import redacted

ONE_THREAD = Resources(threads=1)


@dataclass(frozen=True)
class LocalFile:
    """A file or folder that is read in place. It stands in for the task with its identity."""

    identity: str
    path: Path
    sha256: str
    absence: str | None = None  # the error if it is missing, raised only for a job that reads it
    listing: Listing | None = None  # for a folder
    success_check: "Task | None" = None
    linked: Mapping[str, str] = field(default_factory=dict)  # each linked file's sha256
    is_plain_npz: bool = False  # whether its arrays are its members, as if it had been unpacked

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
    # Settings that change how the result is stored, such as compression, but not its values.
    layout: dict[str, Any] = field(default_factory=dict)
    # Everything else that the job needs. None of it may change the result.
    options: dict[str, Any] = field(default_factory=dict)
    resources: Resources = ONE_THREAD
    # Raises if the task is certain to fail. It is called only if the task has to run.
    check: Callable[[], None] = lambda: None
    # The results folder, and the subfolder in it, that this task's outputs are copied to.
    publish_to: tuple[Path, str] | None = None
    # Users' code, snapshotted before the job is submitted. `settings` must hold its digests.
    code: tuple[Code, ...] = ()
    # Downstream tasks wait for this check. Its conditions enter no key but the check's own.
    success_check: "Task | None" = None
    # Whether downstream tasks, even finished ones, wait for this task as for a success check.
    blocks_downstream: bool = False
    scope: str = ""  # a model's name or a kind of dataset, which may have its own version

    @property
    def declared(self) -> Stage:
        return registry.stage(self.stage)

    @property
    def version(self) -> int:
        return registry.stage_version(self.stage, self.scope)

    @cached_property
    def identity(self) -> str:
        """The key without `layout`. Downstream keys use it, so recompressing retrains nothing."""
        inputs = {role: source.identity for role, source in self.inputs.items()}
        return checksum([self.stage, self.version, self.settings, inputs])

    @cached_property
    def key(self) -> str:
        return checksum([self.identity, self.layout]) if self.layout else self.identity

    @property
    def recorded(self) -> dict[str, Any]:
        """The settings as the receipt records them, with secrets redacted."""
        return dict(redacted(self.settings | self.layout))

    @property
    def label(self) -> str:
        return folder_name(self.name, self.key)

    @property
    def input_tasks(self) -> list["Task"]:
        return [source for source in self.inputs.values() if isinstance(source, Task)]
