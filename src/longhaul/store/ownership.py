"""What longhaul has made, and so may delete, move or overwrite.

A store or a results folder may be a folder that its user has other things in. So whatever removes
or replaces something there asks here first. The proof for a folder is a record of ours within it,
for a copy its recorded sha256, and for a small file a name that holds a key.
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
from longhaul.errors import LonghaulError, listed_faults
from longhaul.store.folders import DAMAGED, SUPERSEDED, TRASH, TaskFolder, entries
from longhaul.store.listings import is_stray
from longhaul.store.versions import stamp

log = logging.getLogger(__name__)

MARKER, VERSION = ".longhaul-folder.json", 1
# A folder that has no marker, as in a store of 0.1.0, holds one of these from its first moment on.
RECORDS = (MARKER, "receipt.json", "work/allocations.json", "work/damaged.json", "code.json")
# In a task's folder: what its command had left beside its inputs.
ADDED = "added"
# What a finished task's folder may hold besides its outputs.
BESIDE_OUTPUTS = {"receipt.json", "log.txt", "work", "state.pt", "lineage.json", "code", ADDED}

PART = re.compile(r"([0-9a-f]{2})/\1[0-9a-f]{62}\.(json|[0-9a-f]{16}\.h5)")
NAMES_ID = re.compile(r"(config|command|job)-[0-9a-f]{8}([0-9a-f]{8}-\d+)?")
IN_A_LOCK = re.compile(r"\d+\.claim|\.[0-9a-f]{16}")
TRASH_FOLDER = re.compile(r"longhaul-[0-9a-f]{32}")
# 0.1.0 named these folders by eight digits, as a user's dates are. What they hold tells.
IN_THE_TRASH = re.compile(rf"\d+-(work|.*[0-9a-f]{{16}}.*|{NAMES_ID.pattern}(\.json)?)")
EDITED_SUFFIX = ".edited"


def mark(folder: Path) -> None:
    """Call this before anything else is written in a new folder of the store."""
    if not (folder / MARKER).exists():
        durable.write_json(folder / MARKER, stamp("folder", VERSION))


def is_ours(folder: Path) -> bool:
    """Of a task's folder, or a frozen copy of code."""
    records = (_readable(folder / name) for name in RECORDS)
    return any(str(record.get("format")).startswith("longhaul-") for record in records)


def _readable(path: Path) -> Mapping[str, object]:
    with suppress(OSError):
        return durable.read_json(path) or {}
    return {}


def users_file_in(folder: TaskFolder) -> str | None:
    """The name of a file that someone has put among a finished task's outputs."""
    if not (receipt := folder.receipt()):
        return None
    for parent, folders, files in os.walk(folder.path):
        within = Path(parent).relative_to(folder.path)
        if not within.parts:
            folders[:], files = (list(set(each) - BESIDE_OUTPUTS) for each in (folders, files))
        for name in ((within / file).as_posix() for file in files):
            is_litter = is_stray(name) or "__pycache__" in name or (folder.path / name).is_symlink()
            if name not in receipt.outputs and not is_litter:
                return name
    return None


def is_lock(folder: Path) -> bool:
    return folder.is_dir() and all(map(IN_A_LOCK.fullmatch, entries(folder)))


def set_aside_in(root: Path) -> Iterator[Path]:
    """The folders of damaged and of superseded outputs."""
    for path in sorted(root.glob(f"{DAMAGED}/*/*")):
        if is_ours(path) or is_ours(root / path.relative_to(root / DAMAGED)):
            yield path
    for path in sorted(root.glob(f"{SUPERSEDED}/*/*")):
        if is_ours(path) and not users_file_in(TaskFolder(path)):
            yield path


def new_trash_folder(root: Path) -> Path:
    """Its name is its proof, since a deletion that is cut short may have taken any file in it."""
    folder = root / TRASH / f"longhaul-{uuid.uuid4().hex}"
    folder.mkdir(parents=True)
    return folder


def trash_in(root: Path) -> list[Path]:
    def is_trash(folder: Path) -> bool:
        held = entries(folder) if re.fullmatch("[0-9a-f]{8}", folder.name) else []
        is_of_0_1_0 = bool(held) and all(map(IN_THE_TRASH.fullmatch, held))
        return is_of_0_1_0 or bool(TRASH_FOLDER.fullmatch(folder.name))

    return [root / TRASH / name for name in entries(root / TRASH) if is_trash(root / TRASH / name)]


def remove_tree(path: Path) -> None:
    """For what is known to be ours. Users' commands may leave folders that cannot be written."""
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
    """Whether a file is just what was recorded."""
    return not path.is_symlink() and path.is_file() and durable.file_digest(path) == sha256


def require_free(coming: Mapping[Path, str]) -> None:
    """Refuse new names for copies, each with its sha256, at which something else lies."""
    taken = [path for path in coming if os.path.lexists(path) and not is_copy(path, coming[path])]
    if taken:
        raise LonghaulError(
            f"{taken[0]} was not made by longhaul, and a result has its name. Move it away, or set "
            "`results` to another folder; then run the same command, which repeats no work."
            + listed_faults(list(map(str, taken[1:])))
        )


def keep_edited(path: Path) -> None:
    """A copy that someone has changed is theirs now, and must not pass for the result."""
    if os.path.lexists(path):
        kept = rename_aside(path, EDITED_SUFFIX)
        log.warning("%s is not as longhaul wrote it, and is kept as %s.", path, kept)


def rename_aside(path: Path, suffix: str) -> Path:
    """Give a file a name that nothing else has: NAME.suffix, NAME.2.suffix and so on."""
    names = (f"{path.name[:200]}{f'.{n}' * (n > 1)}{suffix}" for n in count(1))
    aside = next(each for each in map(path.with_name, names) if not os.path.lexists(each))
    durable.rename(path, aside)
    return aside
