"""Writes one array of a shard, block by block."""

import math
from typing import Any

import h5py
import numpy as np

from longhaul.shards.codecs import LZF, ZSTD, Codec
from longhaul.shards.format import MAX_BLOCK_SAMPLES, Array, as_bytes, block_checksum

BLOCK_BYTES = 64 * 1024
SMALL_BLOCK_BYTES = 16 * 1024


class ArrayWriter:
    """Buffers an array's rows, and checksums and writes each block when it is full."""

    def __init__(
        self,
        parent: h5py.Group,
        name: str,
        dtype: np.dtype[Any],
        shape: tuple[int, ...],
        codec: Codec | None,
        *,
        kind: str | None = None,
        flat: bool = False,
    ) -> None:
        """`flat` marks a 1-D array of values or indices. In other arrays, each row is a sample."""
        self._rows, self._written, self._buffered = shape[0], 0, 0
        row_bytes = dtype.itemsize * math.prod(shape[1:])
        # HDF5 has no chunks of size zero.
        self.codec = codec if self._rows and row_bytes else None
        self.block_rows = _block_rows(self._rows, row_bytes, codec, flat)
        self.checksums = np.zeros(-(-self._rows // self.block_rows), np.uint32)
        self._block = np.zeros((self.block_rows, *shape[1:]), dtype)
        storage = {"chunks": self._block.shape, **self.codec.storage()} if self.codec else {}
        self._dataset = parent.create_dataset(name, shape, dtype, track_times=False, **storage)
        if kind:
            # A fixed-length string is stored in the header, which has a checksum. A variable-length
            # one would go in the global heap, which has none.
            self._dataset.attrs["kind"] = np.bytes_(kind)
        self._dataset.attrs["block_samples"] = np.int64(self.block_rows)

    def allocate(self) -> None:
        """Allocate an uncompressed array's file space now. HDF5 would wait for the first write."""
        if not self.codec and self._dataset.size:
            self._dataset[(0,) * self._block.ndim] = self._block.flat[0]

    def add(self, rows: Array) -> None:
        while len(rows):
            whole = 0 if self._buffered or self.codec else len(rows) - len(rows) % self.block_rows
            if whole and not _has_padding(self._block.dtype):
                self._store(np.ascontiguousarray(rows[:whole], self._block.dtype))
                rows = rows[whole:]
                continue
            taken = min(len(rows), self.block_rows - self._buffered)
            self._block[self._buffered : self._buffered + taken] = rows[:taken]
            self._buffered, rows = self._buffered + taken, rows[taken:]
            if self._buffered == self.block_rows or self._written + self._buffered == self._rows:
                self._block[self._buffered :] = 0
                if _has_padding(self._block.dtype):
                    as_bytes(self._block).reshape(-1, self._block.real.itemsize)[:, 10:] = 0
                self._store(self._block[: self._buffered])
                self._buffered = 0

    def _store(self, rows: Array) -> None:
        for start in range(0, len(rows), self.block_rows):
            block = rows[start : start + self.block_rows]
            self.checksums[(self._written + start) // self.block_rows] = block_checksum(block)
        if self.codec and self.codec.name != LZF:
            corner = (self._written,) + (0,) * (rows.ndim - 1)
            self._dataset.id.write_direct_chunk(corner, self.codec.encode(self._block))
        elif rows.size:
            self._dataset[self._written : self._written + len(rows)] = rows
        self._written += len(rows)


def _block_rows(rows: int, row_bytes: int, codec: Codec | None, flat: bool) -> int:
    """Return the rows per block: a power of two, so that all fields' blocks align, or all rows."""
    small = flat or (codec and codec.name == ZSTD)
    fitting = (SMALL_BLOCK_BYTES if small else BLOCK_BYTES) // max(row_bytes, 1)
    if not flat:
        fitting = min(fitting, MAX_BLOCK_SAMPLES)
    return max(1, min(1 << max(fitting.bit_length() - 1, 0), rows))


def _has_padding(dtype: np.dtype[Any]) -> bool:
    """Return whether `dtype` is an x86 long double: 10 bytes, then uninitialised padding."""
    return dtype.char in "gG" and np.finfo(dtype).nmant == 63
