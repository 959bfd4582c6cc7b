"""Atomic, crash-safe file writes, and reads that bypass NFS's caches.

A crash leaves a file's old content or its new content, never a mixture. Reads see what another node
has just written.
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
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# How often to retry ESTALE, which NFS returns for a file that another node has just replaced.
STALE_RETRIES = 3

T = TypeVar("T")


def flush(path: Path) -> None:
    """Fsync a file's bytes, or a folder's entries."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot fsync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP) or not path.is_dir():
            raise
    finally:
        os.close(descriptor)


def rename(source: Path, target: Path) -> None:
    """Rename, ignoring the false ENOENT that NFS returns if it retransmits a successful rename."""
    inode = source.lstat().st_ino
    try:
        source.replace(target)
    except FileNotFoundError:
        if not target.exists() or target.lstat().st_ino != inode:
            raise


@contextmanager
def replacing(path: Path, guard: Callable[[], None] | None = None) -> Iterator[Path]:
    """Write `path` atomically: yield a temporary path, then fsync it and rename it to `path`.

    `guard` is called just before the rename, and can raise to prevent it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name[:100]}.{uuid.uuid4().hex[:12]}{UNFINISHED_SUFFIX}")
    try:
        yield temporary
        flush(temporary)
        if guard:
            guard()
        rename(temporary, path)
        flush(path.parent)
    except OSError as error:
        # Make the error name `path`. A failed write names no file, a failed copy names its source,
        # and the temporary name means nothing to the user.
        is_full = error.errno in DISK_FULL_ERRNOS and (error.filename2 or not error.filename)
        if is_full or str(error.filename) == str(temporary):
            error.filename = str(path)
            del error.filename2
        raise
    finally:
        with suppress(OSError):
            temporary.unlink()


def remove_unfinished(folder: Path) -> None:
    """Delete killed writers' temporary files. Only the folder's sole writer may call this."""
    for leftover in folder.glob(UNFINISHED_PATTERN):
        if not leftover.is_dir():
            leftover.unlink(missing_ok=True)


def write_json(path: Path, value: Any, guard: Callable[[], None] | None = None) -> None:
    text = json.dumps(value, indent=2, allow_nan=False) + "\n"
    with replacing(path, guard) as temporary:
        temporary.write_text(text, encoding="utf-8")


def link_or_copy(source: Path, target: Path) -> None:
    """Hard-link a file that never changes, or copy it where hard links are not allowed."""
    with replacing(target) as temporary:
        try:
            os.link(source, temporary)
        except FileExistsError:
            pass  # The name is unique, so NFS made the link and then retransmitted.
        except OSError:
            shutil.copyfile(source, temporary)


def refresh(path: Path) -> None:
    """Make an NFS client revalidate its cache of a file or folder, which it does on open()."""
    with suppress(OSError):
        retry_stale(lambda target: os.close(os.open(target, os.O_RDONLY | os.O_NONBLOCK)), path)


def retry_stale(read: Callable[[Path], T], path: Path) -> T:
    """Return `read(path)`, retrying on ENOENT or ESTALE. NFS caches a missing name for a minute."""
    for _ in range(STALE_RETRIES):
        try:
            return read(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE) or path.parent == path:
                raise
            refresh(path.parent)
            if error.errno == errno.ENOENT:
                break
    return read(path)


def read_json(path: Path) -> dict[str, Any] | None:
    """Read a JSON object that we wrote. Return None if the file is missing, empty or truncated."""
    try:
        value = json.loads(retry_stale(Path.read_bytes, path))
    except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
        return None
    return value if isinstance(value, dict) else None


def file_digest(path: Path, algorithm: str = "sha256") -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, algorithm).hexdigest()


def has_size(path: Path, size: int) -> bool:
    try:
        return retry_stale(os.stat, path).st_size == size
    except (FileNotFoundError, NotADirectoryError):
        return False
