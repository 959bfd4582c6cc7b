"""Mapping files, and copying from many maps at once by address.

A shuffled batch touches about as many shards as it has samples, and a NumPy call for each would
cost more than the copying. But all maps lie in one address space, so one call can serve them all.
Callers answer for the addresses: each must lie in a map that they hold.
"""

import ctypes
import functools
import mmap
import os
import tempfile
from collections.abc import Sequence
from typing import IO, Any

import numpy as np

from longhaul.shards.format import Array, Indices

ADDRESS_SPACE_BYTES = 2**48
# From here on, a call for each row costs nothing beside the copy.
LARGE_ROW_BYTES = 2**15
# A gather into a caller's array goes through a buffer that stays in the processor's cache.
PIECE_BYTES = 2**18
MAX_WRITE_PARTS = 1024

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)


class _Region:
    """Memory that NumPy can view. A view keeps it alive."""

    def __init__(self, address: int, shape: tuple[int, ...]) -> None:
        self._address, self._shape = address, shape
        self.__array_interface__ = {
            "data": (address, True),
            "shape": shape,
            "strides": (1,) * len(shape),
            "typestr": "|u1",
            "version": 3,
        }


class _Map(_Region):
    def __del__(self, unmap: Any = _libc.munmap) -> None:
        unmap(self._address, self._shape[0])


def map_file(descriptor: int, size: int) -> Array:
    """A file's bytes, read-only. Unlike Python's own maps, this holds no descriptor open."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return np.asarray(_Map(address, (size,)))


@functools.cache
def _rows(*row_bytes: int) -> Array:
    """Row i starts at the address i + 1. Never name the result: a debugger would print it."""
    return np.asarray(_Region(1, (ADDRESS_SPACE_BYTES - 1, *row_bytes)))


def gather_rows(addresses: Indices, row_bytes: int, out: Array | None = None) -> Array:
    """Bytes of shape (n, row_bytes), from each of n addresses. `out` is such an array."""
    if out is None and row_bytes < LARGE_ROW_BYTES:
        return _rows(row_bytes)[addresses - 1]
    if out is None:
        out = np.empty((len(addresses), row_bytes), np.uint8)
    if row_bytes < LARGE_ROW_BYTES:
        step, places = PIECE_BYTES // row_bytes, addresses - 1
        for start in range(0, len(out), step):
            out[start : start + step] = _rows(row_bytes)[places[start : start + step]]
    else:
        first = out.ctypes.data
        for row, address in enumerate(addresses.tolist()):
            ctypes.memmove(first + row * row_bytes, address, row_bytes)
    return out


def gather_runs(addresses: Indices, sizes: Indices) -> Array:
    """The bytes of n runs, end to end."""
    space, starts = _rows().data, addresses - 1
    spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
    return np.frombuffer(bytearray().join([space[a:b] for a, b in spans]), np.uint8)


class Probe:
    """Tells whether mapped bytes can be read, in one system call for a thousand maps.

    Touching a map beyond the end of a file that was cut short kills a process. The kernel,
    asked to write those bytes somewhere, only fails.
    """

    def __init__(self) -> None:
        self._sink: IO[bytes] = (
            open(os.memfd_create("longhaul-probe"), "wb", buffering=0)  # noqa: SIM115
            if hasattr(os, "memfd_create")
            else tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        )

    def readable(self, single_bytes: Sequence[memoryview]) -> bool:
        try:
            for start in range(0, len(single_bytes), MAX_WRITE_PARTS):
                parts = single_bytes[start : start + MAX_WRITE_PARTS]
                if os.pwritev(self._sink.fileno(), parts, 0) != len(parts):
                    return False
        except OSError:
            return False
        return True

    def __del__(self) -> None:
        if hasattr(self, "_sink"):
            self._sink.close()
