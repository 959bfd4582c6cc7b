"""Decides which files longhaul created, and so may delete, move or overwrite.

The store and results/ may also hold the user's own files, so all code that removes or replaces
something there checks here first. A folder is longhaul's if it holds one of longhaul's records, a
copy if it has its recorded sha256, and a small file if its name contains a key.
"""

import logging
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from longhaul import durable
from longhaul.errors import LonghaulError, format_problems
from longhaul.store import allocations
from longhaul.store.folders import DAMAGED, SUPERSEDED, TRASH, TaskFolder, entries
from longhaul.store.listings import is_junk_file
from longhaul.store.receipt import RECEIPT
from longhaul.store.versions import stamp

log = logging.getLogger(__name__)

MARKER, VERSION = ".longhaul-folder.json", 1
# A folder with no marker, as in a 0.1.0 store, holds one of the others from the start.
RECORDS = (MARKER, RECEIPT, f"work/{allocations.FILE}", "work/damaged.json", "code.json")
# The subfolder of a task for files that its command wrote into its inputs.
ADDED = "added"
# In a training's folder: its TensorBoard events.
TENSORBOARD = "tensorboard"
# What a finished task's folder may hold besides its outputs.
BESIDE_OUTPUTS = {
    TENSORBOARD,
    RECEIPT,
    "log.txt",
    "work",
    "state.pt",
    "lineage.json",
    "code",
    ADDED,
}

PART = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{62}\.(json|[0-9a-f]{16}\.h5)")
ROOTS_ID = re.compile(r"(config|command|job)-[0-9a-f]{8}([0-9a-f]{8}-\d+)?")
LOCK_ENTRY = re.compile(r"\d+\.claim|\.[0-9a-f]{16}")
TRASH_FOLDER = re.compile(r"longhaul-[0-9a-f]{32}")
# 0.1.0 gave trash folders eight-digit names, like a user's dates, so check their contents too.
TRASH_ENTRY = re.compile(rf"\d+-(work|.*[0-9a-f]{{16}}.*|{ROOTS_ID.pattern}(\.json)?)")
EDITED_SUFFIX = ".edited"


def mark(folder: Path) -> None:
    """Marks a new folder in the store as longhaul's.

    Call this before writing anything else in it.
    """
    if not (folder / MARKER).exists():
        durable.write_json(folder / MARKER, stamp("folder", VERSION))


def is_ours(folder: Path) -> bool:
    """Returns whether longhaul created this task folder or frozen copy of code."""
    records = (_readable(folder / name) for name in RECORDS)
    return any(str(record.get("format")).startswith("longhaul-") for record in records)


def _readable(path: Path) -> Mapping[str, object]:
    with suppress(OSError):
        return durable.read_json(path) or {}
    return {}


def users_file_in(folder: TaskFolder) -> str | None:
    """Returns the name of a file that a user has added to a finished task's folder, if any."""
    if not (receipt := folder.receipt()):
        return None
    for parent, folders, files in os.walk(folder.path):
        within = Path(parent).relative_to(folder.path)
        if not within.parts:
            folders[:], files = (list(set(each) - BESIDE_OUTPUTS) for each in (folders, files))
        for name in ((within / file).as_posix() for file in files):
            is_ignored = (
                is_junk_file(name) or "__pycache__" in name or (folder.path / name).is_symlink()
            )
            if name not in receipt.outputs and not is_ignored:
                return name
    return None


def is_lock(folder: Path) -> bool:
    return folder.is_dir() and all(map(LOCK_ENTRY.fullmatch, entries(folder)))


def set_aside_in(root: Path) -> Iterator[Path]:
    """Yields the folders of damaged and superseded outputs."""
    for path in sorted(root.glob(f"{DAMAGED}/*/*")):
        if is_ours(path) or is_ours(root / path.relative_to(root / DAMAGED)):
            yield path
    for path in sorted(root.glob(f"{SUPERSEDED}/*/*")):
        if is_ours(path) and not users_file_in(TaskFolder(path)):
            yield path


def new_trash_folder(root: Path) -> Path:
    """Creates a trash folder.

    Its name marks it, since an interrupted deletion may have removed any file in it.
    """
    folder = root / TRASH / f"longhaul-{uuid.uuid4().hex}"
    folder.mkdir(parents=True)
    return folder


def trash_in(root: Path) -> list[Path]:
    def is_trash(folder: Path) -> bool:
        held = entries(folder) if re.fullmatch("[0-9a-f]{8}", folder.name) else []
        is_of_0_1_0 = bool(held) and all(map(TRASH_ENTRY.fullmatch, held))
        return is_of_0_1_0 or bool(TRASH_FOLDER.fullmatch(folder.name))

    return [root / TRASH / name for name in entries(root / TRASH) if is_trash(root / TRASH / name)]


def remove_tree(path: Path) -> None:
    """Removes a path that is known to be longhaul's, even if a command made folders in it
    read-only."""
    if path.is_symlink() or not path.is_dir():
        path.unlink(missing_ok=True)
        return
    shutil.rmtree(path, ignore_errors=True)
    for parent, folders, _ in os.walk(path):
        for folder in (Path(parent), *(Path(parent, name) for name in folders)):
            with suppress(OSError):
                if not folder.is_symlink():
                    folder.chmod(folder.stat().st_mode | stat.S_IRWXU)
    if path.exists():
        shutil.rmtree(path)


def is_copy(path: Path, sha256: str | None) -> bool:
    """Returns whether `path` is a regular file with this sha256."""
    return not path.is_symlink() and path.is_file() and durable.file_digest(path) == sha256


def require_free(coming: Mapping[Path, str]) -> None:
    """Raises if publishing would overwrite another file. `coming` maps paths to their sha256."""
    taken = [path for path in coming if os.path.lexists(path) and not is_copy(path, coming[path])]
    if taken:
        raise LonghaulError(
            f"{taken[0]} was not made by longhaul, and a result has its name. Move it away, or set "
            "`results` to another folder; then run the same command, which repeats no work."
            + format_problems(list(map(str, taken[1:])))
        )


def keep_edited(path: Path) -> None:
    """Renames a result that the user has edited, so that it is kept but not mistaken for output."""
    if os.path.lexists(path):
        kept = rename_aside(path, EDITED_SUFFIX)
        log.warning("%s is not as longhaul wrote it, and is kept as %s.", path, kept)


def rename_aside(path: Path, suffix: str) -> Path:
    """Renames a file to the first free name of NAME.suffix, NAME.2.suffix and so on."""
    names = (f"{path.name[:200]}{f'.{n}' * (n > 1)}{suffix}" for n in count(1))
    aside = next(each for each in map(path.with_name, names) if not os.path.lexists(each))
    durable.rename(path, aside)
    return aside
