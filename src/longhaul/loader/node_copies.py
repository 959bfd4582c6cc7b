"""Copies a dataset's shards to node-local storage, once for all of the node's processes.

One flock on that disk guards checking, copying and deleting. The kernel releases it on a kill.
"""

import fcntl
import hashlib
import logging
import os
import re
import shutil
import stat
import tempfile
import threading
import time
from collections.abc import Callable, Container, Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.loader.workers import for_each
from longhaul.progress import Progress
from longhaul.shards import Dataset, Shard
from longhaul.shards.format import damaged
from longhaul.shards.free_memory import format_bytes

log = logging.getLogger(__name__)

D = TypeVar("D", bound=Dataset)

FORMAT_VERSION = 1
CHUNK_BYTES = 2**24
THREADS = 4
POLL_EVERY_S = 0.1
IN_USE = "in-use"
# Only folders and files whose names match these patterns are ever deleted.
_FOLDER_NAME, _SHARD_NAME = re.compile(r"[0-9a-f]{32}"), re.compile(r"[0-9a-f]{32}-.+")

# For each copy that this process uses, a descriptor whose shared lock prevents its eviction.
_in_use: dict[Path, int] = {}


def node_copy(
    dataset: D, to: str | Path | None = None, *, guard: Callable[[], None] = lambda: None
) -> D:
    """Return the same dataset, read from copies of its shards under `to` (default: $TMPDIR).

    `guard` is called often, and can raise to cancel. Completed shards are kept for the next call.
    """
    if not isinstance(dataset, Dataset):
        raise LonghaulError(
            f"node_copy takes a longhaul.shards.Dataset, not a {type(dataset).__name__}. Open one."
        )
    root = Path(to or tempfile.gettempdir()).absolute()
    root /= f"longhaul-copies-v{FORMAT_VERSION}-{os.geteuid()}"
    folder = root / _short_digest(sorted({str(file.parent) for file in dataset.files}))
    try:
        sources = list(zip(dataset.files, dataset.shards, strict=True))
        paths = [folder / _name(*source) for source in sources]
        with _locked(root, guard):
            _copy_missing(folder, dict(zip(paths, sources, strict=True)), guard)
    except OSError as error:
        raise LonghaulError(
            f"The copy to {root} failed ({error}). Name a folder on the node's own disk, with room."
        ) from None
    return dataset.with_files(paths)


def _name(source: Path, shard: Shard) -> str:
    """Return the copy's file name. It includes a content hash, so a copy is never stale."""
    content = shard.sha256 or _short_digest([source, shard.bytes, source.stat().st_mtime_ns])
    return f"{content[:32]}-{source.name[-50:]}"


def _short_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _make_private_folder(folder: Path) -> None:
    """Create a folder, and reject a symlink or another user's folder, since we delete in it."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise LonghaulError(f"{folder} is not your own folder. Name another place for the copy.")


@contextmanager
def _locked(root: Path, guard: Callable[[], None]) -> Iterator[None]:
    _make_private_folder(root)
    with (root / "lock").open("a") as lock:
        while not _try_lock(lock.fileno()):
            guard()
            time.sleep(POLL_EVERY_S)
        try:
            yield
        finally:
            # Unlock explicitly: a child forked in the meantime also holds the descriptor.
            fcntl.flock(lock, fcntl.LOCK_UN)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_unused(folder: Path) -> bool:
    with (folder / IN_USE).open("a") as lock:
        return _try_lock(lock.fileno())


def _copy_missing(
    folder: Path, wanted: dict[Path, tuple[Path, Shard]], guard: Callable[[], None]
) -> None:
    _make_private_folder(folder)
    durable.remove_unfinished(folder)
    if _is_unused(folder):
        _remove_shards(folder, keep=wanted)
        if folder in _in_use:  # someone else deleted the folder
            os.close(_in_use.pop(folder))
    if folder not in _in_use:
        _in_use[folder] = os.open(folder / IN_USE, os.O_RDWR)
        fcntl.flock(_in_use[folder], fcntl.LOCK_SH)
    os.utime(folder)
    missing = [
        (path, source, shard)
        for path, (source, shard) in wanted.items()
        if not durable.has_size(path, shard.bytes)
    ]
    if not missing:
        return
    needed = sum(shard.bytes for *_, shard in missing)
    _evict_unused(folder.parent, needed)
    log.info("Copying %s to %s.", format_bytes(needed), folder)
    with Progress("copy to the node", needed, "B") as progress:
        _copy_all(missing, guard, progress)


def _remove_shards(folder: Path, keep: Container[Path] = ()) -> None:
    for path in list(folder.iterdir()):
        is_ours = _SHARD_NAME.fullmatch(path.name) and stat.S_ISREG(path.lstat().st_mode)
        if is_ours and path not in keep:
            path.unlink()


def _is_copy(path: Path) -> bool:
    name_matches = _FOLDER_NAME.fullmatch(path.name) and not path.is_symlink()
    return bool(name_matches) and (path / IN_USE).is_file()


def _evict_unused(root: Path, needed: int) -> None:
    """Delete unused copies, least recently used first, until `needed` bytes are free."""
    copies = sorted(filter(_is_copy, root.iterdir()), key=lambda each: each.stat().st_mtime)
    unused = filter(_is_unused, copies)
    while (free := shutil.disk_usage(root).free) < needed:
        if (oldest := next(unused, None)) is None:
            raise LonghaulError(
                f"The node's copy needs {format_bytes(needed)}, but {root.parent} has "
                f"{format_bytes(free)} free. Name a larger disk, or leave node_copy out."
            )
        durable.remove_unfinished(oldest)
        _remove_shards(oldest)
        (oldest / IN_USE).unlink()
        with suppress(OSError):  # it contains a file of the user's
            oldest.rmdir()


def _copy_all(
    missing: list[tuple[Path, Path, Shard]], guard: Callable[[], None], progress: Progress
) -> None:
    failed = threading.Event()

    def advance(count: int) -> None:
        guard()
        if failed.is_set():
            raise CancelledError
        progress.advance(count)

    def copy(each: tuple[Path, Path, Shard]) -> None:
        path, source, shard = each
        try:
            _copy(path, source, shard, advance)
        except CancelledError:
            pass
        except BaseException:
            failed.set()
            raise

    for_each(copy, missing, THREADS)


def _copy(path: Path, source: Path, shard: Shard, advance: Callable[[int], None]) -> None:
    if not durable.has_size(source, shard.bytes):
        raise damaged(source, "is missing or has been cut off")
    sha256 = hashlib.sha256()
    with (
        durable.replacing(path) as temporary,
        source.open("rb") as old,
        temporary.open("wb") as new,
    ):
        while piece := old.read(CHUNK_BYTES):
            advance(len(piece))
            sha256.update(piece)
            new.write(piece)
        if shard.sha256 and sha256.hexdigest() != shard.sha256:
            raise damaged(source, "has been altered")
