"""The staging folder of an extraction, and the record from which a later attempt resumes it."""

import json
import logging
import os
import shutil
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.fetch.compression import UnpackError
from longhaul.fetch.unpacking.names import name_clash_error
from longhaul.fetch.unpacking.state import Contents, ResumePoint, State
from longhaul.fetch.unpacking.tree import ROOT, in_root, parents
from longhaul.schema import checksum
from longhaul.store.versions import stamp, unstamp

log = logging.getLogger(__name__)

KIND, VERSION = "unpacking", 1
RECORD = "unpacking.json"

_PREFIX, _NAME_DIGITS = "decompress-", 12


class Attempt:
    """Resumes what earlier attempts left in `work`, if it has the same `identity`."""

    def __init__(self, work: Path, target: Path, identity: str, label: str) -> None:
        work.mkdir(parents=True, exist_ok=True)
        self._target, self._identity = target, identity
        found: tuple[Path, State] | None = None
        for leftover in sorted(work.glob(_PREFIX + "[0-9a-f]" * _NAME_DIGITS)):
            if leftover.is_symlink():  # not ours, and we must not delete through it
                continue
            # Rename it first, so that a previous owner that is still running cannot add to it or
            # publish it.
            self.folder = _new_name(work)
            try:
                durable.rename(leftover, self.folder)
            except FileNotFoundError:
                continue
            if not found and (state := self._restore(label)):
                found = self.folder, state
            else:
                self.remove()
        self.folder, self.state = found or (_new_name(work), State())
        if not found:
            (self.folder / ROOT).mkdir(parents=True)
        durable.flush(work)

    def save(self, state: State, guard: Callable[[], None]) -> None:
        """Record `state`. Every file that it lists must already be flushed to disk."""
        values = vars(state) | {"place": vars(state.place), "contents": vars(state.contents)}
        record = {"identity": self._identity, "checksum": checksum(values), "state": values}
        # Raises if another attempt took the folder. `replacing` would recreate it.
        self.folder.stat()
        with durable.replacing(self.folder / RECORD, guard) as temporary:
            temporary.write_text(json.dumps(stamp(KIND, VERSION) | record), encoding="utf-8")
        self.state = state

    def publish(self, guard: Callable[[], None]) -> dict[str, str]:
        """Move the finished tree to the target, and return each file's sha256.

        It is safe to call again after a kill at any point, which is why the record is kept.
        """
        root = self.folder / ROOT
        if root.exists():
            _rename(root, self.state.renames or [])
            guard()
            _replace_folder(root, self._target, self.folder / "replaced")
        self._remove_all_except({RECORD})
        return {path: sha256 for path, (_, sha256) in sorted(_renamed(self.state).items())}

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _restore(self, label: str) -> State | None:
        """Roll the folder back to its recorded state and return that, or None if it is unusable."""
        path = self.folder / RECORD
        if not path.exists():
            return None
        record = durable.read_json(path) or {}
        if isinstance(record.get("format_version"), int):
            record = unstamp(record, KIND, VERSION, path)
        if record.get("identity", self._identity) != self._identity:
            return None
        if values := _intact_state(record):
            place, contents = ResumePoint(**values["place"]), Contents(**values["contents"])
            state = State(place, contents, values["begun"], values["renames"])
            if self._roll_back(state) if state.renames is None else self._is_complete(state):
                return state
        log.warning("%s: what was unpacked so far is damaged or purged, so it starts again", label)
        return None

    def _roll_back(self, state: State) -> bool:
        sizes = {in_root(path): size for path, (size, _) in state.contents.files.items()}
        folders = [*map(in_root, state.contents.folders)]
        folders += {parent for name in state.begun for parent in parents(name)}
        if any((self.folder / name).is_symlink() for name in (*folders, *state.begun)):
            return False
        try:
            if not (
                all(durable.has_size(self.folder / name, size) for name, size in sizes.items())
                and all((self.folder / name).stat().st_size >= n for name, n in state.begun.items())
                and all((self.folder / name).is_dir() for name in folders)
            ):
                return False
        except FileNotFoundError:
            return False
        for name, size in state.begun.items():
            os.truncate(self.folder / name, size)
        self._remove_all_except({RECORD, *sizes, *state.begun, *folders})
        return True

    def _is_complete(self, state: State) -> bool:
        root = self.folder / ROOT
        if root.exists():
            with suppress(FileNotFoundError, UnpackError):
                _rename(root, state.renames or [])
        else:
            root = self._target
        return all(durable.has_size(root / path, n) for path, (n, _) in _renamed(state).items())

    def _remove_all_except(self, names: set[str], inside: str = "") -> None:
        for entry in list(os.scandir(self.folder / inside)):
            name = f"{inside}/{entry.name}" if inside else entry.name
            is_folder = entry.is_dir(follow_symlinks=False)
            if name not in names:
                (shutil.rmtree if is_folder else os.unlink)(entry.path)
            elif is_folder:
                self._remove_all_except(names, name)


def _intact_state(record: dict[str, Any]) -> Any:
    # Corruption can turn a number into infinity, on which `checksum` raises ValueError.
    with suppress(KeyError, ValueError):
        if checksum(record["state"]) == record["checksum"]:
            return record["state"]
    return None


def _new_name(work: Path) -> Path:
    return work / f"{_PREFIX}{uuid.uuid4().hex[:_NAME_DIGITS]}"


def _renamed(state: State) -> dict[str, tuple[int, str]]:
    files = dict(state.contents.files)
    for old, new in state.renames or []:
        files[new] = files.pop(old)
    return files


def _rename(root: Path, renames: list[tuple[str, str]]) -> None:
    """Apply the renames idempotently. Each new name was free, so one that exists is done."""
    taken = {new for _, new in renames}
    for old, new in renames:
        if not (root / new).exists():
            durable.rename(root / old, root / new)
        elif old not in taken and (root / old).exists():  # The file system ignores case.
            raise name_clash_error(new)
    for folder in {(root / new).parent for new in taken}:
        durable.flush(folder)


def _replace_folder(new: Path, target: Path, temporary: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileNotFoundError):
        durable.rename(target, temporary)
    try:
        durable.rename(new, target)
    except BaseException:
        with suppress(OSError):
            durable.rename(temporary, target)
        raise
    durable.flush(target.parent)
