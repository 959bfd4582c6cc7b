"""Streaming batches into one shard."""

import itertools
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.shards import hdf5
from longhaul.shards.batches import fit_batch, infer_fields
from longhaul.shards.format import (
    CHECKSUM_GROUP,
    FORMAT_VERSION,
    VERSION_KEY,
    Array,
    Field,
    Shard,
    block_checksum,
)

# Reading one sample checks, and perhaps inflates, its whole block, so blocks stay small.
BLOCK_BYTES = 64 * 1024
MAX_BLOCK_SAMPLES = 1024
ALIGNMENT_BYTES = 64
DEFAULT_GZIP_LEVEL = 4


def write_shard(
    path: Path,
    batches: Iterable[Mapping[str, Array]],
    samples: int,
    *,
    compression: str | None = None,
    level: int | None = None,
    guard: Callable[[], None] | None = None,
) -> Shard:
    """Write `samples` samples to `path`, which appears whole or not at all.

    A batch maps field names to arrays of shape (count, ...). The first batch, which may be
    empty, sets each field's dtype and shape. `compression` is None, "lzf", or "gzip" with a
    `level` from 1 to 9. `guard` runs just before the rename, and raises to prevent it.
    """
    _check_options(path, samples, compression, level)
    batches, fields = _peek_fields(path, batches)
    with durable.replacing(path, guard) as aside:
        with hdf5.creating(aside, 1 if compression else ALIGNMENT_BYTES) as (file, check_writes):
            file.attrs[VERSION_KEY] = np.int64(FORMAT_VERSION)
            file.attrs["samples"] = np.int64(samples)
            writers = {
                name: _FieldWriter(file, name, field, samples, compression, level)
                for name, field in fields.items()
            }
            _stream(path, batches, samples, writers, check_writes)
            checksums = hdf5.create_group(file, CHECKSUM_GROUP)
            for name, writer in writers.items():
                checksums.create_dataset(name, data=writer.checksums, track_times=False)
        return Shard(path.name, int(samples), aside.stat().st_size, durable.file_digest(aside))


def _check_options(path: Path, samples: int, compression: str | None, level: int | None) -> None:
    if samples < 0:
        raise LonghaulError(f"{path}: the number of samples is {samples}. Give 0 or more.")
    if compression not in (None, "gzip", "lzf"):
        raise LonghaulError(f"{path}: {compression!r} is not a compression. Use gzip, lzf or none.")
    if level is not None and compression != "gzip":
        raise LonghaulError(f"{path}: only gzip takes a level. Use gzip, or leave the level out.")
    if level is not None and level not in range(1, 10):
        raise LonghaulError(f"{path}: {level!r} is not a gzip level. Use 1 to 9.")


def _peek_fields(
    path: Path, batches: Iterable[Mapping[str, Array]]
) -> tuple[Iterable[Mapping[str, Array]], dict[str, Field]]:
    rest = iter(batches)
    first = next(rest, None)
    if first is None:
        raise LonghaulError(f"{path}: there is no batch. Give one, even empty, to set the fields.")
    # An exhausted iterator lets go of the first batch, where a bare list would keep it.
    return itertools.chain(iter([first]), rest), infer_fields(path, first)


def _stream(
    path: Path,
    batches: Iterable[Mapping[str, Array]],
    samples: int,
    writers: Mapping[str, "_FieldWriter"],
    check_writes: Callable[[], None],
) -> None:
    fields = {name: writer.field for name, writer in writers.items()}
    # HDF5 lays chunks out as they arrive. Advancing all fields together, never past the end of
    # a block, makes that order independent of where the batches begin.
    stride = min(writer.block_samples for writer in writers.values())
    written = 0
    for batch in batches:
        arrays, count = fit_batch(path, batch, fields)
        if written + count > samples:
            raise _miscount(path, samples, f"at least {written + count}")
        start = 0
        while start < count:
            stop = min(count, start + stride - (written + start) % stride)
            for name, writer in writers.items():
                writer.add(arrays[name][start:stop])
            check_writes()
            start = stop
        written += count
    if written != samples:
        raise _miscount(path, samples, str(written))


def _miscount(path: Path, samples: int, found: str) -> LonghaulError:
    return LonghaulError(
        f"{path}: {samples} samples were announced, but the batches hold {found}. "
        "Correct the count or the batches."
    )


class _FieldWriter:
    """Collects one field's samples into blocks, and stores each block as it fills."""

    def __init__(
        self,
        file: h5py.File,
        name: str,
        field: Field,
        samples: int,
        compression: str | None,
        level: int | None,
    ) -> None:
        self.field = field
        self.block_samples = _block_samples(field, samples)
        self.checksums = np.zeros(-(-samples // self.block_samples), np.uint32)
        self._block = np.zeros((self.block_samples, *field.shape), field.dtype)
        self._samples, self._stored, self._held = samples, 0, 0
        # HDF5 has no chunks of size zero.
        self._compression = compression if samples and field.sample_bytes else None
        self._level = int(level or DEFAULT_GZIP_LEVEL)
        self._dataset = file.create_dataset(
            name, (samples, *field.shape), field.dtype, track_times=False, **self._storage()
        )
        # A string of fixed length lies in the checksummed header; others lie in an unchecked heap.
        self._dataset.attrs["kind"] = np.bytes_(field.kind)
        self._dataset.attrs["block_samples"] = np.int64(self.block_samples)

    def add(self, values: Array) -> None:
        """Take samples of shape (count, *field.shape), no more than the block has room for."""
        self._block[self._held : self._held + len(values)] = values
        self._held += len(values)
        if self._held == self.block_samples or self._stored + self._held == self._samples:
            self._store_block()

    def _storage(self) -> dict[str, Any]:
        if self._compression is None:
            return {}
        chunked = {"chunks": self._block.shape, "compression": self._compression, "shuffle": True}
        if self._compression == "gzip":
            return chunked | {"compression_opts": self._level}
        # Unlike gzip, lzf has no check of its own to stop it from decoding damaged bytes.
        return chunked | {"fletcher32": True}

    def _store_block(self) -> None:
        self._block[self._held :] = 0
        _clear_padding(self._block)
        values = self._block[: self._held]
        self.checksums[self._stored // self.block_samples] = block_checksum(values)
        if self._compression == "gzip":
            # Deflating here, outside h5py's global lock, lets threads compress side by side.
            corner = (self._stored,) + (0,) * len(self.field.shape)
            chunk = zlib.compress(_shuffle_bytes(self._block), self._level)
            self._dataset.id.write_direct_chunk(corner, chunk)
        elif values.size:
            self._dataset[self._stored : self._stored + self._held] = values
        self._stored += self._held
        self._held = 0


def _block_samples(field: Field, samples: int) -> int:
    """A power of two, so that the blocks of all fields line up, or else the whole shard."""
    fitting = min(BLOCK_BYTES // max(field.sample_bytes, 1), MAX_BLOCK_SAMPLES)
    return max(1, min(1 << max(fitting.bit_length() - 1, 0), samples))


def _shuffle_bytes(block: Array) -> bytes:
    """HDF5's shuffle filter: the first byte of every number, then the second, and so on."""
    return block.reshape(-1).view(np.uint8).reshape(-1, block.itemsize).T.tobytes()


def _clear_padding(block: Array) -> None:
    """Zero the stray memory that follows the ten bytes of each x86 long double."""
    if block.dtype.kind in "fc" and np.finfo(block.dtype).nmant == 63:
        block.reshape(-1).view(np.uint8).reshape(-1, block.real.itemsize)[:, 10:] = 0
