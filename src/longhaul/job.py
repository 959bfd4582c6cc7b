"""A stage's argument, `Job`, and its return value, `Outcome`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import natural_order
from longhaul.formats.members import (
    FILE_ROLE,
    Files,
    Member,
    member_name,
    members_in,
    members_of,
    single_member,
)
from longhaul.formats.plain_npz import stored_arrays
from longhaul.importing import import_object
from longhaul.preemption import Preemption
from longhaul.schema import checksum
from longhaul.stage import Stage
from longhaul.store import libraries
from longhaul.store.description import Description
from longhaul.store.digests import DIGESTS, cached_digest, signature
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.lease import Lease
from longhaul.store.listings import last_listing, list_folder
from longhaul.store.receipt import Receipt


@dataclass(frozen=True)
class Outcome:
    outputs: Mapping[Path, str | None]  # each file's sha256, if the stage already has it
    facts: dict[str, Any] = field(default_factory=dict)
    rounding: dict[str, Any] = field(default_factory=dict)  # what may affect the last bits
    inputs: dict[str, Any] | None = None  # the receipt's inputs, if copied from another job


@dataclass(frozen=True)
class TaskInput:
    path: Path
    receipt: Receipt

    @property
    def digest(self) -> str:
        return self.receipt.digest

    def members(self) -> dict[str, Member]:
        return members_in(self.path, self.receipt.outputs)


class LocalInput:
    """A user's file, which may change at any time."""

    def __init__(self, path: Path, sha256: str, digests: Path, linked: Any = None) -> None:
        self.path, self.digest, self._digests = path, sha256, digests
        # The files that it links to. A missing one is an error only when it is read.
        self.linked: dict[str, str] = dict(linked or {})
        self._linked_inputs = [
            LocalInput(Path(p), digest, digests)
            for p, digest in self.linked.items()
            if Path(p).exists()
        ]
        self._checked_signature: list[int] | None = None
        self.check()

    def check(self, only: Collection[Path] | None = None) -> None:
        """Raise if the input has changed. For a folder, `only` limits the files to check."""
        now = signature(self.path) if self.path.is_file() else None
        if now is None or (
            now != self._checked_signature
            and cached_digest(self.path, self._digests) != self.digest
        ):
            raise _changed_error(self.path)
        self._checked_signature = now
        for other in self._linked_inputs:
            other.check()

    def members(self) -> dict[str, Member]:
        return single_member(self.path, self.digest, self.linked)


class LocalFolder(LocalInput):
    """A user's folder as it was when planned. Files added since are left for the next command."""

    def __init__(self, path: Path, sha256: str, digests: Path) -> None:
        listing = last_listing(path, digests)
        if listing is None or listing.digest != sha256:
            listing = list_folder(path, digests)
        if listing.digest != sha256:
            raise _changed_error(path)
        self._listing = listing
        super().__init__(path, sha256, digests)

    def check(self, only: Collection[Path] | None = None) -> None:
        if file := self._listing.first_changed(only):
            raise _changed_error(file)

    def members(self) -> dict[str, Member]:
        return members_of(self._listing)


class LocalNpz(LocalInput):
    """A user's uncompressed .npz file, whose arrays are read where they lie."""

    def __init__(self, path: Path, sha256: str, digests: Path) -> None:
        super().__init__(path, sha256, digests)
        self.arrays = stored_arrays(path)
        self.check()

    def members(self) -> dict[str, Member]:
        spans = {name: self.arrays[name].span for name in sorted(self.arrays, key=natural_order)}
        return {
            member_name(name): Member(self.path, checksum([self.digest, name]), at.offset, at.size)
            for name, at in spans.items()
        }


def _changed_error(path: Path) -> LonghaulError:
    return LonghaulError(
        f"{path} has changed or gone since this job was planned. Run the same command again."
    )


@dataclass(frozen=True)
class Job:
    description: Description
    store: Store
    folder: TaskFolder
    inputs: Mapping[str, TaskInput | LocalInput]
    lease: Lease
    threads: int
    preemption: Preemption = field(default_factory=Preemption)

    @property
    def cache(self) -> Store:
        """Where to look for earlier work to reuse. For a forced job, that is not the real store."""
        return self.folder.store or self.store

    @property
    def settings(self) -> dict[str, Any]:
        return self.description.settings

    @property
    def options(self) -> dict[str, Any]:
        return self.description.options

    @property
    def inputs_digest(self) -> str:
        """Identifies the inputs of a checkpoint, since a rebuilt input may differ in rounding."""
        digests = {role: source.digest for role, source in self.inputs.items()}
        for role, source in self.inputs.items():
            if isinstance(source, LocalInput) and source.linked:
                digests[role] += "".join(sha256 for _, sha256 in sorted(source.linked.items()))
        return checksum(digests)

    def guard(self, only: Collection[Path] | None = None) -> None:
        """Call before saving. Raises if the lease is lost, or a local input has changed.

        `only` limits the check of a folder to the files that the saved work was made from.
        """
        self.lease.check()
        for source in self.inputs.values():
            if isinstance(source, LocalInput):
                source.check(only)

    def task(self, role: str) -> TaskInput:
        source = self.inputs[role]
        assert isinstance(source, TaskInput)
        return source

    def task_folders(self) -> dict[str, Path]:
        return {role: source.path for role, source in self.inputs.items()}

    def files(self) -> Files:
        members = {
            role.removeprefix(FILE_ROLE): source.members()
            for role, source in self.inputs.items()
            if role.startswith(FILE_ROLE)
        }
        folders = (f for f in members if isinstance(self.inputs[FILE_ROLE + f], LocalFolder))
        dataset, listed_in = self.options["dataset"], self.options.get("listed_in", {})
        return Files(dataset, members, folders=frozenset(folders), listed_in=listed_in)


def run_stage(stage: Stage, job: Job) -> Outcome:
    outcome: Outcome = import_object(stage.run)(job)
    return replace(outcome, rounding=libraries.in_use() | outcome.rounding)


def open_inputs(description: Description, store: Store) -> dict[str, TaskInput | LocalInput]:
    inputs: dict[str, TaskInput | LocalInput] = {}
    for role, source in description.inputs.items():
        digests = Path(description.state) / DIGESTS
        if "folder" in source:
            inputs[role] = LocalFolder(Path(source["folder"]), source["sha256"], digests)
            continue
        if "npz" in source:
            inputs[role] = LocalNpz(Path(source["npz"]), source["sha256"], digests)
            continue
        if "path" in source:
            path, linked = Path(source["path"]), source.get("linked")
            inputs[role] = LocalInput(path, source["sha256"], digests, linked)
            continue
        folder = store.folder(source["stage"], source["name"], source["key"])
        receipt = folder.finished()
        if receipt is None:
            raise LonghaulError(
                f"{folder.path} has been purged or outdated since this job was planned. Run the "
                "same command again to rebuild it."
            )
        _check_unmodified(folder, receipt, digests)
        inputs[role] = TaskInput(folder.path, receipt)
    return inputs


def _check_unmodified(folder: TaskFolder, receipt: Receipt, digests: Path) -> None:
    """Only files newer than the receipt are hashed, since hashing all would slow every job."""
    finished_ns = folder.receipt_path.stat().st_mtime_ns
    for name, output in receipt.outputs.items():
        path = folder.path / name
        is_later = path.stat().st_mtime_ns > finished_ns
        if is_later and cached_digest(path, digests) != output["sha256"]:
            raise LonghaulError(
                f"{path} has been modified since its task wrote it. Run `longhaul verify` to set "
                "it aside, and then run the same command again."
            )
