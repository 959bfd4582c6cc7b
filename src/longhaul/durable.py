"""Writing files so that a crash leaves the old content or the new, never a part of either.

And reading them as they are now, where another node may have written them.
"""

import errno
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

UNFINISHED_SUFFIX = ".unfinished"
UNFINISHED_PATTERN = f".*.{'[0-9a-f]' * 12}{UNFINISHED_SUFFIX}"
NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# NFS refuses a read of a file that another node has just replaced.
STALE_READS = 3

T = TypeVar("T")


def flush(path: Path) -> None:
    """Force a file's bytes, or a folder's entries, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such call for a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """NFS may report the failure of a rename that it has done, if it had to ask twice."""
    inode = source.lstat().st_ino
    try:
        source.replace(target)
    except FileNotFoundError:
        if not target.exists() or target.lstat().st_ino != inode:
            raise


@contextmanager
def replacing(path: Path, guard: Callable[[], None] | None = None) -> Iterator[Path]:
    """Yield a name to write to, then flush that file and rename it to `path`.

    `guard` runs just before the rename, and raises to prevent it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    aside = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}{UNFINISHED_SUFFIX}")
    try:
        yield aside
        flush(aside)
        if guard:
            guard()
        rename(aside, path)
        flush(path.parent)
    except OSError as error:
        # A failed write names no file, a failed copy its source, and nobody knows the one aside.
        is_full = error.errno in NO_ROOM and (error.filename2 or not error.filename)
        if is_full or str(error.filename) == str(aside):
            error.filename = str(path)
            del error.filename2
        raise
    finally:
        with suppress(OSError):
            aside.unlink()


def remove_unfinished(folder: Path) -> None:
    """Delete what killed writers left in `folder`. Only its sole writer may call this."""
    for leftover in folder.glob(UNFINISHED_PATTERN):
        if not leftover.is_dir():
            leftover.unlink(missing_ok=True)


def write_json(path: Path, value: Any, guard: Callable[[], None] | None = None) -> None:
    text = json.dumps(value, indent=2, allow_nan=False) + "\n"
    with replacing(path, guard) as aside:
        aside.write_text(text, encoding="utf-8")


def link_or_copy(source: Path, target: Path) -> None:
    """Give a file that never changes a second name; copy it where hard links are refused."""
    with replacing(target) as aside:
        try:
            os.link(source, aside)
        except FileExistsError:
            pass  # The name is ours alone, so NFS has made the link and then asked again.
        except OSError:
            shutil.copyfile(source, aside)


def refresh(path: Path) -> None:
    """Have an NFS client ask anew about a file or folder, which it does only on opening one."""
    with suppress(OSError):
        afresh(lambda place: os.close(os.open(place, os.O_RDONLY | os.O_NONBLOCK)), path)


def afresh(look: Callable[[Path], T], path: Path) -> T:
    """`look(path)`, but a miss is checked: for a minute, NFS remembers that a name was absent."""
    for _ in range(STALE_READS):
        try:
            return look(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE) or path.parent == path:
                raise
            refresh(path.parent)
            if error.errno == errno.ENOENT:
                break
    return look(path)


def read_json(path: Path) -> dict[str, Any] | None:
    """The object in a file that we wrote, or None if it has been purged, emptied or cut."""
    try:
        value = json.loads(afresh(Path.read_bytes, path))
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()


def has_size(path: Path, size: int) -> bool:
    try:
        return afresh(os.stat, path).st_size == size
    except (FileNotFoundError, NotADirectoryError):
        return False
