"""Reads batches of dense, ragged, sparse and text fields from shards. Thread-safe."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from longhaul import cpus
from longhaul.shards import hdf5
from longhaul.shards.columns import Column
from longhaul.shards.format import (
    DENSE,
    MAX_SAMPLE_BYTES,
    RAGGED,
    SPARSE,
    TEXT,
    Array,
    Field,
    Indices,
    Shard,
    array_names,
    as_bytes,
    damaged,
    out_of_memory,
)
from longhaul.shards.layout import inspect
from longhaul.shards.mapping import Listing, MappedShards, ShardChangedError
from longhaul.shards.ragged import Ragged, Sparse, offsets_of

# Leaves room for several datasets under Linux's usual limit of 65,530 maps, at two a shard.
MAX_MAPPED_SHARDS = 8192
# Below these sizes, in total and per block, using threads costs more than it saves.
MIN_PARALLEL_BYTES = 2**20
MIN_PARALLEL_BLOCK_BYTES = 2**13


class Reader:
    """Reads batches from the shards of a listing, mapping each shard on first use."""

    def __init__(self, listing: Listing, threads: int) -> None:
        self._listing, self._threads = listing, _Threads(threads)
        self._state: _State | None = None

    def gather(
        self, shard_ids: Indices, rows: Indices, names: Sequence[str], out: Mapping[str, Array]
    ) -> dict[str, Any]:
        """Read n > 0 samples: row `rows[i]` of shard `shard_ids[i]`. Fields in `out` go into it."""
        for _ in range(2):
            state = self._state
            if state is None or len(state.maps.mapped) > MAX_MAPPED_SHARDS:
                # A thread that is still reading keeps the old state, and so its maps, alive.
                state = self._state = _State(self._listing, self._threads)
            try:
                state.maps.prepare(shard_ids)
            except ShardChangedError as change:
                self._state, changed = None, self._listing.files[change.args[0]]
                continue
            return {name: state.gather(name, shard_ids, rows, out.get(name)) for name in names}
        raise damaged(changed, "is being altered")


class _Threads:
    def __init__(self, count: int) -> None:
        self._count, self._pool = count, ThreadPoolExecutor(max(count - 1, 1))

    def parallel_map(self, work: Callable[[Any], None], jobs: Sequence[Any], size: int) -> None:
        def run(share: Sequence[Any]) -> None:
            for job in share:
                work(job)

        worthwhile = size >= max(MIN_PARALLEL_BYTES, len(jobs) * MIN_PARALLEL_BLOCK_BYTES)
        count = min(self._count, len(jobs)) if worthwhile else 1
        others = [self._pool.submit(run, jobs[n::count]) for n in range(1, count)]
        try:
            run(jobs[::count])
        finally:
            wait(others)
        for other in others:
            other.result()


class _State:
    """The mapped shards and the record of their verified blocks, which are discarded together."""

    def __init__(self, listing: Listing, threads: _Threads) -> None:
        self.maps, self._fields, self._paths = MappedShards(listing), listing.fields, listing.files
        files = hdf5.OpenFiles()
        try:
            self._columns = {
                array: Column(array, listing, self.maps, files, threads.parallel_map)
                for name, field in listing.fields.items()
                for array in array_names(name, field)
            }
        except MemoryError as error:
            raise out_of_memory(listing.files[0].parent) from error

    def gather(self, name: str, shard_ids: Indices, rows: Indices, out: Array | None) -> Any:
        field, count = self._fields[name], len(rows)
        if field.kind == DENSE:
            target = None if out is None else as_bytes(out).reshape(count, field.sample_bytes)
            content = self._columns[name].rows(shard_ids, rows, target)
            return np.ndarray((count, *field.shape), field.dtype, content)
        bounds = self._columns[f"{name}/offsets"].rows(
            np.concatenate([shard_ids, shard_ids]), np.concatenate([rows, rows + 1])
        )
        starts, stops = bounds.view(np.int64).reshape(2, count)
        counts = stops - starts
        content = self._columns[f"{name}/values"].runs(shard_ids, starts, counts)
        offsets = offsets_of(counts)
        if field.kind == TEXT:
            return self._texts(name, shard_ids, content.tobytes(), offsets)
        values = content.view(field.dtype)
        shapes = self._columns[f"{name}/shapes"].rows(shard_ids, rows).view(np.int64)
        sizes = shapes.prod(axis=1)
        self._require(_are_shapes_of(field, shapes) & (sizes >= 0), name, shard_ids)
        if field.kind == RAGGED:
            self._require(sizes == counts, name, shard_ids)
            return Ragged(values, offsets, shapes, field_shape=field.shape)
        indices = self._indices(name, shard_ids, starts, counts)
        # Check the bounds: SciPy and torch would write wherever an index points.
        filled = counts.nonzero()[0]
        highest = np.maximum.reduceat(indices.view(np.uint64), offsets[filled])
        self._require(highest < sizes[filled].view(np.uint64), name, shard_ids[filled])
        return Sparse(values, offsets, shapes, indices, field_shape=field.shape)

    def _require(self, valid: Array, name: str, shard_ids: Indices) -> None:
        """Raise unless all of `valid` is True. Checksums cannot catch a writer's own mistakes."""
        if not valid.all():
            path = self._paths[shard_ids[valid.argmin()]]
            raise damaged(path, f"has a sample of field {name!r} that does not fit its own shape")

    def _texts(self, name: str, shard_ids: Indices, content: bytes, offsets: Indices) -> Array:
        texts: list[str] = []
        try:
            for start, stop in pairwise(offsets.tolist()):
                texts.append(content[start:stop].decode())
        except UnicodeDecodeError:
            path = self._paths[shard_ids[len(texts)]]
            raise damaged(path, f"has a sample of field {name!r} that is not UTF-8") from None
        return np.array(texts, object)

    def _indices(self, name: str, shard_ids: Indices, starts: Indices, counts: Indices) -> Indices:
        """Read sparse indices as int64. Each shard stores them in the narrowest type that fits."""
        column, indices = self._columns[f"{name}/indices"], np.empty(counts.sum(), np.int64)
        widths = column.row_bytes[shard_ids]
        for width in set(widths.tolist()):
            has_width = widths == width
            content = column.runs(shard_ids[has_width], starts[has_width], counts[has_width])
            indices[slice(None) if has_width.all() else has_width.repeat(counts)] = content.view(
                f"u{width}"
            )
        return indices


def _are_shapes_of(field: Field, shapes: Indices) -> Array:
    """Return bool (n,): whether each row of `shapes`, (n, axes), is valid for the field."""
    max_elements = 2.0**63 if field.kind == SPARSE else MAX_SAMPLE_BYTES / field.dtype.itemsize
    # Sum logarithms to avoid overflow. Count a size of 0 as 1, or it would hide huge axes.
    valid = np.log2(np.maximum(shapes, 1)).sum(axis=1) <= math.log2(max_elements)
    for axis, size in enumerate(field.shape):
        valid &= shapes[:, axis] >= 0 if size is None else shapes[:, axis] == size
    return np.asarray(valid)


def empty_batch(field: Field) -> Any:
    if field.kind in (DENSE, TEXT):
        return np.empty((0, *field.shape), object if field.kind == TEXT else field.dtype)
    parts = np.empty(0, field.dtype), offsets_of([]), np.empty((0, len(field.shape)), np.int64)
    if field.kind == RAGGED:
        return Ragged(*parts, field_shape=field.shape)
    return Sparse(*parts, np.empty(0, np.int64), field_shape=field.shape)


def default_threads() -> int:
    return min(cpus.available(), 4)


class UnlistedShard:
    """Reads a shard that no manifest describes."""

    def __init__(self, listing: Listing) -> None:
        self._listing, self._reader = listing, Reader(listing, 1)

    def gather(self, rows: Indices, names: Sequence[str]) -> dict[str, Any]:
        if rows.min() < 0 or rows.max() >= self._listing.shards[0].samples:
            raise IndexError(f"{self._listing.files[0]} has no such rows")
        return self._reader.gather(np.zeros_like(rows), rows, names, {})

    def release(self) -> None:
        """Unmap the file until the next read."""
        self._reader = Reader(self._listing, 1)


def open_unlisted(path: Path, shard: Shard) -> tuple[UnlistedShard, list[str]]:
    """Open a shard that no manifest describes. Return its reader and its field names."""
    fields, layout = inspect(path, shard)
    return UnlistedShard(Listing(fields, [path], [shard], [layout])), list(fields)
