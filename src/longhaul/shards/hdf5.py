"""Opens HDF5 files without file locks, which shared file systems refuse or leave stale."""

import io
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
from h5py import h5d, h5f, h5fd, h5g, h5l, h5p

from longhaul.shards.format import stat_regular_file

# Leaves room for several datasets under the usual limit of 1,024 descriptors.
MAX_OPEN_FILES = 128


class DeferredErrorFile(io.FileIO):
    """Hides write errors from HDF5, which would crash on closing. `check` raises them later."""

    failure: OSError | None = None

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        size = len(rest)
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = OSError(*error.args)
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self.failure = self.failure or OSError(*error.args)
            return 0

    def check(self) -> None:
        if self.failure:
            raise self.failure


@contextmanager
def creating(path: Path, alignment_bytes: int) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """Yield a new HDF5 file with reproducible bytes, and a function that checks for write errors.

    A failed write, as on a full disk, is raised as OSError by that function or on exit.
    """
    with DeferredErrorFile(path, "x+") as output:
        with _create(path, output, alignment_bytes) as file:
            yield file, output.check
        output.check()


def _create(path: Path, output: DeferredErrorFile, alignment_bytes: int) -> h5py.File:
    creation = h5p.create(h5p.FILE_CREATE)
    creation.set_obj_track_times(False)
    access = h5p.create(h5p.FILE_ACCESS)
    # This driver takes no locks.
    access.set_fileobj_driver(h5fd.fileobj_driver, output)
    # The 1.10 layout checksums all metadata. In older ones, a flipped bit can crash the library.
    access.set_libver_bounds(h5f.LIBVER_V110, h5f.LIBVER_V110)
    access.set_alignment(1, alignment_bytes)
    return h5py.File(h5f.create(os.fsencode(path), h5f.ACC_TRUNC, fcpl=creation, fapl=access))


def create_group(file: h5py.Group, name: str) -> h5py.Group:
    """Create a group with no timestamp."""
    creation = h5p.create(h5p.GROUP_CREATE)
    creation.set_obj_track_times(False)
    return h5py.Group(h5g.create(file.id, name.encode(), gcpl=creation))


def open_file(path: Path) -> h5py.File:
    """Open read-only. There is no chunk cache, since readers take whole chunks from many files."""
    stat_regular_file(path)
    try:
        return h5py.File(path, "r", locking=False, rdcc_nbytes=0)
    except OSError as error:
        if "locking" not in str(error):
            raise
    # The user's code already has the file open with a lock, and HDF5 requires the same setting.
    return h5py.File(path, "r", rdcc_nbytes=0)


def get_local(group: h5py.Group, path: str) -> Any:
    """Return `group[path]`, rejecting links and external data. HDF5 would open any file named."""
    check_no_link(group, path)
    found = group[path]
    if isinstance(found, h5py.Dataset):
        check_stored_here(found.id, path)
    return found


def check_no_link(group: h5py.Group, path: str) -> None:
    parts = path.encode().split(b"/")
    for count in range(1, len(parts) + 1):
        if group.id.links.get_info(b"/".join(parts[:count])).type != h5l.TYPE_HARD:
            raise ValueError(f"{path} is a link")


def check_stored_here(dataset: h5d.DatasetID, path: str) -> None:
    """Reject a virtual or externally stored dataset.

    Call this first: even asking for a virtual dataset's shape makes HDF5 open its sources.
    """
    creation = dataset.get_create_plist()
    if creation.get_layout() == h5d.VIRTUAL or creation.get_external_count():
        raise ValueError(f"{path} is virtual, or lies in other files")


class OpenFile:
    def __init__(self, path: Path) -> None:
        self.file = open_file(path)
        # Cached, since looking up a dataset costs more than reading a block of it.
        self.datasets: dict[str, h5py.Dataset] = {}


class OpenFiles:
    """A thread-safe LRU cache of open HDF5 files."""

    def __init__(self) -> None:
        self._files: OrderedDict[tuple[Path, object], OpenFile] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, path: Path, stamp: object) -> OpenFile:
        """Return the open file. It is reopened if `stamp`, its inode and mtime, has changed."""
        with self._lock:
            # Files are never closed explicitly: a thread may be reading one. Each closes when its
            # last reference is dropped.
            if (path, stamp) not in self._files:
                for stale in [key for key in self._files if key[0] == path]:
                    del self._files[stale]
                self._files[path, stamp] = OpenFile(path)
            self._files.move_to_end((path, stamp))
            if len(self._files) > MAX_OPEN_FILES:
                self._files.popitem(last=False)
            return self._files[path, stamp]
