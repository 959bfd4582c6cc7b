"""A job's inputs as plain files and folders, which is how a command wants them."""

import os
import re
from collections.abc import Collection, Mapping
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
from longhaul.pacing import Paused
from longhaul.stages.job import Job, LocalFolder, LocalInput, TaskInput
from longhaul.store.receipt import RECEIPT

# Their outputs lie in a subfolder.
WITH_MEMBERS = ("decompress", "simulate", "run")
COMPRESSED = re.compile(r"(?<=.)\.(gz|bz2|xz|zst|lz4)$", re.IGNORECASE)


def path_of(job: Job, role: str, seen_as: Mapping[str, Any]) -> Path:
    """The absolute path of an input's folder, or of one file in it.

    `seen_as` may have `file`, the output that is meant; `name`, which a lone file had before the
    store took it; and `bare`, to have that file itself and not a folder that holds it.
    """
    source, view = job.inputs[role], (job.folder.work / "inputs" / role).absolute()
    if isinstance(source, LocalFolder):
        return source.path.absolute()
    name, lone = seen_as.get("name"), source.path
    if isinstance(source, TaskInput):
        receipt = source.receipt
        if receipt.stage == "download" and matching(receipt.outputs, INDEX_PATTERN):
            return _unpacked_list(job, source.members(), view)
        folder = source.path / (MEMBERS_FOLDER if receipt.stage in WITH_MEMBERS else "")
        lone = folder / SINGLE_MEMBER
        if not name or [source.path / output for output in receipt.outputs] != [lone]:
            # One that came back from results/ with no outputs has lost it.
            folder.mkdir(exist_ok=True)
            return folder.absolute() / str(seen_as.get("file", ""))
        name = COMPRESSED.sub("", name) if receipt.stage == "decompress" else name
    link = view / (name or lone.name)
    view.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(lone.absolute())
    return link if seen_as.get("bare") else view


def _unpacked_list(job: Job, members: Mapping[str, Member], view: Path) -> Path:
    view.mkdir(parents=True, exist_ok=True)
    for name, member in zip(_file_names(members), members.values(), strict=True):
        if member.size is None or durable.has_size(view / name, member.size):
            continue
        if job.pace.must_stop():
            raise Paused
        with member.path.open("rb") as pack:
            pack.seek(member.offset)
            (view / name).write_bytes(pack.read(member.size))
    return view


def _file_names(addresses: Collection[str]) -> list[str]:
    """Each address's last name; or, if two share one, each whole address with no slash in it."""
    names = [file_name(address) for address in addresses]
    return names if len(set(names)) == len(names) else [quote(a, safe="") for a in addresses]


class Untouched:
    """A command can write wherever its user can. This notices if it has changed an input."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._tasks = [each for each in job.inputs.values() if isinstance(each, TaskInput)]
        self._before = {
            task.path / name: _look(task.path / name)
            for task in self._tasks
            for name in task.receipt.outputs
        }

    def check(self, label: str) -> None:
        for task in self._tasks:
            for name, output in task.receipt.outputs.items():
                path = task.path / name
                if (now := _look(path)) == self._before[path]:
                    continue
                if now is None or durable.file_digest(path) != output["sha256"]:
                    (task.path / RECEIPT).unlink(missing_ok=True)
                    raise LonghaulError(
                        f"{label} has changed its input {path}, which will be made again. Have it "
                        "work on a copy."
                    )
        for source in self._job.inputs.values():
            if isinstance(source, LocalInput):
                source.check()


def _look(path: Path) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns
