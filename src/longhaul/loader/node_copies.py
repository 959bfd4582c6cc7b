"""Copying a dataset's shards to the node's own disk, once for all its processes.

One lock on that disk covers deciding, copying and deleting. The kernel releases it after a kill.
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
from longhaul.shards.room import in_units

log = logging.getLogger(__name__)

D = TypeVar("D", bound=Dataset)

FORMAT_VERSION = 1
PIECE_BYTES = 2**24
THREADS = 4
LOOK_EVERY_S = 0.1
IN_USE = "in-use"
# Only what is named as we name a copy's folder, or a shard in it, is ever deleted.
_FOLDER_NAME, _SHARD_NAME = re.compile(r"[0-9a-f]{32}"), re.compile(r"[0-9a-f]{32}-.+")

# For each copy that this process uses, a descriptor with a shared lock that keeps it from deletion.
_in_use: dict[Path, int] = {}


def node_copy(
    dataset: D, to: str | Path | None = None, *, guard: Callable[[], None] = lambda: None
) -> D:
    """The same samples, read from copies of the shards under `to`, by default $TMPDIR.

    `guard` is called often, and raises to stop. Whole shards are kept for the next call.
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
        with _alone_in(root, guard):
            _copy_missing(folder, dict(zip(paths, sources, strict=True)), guard)
    except OSError as error:
        raise LonghaulError(
            f"The copy to {root} failed ({error}). Name a folder on the node's own disk, with room."
        ) from None
    return dataset.with_files(paths)


def _name(source: Path, shard: Shard) -> str:
    """It changes with the content, so a copy is never stale."""
    content = shard.sha256 or _short_digest([source, shard.bytes, source.stat().st_mtime_ns])
    return f"{content[:32]}-{source.name[-50:]}"


def _short_digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def _make_own_folder(folder: Path) -> None:
    """A link would lead our deletions elsewhere."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if status.st_uid != os.geteuid() or not stat.S_ISDIR(status.st_mode):
        raise LonghaulError(f"{folder} is not your own folder. Name another place for the copy.")


@contextmanager
def _alone_in(root: Path, guard: Callable[[], None]) -> Iterator[None]:
    _make_own_folder(root)
    with (root / "lock").open("a") as lock:
        while not _takes(lock.fileno()):
            guard()
            time.sleep(LOOK_EVERY_S)
        try:
            yield
        finally:
            # By hand, since a child that was forked meanwhile has the descriptor too.
            fcntl.flock(lock, fcntl.LOCK_UN)


def _takes(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _is_unused(folder: Path) -> bool:
    with (folder / IN_USE).open("a") as lock:
        return _takes(lock.fileno())


def _copy_missing(
    folder: Path, wanted: dict[Path, tuple[Path, Shard]], guard: Callable[[], None]
) -> None:
    _make_own_folder(folder)
    durable.remove_unfinished(folder)
    if _is_unused(folder):
        _remove_shards(folder, but=wanted)
        if folder in _in_use:  # it was deleted by hand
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
    _make_room(folder.parent, needed)
    log.info("Copying %s to %s.", in_units(needed), folder)
    with Progress("copy to the node", needed, "B") as progress:
        _copy_all(missing, guard, progress)


def _remove_shards(folder: Path, but: Container[Path] = ()) -> None:
    for path in list(folder.iterdir()):
        is_ours = _SHARD_NAME.fullmatch(path.name) and stat.S_ISREG(path.lstat().st_mode)
        if is_ours and path not in but:
            path.unlink()


def _is_copy(path: Path) -> bool:
    is_named_so = _FOLDER_NAME.fullmatch(path.name) and not path.is_symlink()
    return bool(is_named_so) and (path / IN_USE).is_file()


def _make_room(root: Path, needed: int) -> None:
    """Delete the copies that nothing uses, the stalest first, until there is room."""
    copies = sorted(filter(_is_copy, root.iterdir()), key=lambda each: each.stat().st_mtime)
    unused = filter(_is_unused, copies)
    while (free := shutil.disk_usage(root).free) < needed:
        if (stalest := next(unused, None)) is None:
            raise LonghaulError(
                f"The node's copy needs {in_units(needed)}, but {root.parent} has "
                f"{in_units(free)} free. Name a larger disk, or leave node_copy out."
            )
        durable.remove_unfinished(stalest)
        _remove_shards(stalest)
        (stalest / IN_USE).unlink()
        with suppress(OSError):  # It holds something of the user's.
            stalest.rmdir()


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
    with durable.replacing(path) as aside, source.open("rb") as old, aside.open("wb") as new:
        while piece := old.read(PIECE_BYTES):
            advance(len(piece))
            sha256.update(piece)
            new.write(piece)
        if shard.sha256 and sha256.hexdigest() != shard.sha256:
            raise damaged(source, "has been altered")
