"""Mapping many files side by side, so that one array holds them all.

A shuffled batch touches about as many shards as it has samples, and a NumPy call for each would
cost more than the copying.
"""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from longhaul.shards import room
from longhaul.shards.format import Array, Indices

HUGE_PAGE_BYTES = 2**21
SLOT_BYTES = 2**16  # a whole number of pages on any system
# Rows are copied in cells of one size. Smaller cells than this cost more than a second copy.
SMALLEST_CELL_BYTES = 256
# That second copy is from a buffer that stays in the processor's cache.
PIECE_BYTES = 2**18
MAX_WRITE_PARTS = 1024
MAP_FIXED = 0x10  # on Linux, macOS and the BSDs

# Python's own maps cannot be placed, and each holds a descriptor open.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.pwritev.restype = ctypes.c_ssize_t
_libc.pwritev.argtypes = (ctypes.c_int, ctypes.c_char_p, ctypes.c_int, ctypes.c_int64)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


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


def _suit_huge_pages(sizes: Sequence[int]) -> bool:
    """With them, a copy is as fast as from NumPy's own arrays, and the disk is read in long runs.

    A fault then reads megabytes, which is a waste unless they can stay until they are used.
    """
    if not hasattr(mmap, "MADV_HUGEPAGE") or max(sizes) < HUGE_PAGE_BYTES:
        return False
    frees = (room.node_memory_free(), room.cgroup_memory_free())
    return all(free is None or sum(sizes) <= free / 2 for free in frees)


class _Reservation:
    """Addresses with no memory behind them. NumPy's views keep it alive."""

    def __init__(self, size: int) -> None:
        self._span = _map(None, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS), size
        data = (self._span[0], True)
        self.__array_interface__ = {"data": data, "shape": (size,), "typestr": "|u1", "version": 3}

    def __del__(self, unmap: Any = _libc.munmap) -> None:
        if hasattr(self, "_span"):
            unmap(*self._span)


class Arena:
    """Room for files of the given sizes. A place counts bytes from the arena's start."""

    def __init__(self, sizes: Sequence[int]) -> None:
        places, end = [], 0
        for size in sizes:
            end += -end % (HUGE_PAGE_BYTES if size >= HUGE_PAGE_BYTES else SLOT_BYTES)
            places.append(end)
            end += size
        self.places, self._sizes = np.array(places, np.int64), sizes
        reserved = np.asarray(_Reservation(end + 2 * HUGE_PAGE_BYTES))
        self._bytes = reserved[-reserved.ctypes.data % HUGE_PAGE_BYTES :]
        # C's iovec, an address and a length, for the last byte of each file.
        self._last_bytes = np.ones((len(places), 2), np.uintp)
        self._last_bytes[:, 0] = self._bytes.ctypes.data + self.places + np.array(sizes) - 1
        # Of each file, the last byte that is not zero. A cut within the last page clears it.
        self._marks, self._mark_values = self.places.copy(), np.zeros(len(places), np.uint8)
        self._huge_pages, self._sink = _suit_huge_pages(sizes), _scratch_file()
        weakref.finalize(self, os.close, self._sink).atexit = False

    def map(self, number: int, descriptor: int) -> Array:
        """Put a file in its place, and return its bytes."""
        content = self._bytes[self.places[number] :][: self._sizes[number]]
        _map(content.ctypes.data, len(content), mmap.MAP_SHARED | MAP_FIXED, descriptor)
        if self._huge_pages and len(content) >= HUGE_PAGE_BYTES:
            _libc.madvise(content.ctypes.data, len(content), mmap.MADV_HUGEPAGE)  # a mere hint
        tail = content[-mmap.PAGESIZE :].tobytes()
        mark = len(content) - 1 - min(len(tail) - len(tail.rstrip(b"\0")), len(tail) - 1)
        self._marks[number], self._mark_values[number] = self.places[number] + mark, content[mark]
        return content

    def whole(self, numbers: Indices) -> bool:
        """Whether none of these files has lost a byte, in one call for a thousand.

        Touching a map beyond the end of a file that was cut short kills a process. The kernel,
        asked to write those bytes somewhere, only fails.
        """
        for start in range(0, len(numbers), MAX_WRITE_PARTS):
            parts = self._last_bytes.take(numbers[start : start + MAX_WRITE_PARTS], 0)
            if _libc.pwritev(self._sink, parts.tobytes(), len(parts), 0) != len(parts):
                return False
        found = self._bytes.take(self._marks.take(numbers))
        return found.tobytes() == self._mark_values.take(numbers).tobytes()

    def runs(self, places: Indices, sizes: Indices) -> Array:
        """The bytes of n runs, end to end."""
        spans, content = (
            zip(places.tolist(), (places + sizes).tolist(), strict=True),
            self._bytes.data,
        )
        return np.frombuffer(bytearray().join([content[a:b] for a, b in spans]), np.uint8)

    def rows(self, firsts: Indices, row_bytes: int) -> "Rows":
        return Rows(self._bytes, firsts, row_bytes)


class Rows:
    """Arrays with rows of one size, which start at the places `firsts`."""

    def __init__(self, content: Array, firsts: Indices, row_bytes: int) -> None:
        self._row_bytes = row_bytes
        # `take` fills a caller's array with no copy between, but needs a plain grid to take from.
        cell = int(np.gcd.reduce(firsts - firsts[0], initial=row_bytes))
        self._on_grid = cell >= min(row_bytes, SMALLEST_CELL_BYTES)
        if self._on_grid:
            shift = int(firsts[0] % cell)
            self._source = np.ndarray(((len(content) - shift) // cell, cell), "u1", content, shift)
            self._firsts, self._cells = firsts // cell, np.arange(row_bytes // cell)
        else:
            shape = (len(content) - row_bytes + 1, row_bytes)
            self._source = np.ndarray(shape, "u1", content, strides=(1, 1))
            self._firsts = firsts

    def gather(self, numbers: Indices, rows: Indices, out: Array | None) -> Array:
        """Bytes of shape (n, row bytes): row `rows[i]` of array `numbers[i]`. `out` is such."""
        if self._on_grid:
            cells = (self._firsts[numbers] + rows * len(self._cells))[:, np.newaxis] + self._cells
            target = None if out is None else out.reshape(*cells.shape, -1)
            return self._source.take(cells, 0, target, "clip").reshape(len(rows), -1)
        places = self._firsts[numbers] + rows * self._row_bytes
        if out is None:
            return np.asarray(self._source[places])
        if (step := PIECE_BYTES // self._row_bytes) < 8:
            for row, place in enumerate(places.tolist()):
                out[row] = self._source[place]
        else:
            for start in range(0, len(out), step):
                out[start : start + step] = self._source[places[start : start + step]]
        return out
