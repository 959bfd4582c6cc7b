"""Maps many files into one address range, so that a single NumPy array covers them all.

A shuffled batch touches about as many shards as it has samples. One NumPy call per shard would cost
more than the copying.
"""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from longhaul.shards import page_cache
from longhaul.shards.format import Array, Indices

HUGE_PAGE_BYTES = 2**21
SLOT_BYTES = 2**16  # a whole number of pages on any system
# Rows are copied in equal-sized cells. Below this cell size, copying twice is faster.
SMALLEST_CELL_BYTES = 256
# The size of the intermediate buffer for that second copy, which fits in the CPU cache.
BUFFER_BYTES = 2**18
MAX_WRITE_PARTS = 1024
MAP_FIXED = 0x10  # on Linux, macOS and the BSDs

# Python's mmap cannot map at a fixed address, and keeps a descriptor open for each mapping.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
# A batch of small samples should release the GIL only for its copy: to get it back from another
# thread takes longer than a small call does. PyDLL keeps it. So does NumPy's indexing of small
# arrays, but not `take`.
_pwritev = ctypes.PyDLL(None).pwritev
_pwritev.restype = ctypes.c_ssize_t
_pwritev.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_int, ctypes.c_int64)


def _map(address: int | None, size: int, flags: int, descriptor: int = -1) -> int:
    found: int = _libc.mmap(address, size, mmap.PROT_READ, flags, descriptor, 0)
    if found == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return found


def _scratch_file() -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create("longhaul")
    with tempfile.TemporaryFile() as stream:
        return os.dup(stream.fileno())


class _Reservation:
    """A reserved address range with no memory behind it. NumPy views of it keep it alive."""

    def __init__(self, size: int) -> None:
        self._span = _map(None, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), size
        data = (self._span[0], True)
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}

    def __del__(self, unmap: Any = _libc.munmap) -> None:
        if hasattr(self, "_span"):
            unmap(*self._span)


class Arena:
    """Address space for files of the given sizes. `offsets[i]` is where file i starts in it."""

    def __init__(self, sizes: Sequence[int]) -> None:
        offsets, end = [], 0
        for size in sizes:
            end += -end % (HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else SLOT_BYTES)
            offsets.append(end)
            end += size
        self.offsets, self._sizes = np.array(offsets, np.int64), sizes
        reserved = np.asarray(_Reservation(end + 2 * HUGE_PAGE_BYTES))
        self._bytes = reserved[-reserved.ctypes.data % HUGE_PAGE_BYTES :]
        # A C iovec (address, length) for the last byte of each file.
        last_bytes = np.ones((len(offsets), 2), np.uintp)
        last_bytes[:, 0] = self._bytes.ctypes.data + self.offsets + np.array(sizes) - 1
        self._last_bytes = last_bytes.view(f"V{last_bytes[0].nbytes}").reshape(-1)
        # The last non-zero byte of each file. Truncation within the last page zeroes it.
        self._marks, self._mark_values = self.offsets.copy(), np.zeros(len(offsets), np.uint8)
        self.fits_in_memory, self.disk_reads = page_cache.fits(sum(sizes)), page_cache.DiskReads()
        # Huge pages make copies as fast as from NumPy's own arrays, and disk reads long. But each
        # page fault reads megabytes, which is wasted if they are evicted before use.
        self._huge_pages = self.fits_in_memory and hasattr(mmap, "MADV_HUGEPAGE")
        self._address, self._sink = self._bytes.ctypes.data, _scratch_file()
        self._read_ahead = page_cache.ReadAhead()
        weakref.finalize(self, os.close, self._sink).atexit = False

    def map(self, number: int, descriptor: int) -> Array:
        """Map file `number` at its offset, and return its bytes as uint8 (size,)."""
        content = self._bytes[self.offsets[number] :][: self._sizes[number]]
        _map(content.ctypes.data, len(content), mmap.MAP_SHARED | MAP_FIXED, descriptor)
        if self._huge_pages and len(content) >= HUGE_PAGE_BYTES:
            # only a hint, so failure is ignored
            page_cache.madvise(content.ctypes.data, len(content), mmap.MADV_HUGEPAGE)
        tail = content[-mmap.PAGESIZE :].tobytes()
        mark = len(content) - 1 - min(len(tail) - len(tail.rstrip(b"\0")), len(tail) - 1)
        self._marks[number], self._mark_values[number] = self.offsets[number] + mark, content[mark]
        return content

    def are_intact(self, numbers: Indices) -> bool:
        """Return whether none of these files has been truncated, with one syscall per 1,024 files.

        Reading a mapping past the end of a truncated file raises SIGBUS. Passing the same address
        to pwritev() only makes that call fail.
        """
        for start in range(0, len(numbers), MAX_WRITE_PARTS):
            parts = self._last_bytes[numbers[start : start + MAX_WRITE_PARTS]]
            if _pwritev(self._sink, parts.tobytes(), len(parts), 0) != len(parts):
                return False
        return self._bytes[self._marks[numbers]].tobytes() == self._mark_values[numbers].tobytes()

    def advise(self, starts: Indices, stops: Indices) -> None:
        """Start reading n > 0 byte ranges from disk, all at once and without their neighbours."""
        for span in page_cache.merged(self._address + starts, self._address + stops):
            page_cache.will_need(*span)

    def load(self, start: int, stop: int) -> None:
        """Read a long byte range from disk."""
        page_cache.load(self._address + start, self._address + stop)

    def read_ahead(self, start: int, stop: int) -> None:
        """Like `load`, but in the background, after the ranges of earlier calls."""
        self._read_ahead.add(self._address + start, self._address + stop)

    def runs(self, offsets: Indices, sizes: Indices) -> Array:
        """Return n byte ranges, concatenated as flat uint8."""
        spans, content = (
            zip(offsets.tolist(), (offsets + sizes).tolist(), strict=True),
            self._bytes.data,
        )
        return np.frombuffer(bytearray().join([content[a:b] for a, b in spans]), np.uint8)

    def rows(self, starts: Indices, row_bytes: int) -> "Rows":
        return Rows(self._bytes, starts, row_bytes)


class Rows:
    """Gathers rows from several arrays in one buffer, which begin at the byte offsets `starts`."""

    def __init__(self, content: Array, starts: Indices, row_bytes: int) -> None:
        self._row_bytes = row_bytes
        # `take` can write straight into the caller's array, but needs a regular 2-D source.
        cell = int(np.gcd.reduce(starts - starts[0], initial=row_bytes))
        self._on_grid = cell >= min(row_bytes, SMALLEST_CELL_BYTES)
        if self._on_grid:
            shift = int(starts[0] % cell)
            self._source = np.ndarray(((len(content) - shift) // cell, cell), "u1", content, shift)
            self._starts, self._cells = starts // cell, np.arange(row_bytes // cell)
        else:
            shape = (len(content) - row_bytes + 1, row_bytes)
            self._source = np.ndarray(shape, "u1", content, strides=(1, 1))
            self._starts = starts

    def gather(self, numbers: Indices, rows: Indices, out: Array | None) -> Array:
        """Return uint8 (n, row_bytes), in `out` if given: row `rows[i]` of array `numbers[i]`."""
        if self._on_grid and len(self._cells) == 1:
            cells = self._starts[numbers] + rows
            if out is None and self._row_bytes < SMALLEST_CELL_BYTES:
                return np.asarray(self._source[cells])
            return self._source.take(cells, 0, out, "clip")
        if self._on_grid:
            cells = (self._starts[numbers] + rows * len(self._cells))[:, np.newaxis] + self._cells
            target = None if out is None else out.reshape(*cells.shape, -1)
            return self._source.take(cells, 0, target, "clip").reshape(len(rows), -1)
        offsets = self._starts[numbers] + rows * self._row_bytes
        if out is None:
            return np.asarray(self._source[offsets])
        if (step := BUFFER_BYTES // self._row_bytes) < 8:
            for row, offset in enumerate(offsets.tolist()):
                out[row] = self._source[offset]
        else:
            for start in range(0, len(out), step):
                out[start : start + step] = self._source[offsets[start : start + step]]
        return out
