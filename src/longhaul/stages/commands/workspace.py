"""The working folders of a user-defined stage, and the progress of its commands.

files/                 the working directory; its final contents are the stage's result
code/                  the commands' private copy of the code
work/checkpoints/<n>/  the checkpoints of the nth command
"""

import logging
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from longhaul import durable
from longhaul.formats.members import MEMBERS_FOLDER
from longhaul.job import Job
from longhaul.schema import checksum
from longhaul.store.ownership import remove_tree
from longhaul.store.versions import stamp, unstamp

log = logging.getLogger(__name__)

KIND, VERSION = "commands", 1
CODE_FOLDER = "code"
# Checkpoint files up to this size are compared by content, and larger ones by size and mtime.
COMPARED_BYTES = 2**26
# NFS renames a deleted file like this while it is open. It cannot be removed, and vanishes later.
NFS_LEFTOVER = re.compile(r"\.nfs[0-9a-f]{8,}")

# A path → its [size, mtime], or [] for a folder.
Entries = dict[str, list[int]]


@dataclass(frozen=True)
class _State:
    inputs: str  # the digest of the inputs that the work started from
    command: int = 0  # the index of the current command
    furthest: int = 0  # the highest index reached so far
    saves: int = 0
    checkpoint: str = ""  # a checksum of the last checkpoint


class Workspace:
    def __init__(
        self, job: Job, inputs_digest: str, copy_code: Callable[[Path], None], *, starts_over: bool
    ) -> None:
        self._job, self._copy_code, self._root = job, copy_code, job.folder.path.absolute()
        self.folder, self.code = self._root / MEMBERS_FOLDER, self._root / CODE_FOLDER
        self._work = job.folder.work.absolute()
        self._path = self._work / "commands.json"
        self._known: tuple[Entries, str] = {}, ""
        stored = durable.read_json(self._path)
        self._state = _State(**unstamp(stored, KIND, VERSION, self._path)) if stored else _State("")
        if (
            starts_over
            or self._state.inputs != inputs_digest
            or job.folder.previous_receipt_path.exists()
        ):
            if stored:
                log.info("Its inputs or outputs have been made anew or purged, so it starts over.")
            remove_tree(self._work / "checkpoints")
            self._save_state(_State(inputs_digest))
            job.folder.previous_receipt_path.unlink(missing_ok=True)
        self._count_checkpoint()

    @property
    def command(self) -> int:
        return self._state.command

    @property
    def checkpoints(self) -> Path:
        return self._work / "checkpoints" / str(self.command + 1)

    @property
    def progress(self) -> int:
        """A counter that rises with each checkpoint, and each command's first completion."""
        return self._state.furthest + self._state.saves

    def make_ready(self) -> None:
        """Prepares the folders for the current command.

        If it has a checkpoint, they stay as they are. Otherwise they are rolled back to how the
        command first found them.
        """
        has_saved = bool(_entries(self.checkpoints)) and self.folder.is_dir()
        if not has_saved and not (self.command and self._roll_back()):
            if self.command:
                log.info("Files of the earlier commands have changed or gone, so they run again.")
            self._save_state(replace(self._state, command=0, checkpoint=""))
            for folder in (self.folder, self.code, self._work / "checkpoints"):
                remove_tree(folder)
            self.folder.mkdir()
            self._copy_code(self.code)
        self.checkpoints.mkdir(parents=True, exist_ok=True)

    def poll(self) -> None:
        if self._count_checkpoint():
            self._job.preemption.saved(self.progress)

    def finish_command(self) -> None:
        before, now, old_checkpoints = (
            self._earlier_entries() or {},
            self._current_entries(),
            self.checkpoints,
        )
        for name, entry in now.items():
            path = self._root / name
            if before.get(name) != entry and (path.is_file() or path.is_dir()):
                with suppress(PermissionError):
                    durable.flush(path)
        following = self.command + 1
        listing = stamp(KIND, VERSION) | {"entries": now}
        durable.write_json(self._work / f"after-{following}.json", listing, self._job.guard)
        furthest = max(following, self._state.furthest)
        self._save_state(replace(self._state, command=following, furthest=furthest, checkpoint=""))
        self._job.preemption.saved(self.progress)
        remove_tree(old_checkpoints)

    def abandon(self) -> None:
        """Makes the next attempt start over."""
        self._save_state(replace(self._state, inputs=""))

    def outputs(self) -> Iterator[Path]:
        """Yields the output files, except for symlinks out of the folder and `__pycache__`."""
        real = self.folder.resolve()
        for name in _entries(self.folder):
            path = self._job.folder.path / MEMBERS_FOLDER / name
            is_inside = not path.is_symlink() or Path(os.path.realpath(path)).is_relative_to(real)
            if is_inside and path.is_file() and "__pycache__" not in name.split("/"):
                yield path

    def _roll_back(self) -> bool:
        """Removes the files that the current command added.

        Returns False if it also changed earlier files, which cannot be undone.
        """
        before, now = self._earlier_entries(), self._current_entries()
        if before is None or any(now.get(name) != entry for name, entry in before.items()):
            return False
        for name in now.keys() - before.keys():
            remove_tree(self._root / name)
        return self.folder.is_dir()

    def _earlier_entries(self) -> Entries | None:
        """Returns the files that the earlier commands left."""
        path = self._work / f"after-{self.command}.json"
        stored = durable.read_json(path)
        return unstamp(stored, KIND, VERSION, path)["entries"] if stored else None

    def _current_entries(self) -> Entries:
        return {
            f"{folder.name}/{name}": entry
            for folder in (self.folder, self.code)
            for name, entry in _entries(folder).items()
            if "__pycache__" not in name.split("/")
        }

    def _count_checkpoint(self) -> bool:
        files = {name: entry for name, entry in _entries(self.checkpoints).items() if entry}
        if files != self._known[0]:
            contents = {name: _content(self.checkpoints / name, e) for name, e in files.items()}
            self._known = files, checksum(contents) if files else ""
        if self._known[1] in ("", self._state.checkpoint):
            return False
        # Repeating an earlier command does not count as progress.
        saves = self._state.saves + (self.command == self._state.furthest)
        self._save_state(replace(self._state, saves=saves, checkpoint=self._known[1]))
        return True

    def _save_state(self, state: _State) -> None:
        durable.write_json(self._path, stamp(KIND, VERSION) | asdict(state), self._job.lease.check)
        self._state = state


def _entries(folder: Path) -> Entries:
    """Lists a folder recursively, tolerating concurrent changes. Symlinks are not followed."""
    entries: Entries = {}
    for parent, folders, files in os.walk(folder):
        names = (name for name in (*folders, *files) if not NFS_LEFTOVER.fullmatch(name))
        for path in (Path(parent, name) for name in names):
            with suppress(OSError):
                status = path.lstat()
                entry = [] if stat.S_ISDIR(status.st_mode) else [status.st_size, status.st_mtime_ns]
                entries[path.relative_to(folder).as_posix()] = entry
    return entries


def _content(path: Path, entry: list[int]) -> str | list[int]:
    with suppress(OSError):
        if path.is_file() and path.stat().st_size <= COMPARED_BYTES:
            return durable.file_digest(path)
    return entry
