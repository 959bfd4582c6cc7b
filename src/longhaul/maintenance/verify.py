"""Finds stored files whose content does not match their receipts."""

import errno
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.maintenance.sizes import Inode, inode_of
from longhaul.plan.success import SUCCESS
from longhaul.progress import Progress
from longhaul.store import ownership
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.parts import PartPool
from longhaul.store.receipt import RECEIPT, Receipt
from longhaul.store.results import Results

FILES_AT_ONCE = 4


@dataclass(frozen=True)
class Damage:
    path: Path
    inode: Inode
    problem: str
    sha256: str = ""  # the expected digest, or its prefix

    @property
    def is_still_there(self) -> bool:
        try:
            return inode_of(self.path.stat()) == self.inode
        except FileNotFoundError:
            return False


@dataclass
class Findings:
    tasks: int = 0
    files: int = 0
    bytes: int = 0  # a hard-linked file is read, and counted, once
    # Tasks outside the targets come first: once the others are repaired, nothing leads to them.
    damaged: dict[TaskFolder, list[Damage]] = field(default_factory=dict)
    parts: list[Damage] = field(default_factory=list)
    copies: dict[Path, list[Damage]] = field(default_factory=dict)  # by results folder
    purged: dict[TaskFolder, list[str]] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    made_from_damaged: list[TaskFolder] = field(default_factory=list)


def all_folders(store: Store) -> list[TaskFolder]:
    folders = (folder for stage in store.stages for folder in store.folders(stage))
    return [folder for folder in folders if ownership.is_ours(folder.path)]


def verify_files(
    store: Store, folders: Sequence[TaskFolder], results: Iterable[Path], *, all_parts: bool
) -> Findings:
    """Checks files without changing any.

    Damage is traced to every task and part with that digest.
    """
    found = Findings()
    reader, receipts = _Reader(found), {folder: folder.receipt() for folder in folders}
    copies = {folder: Results(folder).copies() for folder in results}
    outputs = {folder: _outputs(folder, receipt) for folder, receipt in receipts.items() if receipt}
    parts = {
        path: {"sha256": PartPool.sha256_start(path)} for path in PartPool(store.parts).files()
    }
    # A part that only the pool links to is in no task's receipt.
    checked_parts = {path: each for path, each in parts.items() if all_parts or _has_one_link(path)}
    groups = [*outputs.values(), *copies.values(), checked_parts]
    reader.read(path for files in groups for path in files)
    found.tasks = len(outputs)

    asked = {folder: reader.damage(files) for folder, files in outputs.items()}
    for folder, receipt in receipts.items():
        if receipt and (gone := [n for n in receipt.outputs if not (folder.path / n).exists()]):
            found.purged[folder] = gone
        # Read the receipt again, since a job may have just written it.
        elif not receipt and folder.receipt_path.exists() and not folder.receipt():
            inode = inode_of(folder.receipt_path.stat())
            asked[folder] = [Damage(folder.path / RECEIPT, inode, "is not a readable receipt")]
    found.copies = {folder: d for folder, files in copies.items() if (d := reader.damage(files))}
    found.parts = reader.damage(checked_parts)

    damage = [*found.parts, *(each for group in asked.values() for each in group)]
    if starts := {each.sha256[:16] for each in damage if each.sha256}:

        def suspects(files: Mapping[Path, Any]) -> dict[Path, Any]:
            return {path: each for path, each in files.items() if each["sha256"][:16] in starts}

        others = {f: r for f in all_folders(store) if f not in asked and (r := f.receipt())}
        for folder, receipt in others.items():
            if group := reader.damage(suspects(_outputs(folder, receipt))):
                found.damaged[folder] = group
        found.parts = reader.damage(checked_parts | suspects(parts))
        receipts |= others
    found.damaged |= {folder: group for folder, group in asked.items() if group}

    keys = {r.key for folder in found.damaged if (r := receipts.get(folder))}
    found.made_from_damaged = [
        folder
        for folder, receipt in receipts.items()
        # A success check reruns by itself if its subject changes.
        if receipt and folder not in found.damaged and folder.stage != SUCCESS
        if any(source["key"] in keys for source in receipt.inputs.values())
    ]
    return found


class _Reader:
    def __init__(self, found: Findings) -> None:
        self._found = found
        self._seen: dict[Path, os.stat_result] = {}
        self._digests: dict[Inode, str | OSError] = {}

    def read(self, paths: Iterable[Path]) -> None:
        new = {inode_of(status): path for path, status in self._statuses(paths)}
        new = {inode: path for inode, path in new.items() if inode not in self._digests}
        if not new:
            return
        total = sum(self._seen[path].st_size for path in new.values())
        self._found.bytes += total

        def digest(path: Path) -> str | OSError:
            try:
                return durable.file_digest(path)
            except OSError as error:
                return error
            finally:
                bar.advance(self._seen[path].st_size)

        with Progress("verify", total, "B") as bar, ThreadPoolExecutor(FILES_AT_ONCE) as workers:
            self._digests |= zip(new, workers.map(digest, new.values()), strict=True)

    def damage(self, files: Mapping[Path, Mapping[str, Any]]) -> list[Damage]:
        self.read(files)
        return [
            Damage(path, inode_of(self._seen[path]), problem, output["sha256"])
            for path, output in files.items()
            if path in self._seen and (problem := self._problem(path, output))
        ]

    def _problem(self, path: Path, output: Mapping[str, Any]) -> str | None:
        status = self._seen[path]
        if status.st_size != output.get("size", status.st_size):
            return f"has {status.st_size:,} bytes, and should have {output['size']:,}"
        digest = self._digests[inode_of(status)]
        if isinstance(digest, str):
            return None if digest.startswith(output["sha256"]) else "has a different sha256"
        if digest.errno in (errno.EIO, errno.EISDIR):
            return f"cannot be read ({digest.strerror})"
        self._cannot_read(path, digest)
        return None

    def _statuses(self, paths: Iterable[Path]) -> Iterator[tuple[Path, os.stat_result]]:
        for path in paths:
            if path not in self._seen:
                try:
                    self._seen[path] = path.stat()
                except OSError as error:
                    self._cannot_read(path, error)
                else:
                    self._found.files += 1
                    yield path, self._seen[path]

    def _cannot_read(self, path: Path, error: OSError) -> None:
        line = f"{path} cannot be read ({error.strerror})"
        is_purged = isinstance(error, FileNotFoundError | NotADirectoryError)
        if not is_purged and line not in self._found.unread:
            self._found.unread.append(line)


def _outputs(folder: TaskFolder, receipt: Receipt) -> dict[Path, Any]:
    return {folder.path / name: output for name, output in receipt.outputs.items()}


def _has_one_link(path: Path) -> bool:
    with suppress(FileNotFoundError):
        return path.stat().st_nlink == 1
    return False
