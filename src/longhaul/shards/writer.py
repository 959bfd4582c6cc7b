"""Streams batches into one shard file."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import h5py
import numpy as np

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.paths import local_path
from longhaul.shards import hdf5
from longhaul.shards.arrays import ArrayWriter
from longhaul.shards.batches import fit_batch, infer_fields
from longhaul.shards.codecs import Codec, Compression, Level, choose_codecs
from longhaul.shards.format import (
    CHECKSUM_GROUP,
    DENSE,
    FORMAT_VERSION,
    TEXT,
    VERSION_KEY,
    Array,
    Field,
    Shard,
    array_names,
    as_bytes,
    is_count,
)
from longhaul.shards.samples import PackedBatch

ALIGNMENT_BYTES = 64
# An array of unknown length is spooled: in memory up to this size, then in a temporary file.
SPOOL_BYTES = 16 * 2**20
SPOOL_PIECE_ROWS = 2**16


def write_shard(
    path: str | os.PathLike[str],
    batches: Iterable[Mapping[str, Array]],
    samples: int,
    *,
    compression: Compression = None,
    level: Level = None,
    guard: Callable[[], None] | None = None,
) -> Shard:
    """Write `samples` samples of dense fields to `path`, atomically.

    A batch maps field names to arrays of shape (count, ...). The first batch, which may be empty,
    sets each field's dtype and shape. `guard` is called just before the rename, and can raise to
    prevent it.
    """
    path = local_path(path)
    if not is_count(samples):
        raise LonghaulError(f"{path}: the number of samples is {samples!r}. Give 0 or more.")
    batches, fields = _peek_fields(path, batches)
    codecs = choose_codecs(path, fields, compression, level)
    fitted = (fit_batch(path, batch, fields) for batch in batches)
    packed = (PackedBatch(count, arrays) for arrays, count in fitted)
    return store(path, packed, int(samples), fields, codecs, guard)


def store(
    path: Path,
    batches: Iterable[PackedBatch],
    samples: int,
    fields: Mapping[str, Field],
    codecs: Mapping[str, Codec],
    guard: Callable[[], None] | None = None,
) -> Shard:
    """Write batches that have already been validated against `fields`."""
    # Aligned chunks would each leave a gap, which the manifest would have to list.
    alignment = 1 if codecs else ALIGNMENT_BYTES
    with durable.replacing(path, guard) as temporary:
        with hdf5.creating(temporary, alignment) as (file, check_writes), ExitStack() as spools:
            file.attrs[VERSION_KEY] = np.int64(FORMAT_VERSION)
            file.attrs["samples"] = np.int64(samples)
            writers = {
                name: ArrayWriter(
                    file, name, field.dtype, (samples, *field.shape), codecs.get(name), kind=DENSE
                )
                for name, field in fields.items()
                if field.kind == DENSE
            }
            spooled = [
                _SpooledField(name, field, path.parent, spools)
                for name, field in fields.items()
                if field.kind != DENSE
            ]
            _stream(_counted(path, batches, samples), writers, spooled, check_writes)
            for each in spooled:
                writers |= each.store(file, codecs.get(each.name))
            _store_checksums(file, writers)
        with ThreadPoolExecutor(1) as disk:
            # Hash the file while it is being flushed.
            flushed = disk.submit(durable.flush, temporary)
            digest = durable.file_digest(temporary)
            flushed.result()
        return Shard(path.name, samples, temporary.stat().st_size, digest)


def _peek_fields(
    path: Path, batches: Iterable[Mapping[str, Array]]
) -> tuple[Iterable[Mapping[str, Array]], dict[str, Field]]:
    rest = iter(batches)
    first = next(rest, None)
    if first is None:
        raise LonghaulError(f"{path}: there is no batch. Give one, even empty, to set the fields.")
    # iter() releases the first batch once it is consumed. A bare list would keep it in memory.
    return itertools.chain(iter([first]), rest), infer_fields(path, first)


def _counted(path: Path, batches: Iterable[PackedBatch], samples: int) -> Iterator[PackedBatch]:
    seen = 0
    for batch in batches:
        seen += batch.samples
        if seen > samples:
            break
        yield batch
    if seen != samples:
        raise LonghaulError(
            f"{path}: {samples} samples were announced, but the batches hold "
            f"{'at least ' if seen > samples else ''}{seen}. Correct the count or the batches."
        )


def _stream(
    batches: Iterable[PackedBatch],
    writers: Mapping[str, ArrayWriter],
    spooled: list["_SpooledField"],
    check_writes: Callable[[], None],
) -> None:
    # HDF5 allocates arrays and chunks in the order they are written. Allocating the arrays first,
    # and advancing the compressed ones in step, makes the file independent of the batch sizes.
    for writer in sorted(writers.values(), key=lambda writer: writer.block_rows):
        writer.allocate()
    chunked = {name: writer for name, writer in writers.items() if writer.codec}
    stride = min((writer.block_rows for writer in chunked.values()), default=1)
    written = 0
    for batch in batches:
        for name, writer in writers.items():
            if not writer.codec:
                writer.add(batch.arrays[name])
        start = 0
        while chunked and start < batch.samples:
            stop = min(batch.samples, start + stride - (written + start) % stride)
            for name, writer in chunked.items():
                writer.add(batch.arrays[name][start:stop])
            start = stop
        for each in spooled:
            each.add(batch)
        check_writes()
        written += batch.samples


def _store_checksums(file: h5py.File, writers: Mapping[str, ArrayWriter]) -> None:
    group = hdf5.create_group(file, CHECKSUM_GROUP)
    for name, writer in writers.items():
        field, _, part = name.partition("/")
        if part and field not in group:
            hdf5.create_group(group, field)
        group.create_dataset(name, data=writer.checksums, track_times=False)


class _SpooledField:
    """Spools a ragged, sparse or text field to its end, as a contiguous array cannot grow."""

    def __init__(self, name: str, field: Field, folder: Path, stack: ExitStack) -> None:
        self.name, self._field = name, field
        self._samples = self._values = self._highest_index = 0
        self._spools: dict[str, IO[bytes]] = {
            array.partition("/")[2]: stack.enter_context(
                tempfile.SpooledTemporaryFile(SPOOL_BYTES, dir=str(folder))  # noqa: SIM115
            )
            for array in array_names(name, field)
        }
        self._spools["offsets"].write(np.int64(0).tobytes())

    def add(self, batch: PackedBatch) -> None:
        parts = {part: batch.arrays[f"{self.name}/{part}"] for part in self._spools}
        parts["offsets"] = parts["offsets"] + self._values
        for part, spool in self._spools.items():
            spool.write(as_bytes(parts[part]).data)
        if "indices" in parts:
            self._highest_index = int(parts["indices"].max(initial=self._highest_index))
        self._samples += batch.samples
        self._values += len(parts["values"])

    def store(self, file: h5py.File, codec: Codec | None) -> dict[str, ArrayWriter]:
        field, group = self._field, hdf5.create_group(file, self.name)
        group.attrs["kind"] = np.bytes_(field.kind)
        if field.shape:
            group.attrs["shape"] = np.array([-1 if n is None else n for n in field.shape], np.int64)
        count: np.dtype[Any] = np.dtype(np.int64)
        numbers = np.dtype(np.uint8) if field.kind == TEXT else field.dtype
        # For each part: its type in the spool, its type in the file, and its shape.
        plans = {
            "offsets": (count, count, (self._samples + 1,)),
            "shapes": (count, count, (self._samples, len(field.shape))),
            "indices": (count, np.min_scalar_type(self._highest_index), (self._values,)),
            "values": (numbers, numbers, (self._values,)),
        }
        writers = {}
        for part, spool in self._spools.items():
            spool_dtype, stored, shape = plans[part]
            flat = part in ("indices", "values")
            writer = ArrayWriter(group, part, stored, shape, codec if flat else None, flat=flat)
            spool.seek(0)
            while piece := spool.read(
                SPOOL_PIECE_ROWS * spool_dtype.itemsize * int(np.prod(shape[1:]))
            ):
                writer.add(np.frombuffer(piece, spool_dtype).reshape(-1, *shape[1:]))
            writers[f"{self.name}/{part}"] = writer
        return writers
