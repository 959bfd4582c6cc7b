"""Presents a job's inputs to a command as ordinary files and folders."""

import os
import re
import shutil
import tarfile
from collections.abc import Callable, Collection, Mapping
from fnmatch import filter as matching
from pathlib import Path
from typing import Any
from urllib.parse import quote

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.fetch.addresses import file_name
from longhaul.fetch.lists.packs import INDEX_PATTERN
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.members import MEMBERS_FOLDER, Member
from longhaul.job import Job, LocalFolder, LocalInput, TaskInput
from longhaul.plan.runs import GIT
from longhaul.preemption import Paused
from longhaul.schema import checksum
from longhaul.stages.download_git import CHECKOUT
from longhaul.store.code import frozen
from longhaul.store.eviction import evict

# Stages whose outputs are in a subfolder.
WITH_MEMBERS = ("decompress", "simulate", "run")
COMPRESSED = re.compile(r"(?<=.)\.(gz|bz2|xz|zst|lz4)$", re.IGNORECASE)


def path_of(job: Job, role: str, seen_as: Mapping[str, Any]) -> Path:
    """Returns the absolute path of an input's folder, or of one file in it.

    `seen_as` may have these keys:

    - `file`: which output is meant.
    - `name`: the original name of a single file, which the store renamed.
    - `bare`: return that single file, and not a folder that holds it.
    """
    source, view = job.inputs[role], (job.folder.work / "inputs" / role).absolute()
    if isinstance(source, LocalFolder):
        return source.path.absolute()
    name, single = seen_as.get("name"), source.path
    if isinstance(source, TaskInput):
        receipt = source.receipt
        if receipt.stage == "download" and matching(receipt.outputs, INDEX_PATTERN):
            return _unpacked_list(job, source.members(), view)
        folder = source.path / (MEMBERS_FOLDER if receipt.stage in WITH_MEMBERS else "")
        single = folder / SINGLE_MEMBER
        if not name or [source.path / output for output in receipt.outputs] != [single]:
            # The folder is missing if the task has no outputs and was restored from results/.
            folder.mkdir(exist_ok=True)
            return folder.absolute() / str(seen_as.get("file", ""))
        name = COMPRESSED.sub("", name) if receipt.stage == "decompress" else name
    link = view / (name or single.name)
    view.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(single.absolute())
    return link if seen_as.get("bare") else view


def _unpacked_list(job: Job, members: Mapping[str, Member], view: Path) -> Path:
    view.mkdir(parents=True, exist_ok=True)
    for name, member in zip(_file_names(members), members.values(), strict=True):
        if member.size is None or durable.has_size(view / name, member.size):
            continue
        if job.preemption.should_stop():
            raise Paused
        with member.path.open("rb") as pack:
            pack.seek(member.offset)
            (view / name).write_bytes(pack.read(member.size))
    return view


def _file_names(addresses: Collection[str]) -> list[str]:
    """Returns each URL's file name, or each whole URL percent-encoded if two names collide."""
    names = [file_name(address) for address in addresses]
    return names if len(set(names)) == len(names) else [quote(a, safe="") for a in addresses]


def copy_code(job: Job, files: Mapping[str, str] | None, target: Path) -> None:
    """Creates a command's {code} folder: the git checkout, overlaid with the frozen `files`."""
    if GIT in job.inputs:
        with tarfile.open(job.task(GIT).path / CHECKOUT) as archive:
            archive.extractall(target, filter="tar")
    if files:
        source = frozen(job.store.root, checksum(files))
        for name in files:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (target / name).unlink(missing_ok=True)
            shutil.copyfile(source / name, target / name)
            (target / name).chmod((target / name).stat().st_mode | 0o111)


class InputGuard:
    """Detects whether a command modified its inputs, which file permissions do not prevent."""

    def __init__(self, job: Job) -> None:
        self._job = job
        tasks = [each for each in job.inputs.values() if isinstance(each, TaskInput)]
        self._sha256s = {
            task.path / name: output["sha256"]
            for task in tasks
            for name, output in task.receipt.outputs.items()
        }
        self._before = {path: _size_and_mtime(path) for path in self._sha256s}

    def check(self, label: str, on_change: Callable[[], None] = lambda: None) -> None:
        """Raises if an input changed or vanished.

        Calls `on_change` first if its content changed.
        """
        stats = {
            path: now for path, was in self._before.items() if (now := _size_and_mtime(path)) != was
        }
        gone = [path for path, now in stats.items() if now is None]
        changed = {
            path: self._sha256s[path]
            for path, now in stats.items()
            if now and not (path.is_file() and durable.file_digest(path) == self._sha256s[path])
        }
        if changed:
            on_change()
            evict(self._job.store.root, changed)
        if changed or gone:
            raise LonghaulError(
                f"{label} has changed its input {min([*changed, *gone])}, which will be made "
                "again. Have it work on a copy."
            )
        for source in self._job.inputs.values():
            if isinstance(source, LocalInput):
                source.check()


def _size_and_mtime(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
