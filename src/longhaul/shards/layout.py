"""Where a shard's arrays lie. The manifest records it, so that readers need not ask HDF5."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from longhaul.shards import hdf5
from longhaul.shards.codecs import FILTERS
from longhaul.shards.format import (
    CHECKSUM_GROUP,
    DENSE,
    TEXT,
    VERSION_KEY,
    Array,
    Field,
    Indices,
    Shard,
    array_names,
    check_size,
    check_version,
    damaged,
    parse_field,
    reading,
)

Span = tuple[int, int]


class ArrayLayout(NamedTuple):
    rows: int
    row_bytes: int
    block_rows: int
    offset: int  # of the values, unless they are compressed
    checksums_offset: int
    compression: str | None

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block_rows)


@dataclass(frozen=True)
class Layout:
    arrays: dict[str, ArrayLayout]
    frame: tuple[Span, ...]  # all bytes that are not values: metadata, checksums and padding
    fingerprint: str


def fingerprint(
    shard: Shard,
    fields: Mapping[str, Field],
    arrays: Mapping[str, ArrayLayout],
    frame: Iterable[bytes | memoryview],
) -> str:
    """A digest of a shard's frame, and of all that the manifest says about reading it.

    The frame holds the blocks' checksums, so with them this vouches for every byte.
    """
    types = {name: [field.kind, field.dtype.str, field.shape] for name, field in fields.items()}
    digest = hashlib.sha256(json.dumps([shard.samples, types, arrays], sort_keys=True).encode())
    for piece in frame:
        digest.update(piece)
    return digest.hexdigest()


def inspect(path: Path, shard: Shard) -> tuple[dict[str, Field], Layout]:
    """A shard's fields, in sorted order, and its layout, by its own metadata."""
    with reading(path):
        check_size(path, shard, path.stat())
        with hdf5.open_file(path) as file:
            check_version(path, file.attrs.get(VERSION_KEY))
            if (samples := file.attrs["samples"]) != shard.samples:
                raise damaged(path, f"has {samples} samples, but is listed with {shard.samples}")
            names = sorted(set(file) - {CHECKSUM_GROUP})
            fields = {name: _field(path, name, file[name]) for name in names}
            arrays, spans = {}, []
            for name in [array for field in names for array in array_names(field, fields[field])]:
                arrays[name], own = _array(file[name], file[CHECKSUM_GROUP][name])
                spans += own
        frame = _between(spans, shard.bytes)
        with path.open("rb") as stream:
            pieces = []
            for start, stop in frame:
                stream.seek(start)
                pieces.append(stream.read(stop - start))
        return fields, Layout(arrays, frame, fingerprint(shard, fields, arrays, pieces))


def chunk_spans(dataset: h5py.Dataset) -> Indices:
    """The start and stop in the file of each compressed block: (blocks, 2)."""
    found: list[Any] = []
    dataset.id.chunk_iter(found.append)
    found.sort(key=lambda chunk: chunk.chunk_offset)
    return np.array([(c.byte_offset, c.byte_offset + c.size) for c in found], np.int64)


def frame_pieces(content: Array, layout: Layout) -> list[memoryview]:
    return [content[start:stop].data for start, stop in layout.frame]


def _field(path: Path, name: str, stored: Any) -> Field:
    kind = bytes(stored.attrs["kind"]).decode()
    if kind == DENSE:
        return parse_field(path, name, stored.dtype.str, stored.shape[1:], kind)
    if kind == TEXT:
        return Field(str)
    shape = [None if size < 0 else size for size in stored.attrs["shape"]]
    return parse_field(path, name, stored["values"].dtype.str, shape, kind)


def _array(dataset: h5py.Dataset, checksums: h5py.Dataset) -> tuple[ArrayLayout, list[Span]]:
    creation = dataset.id.get_create_plist()
    filters = {creation.get_filter(n)[0] for n in range(creation.get_nfilters())}
    compression = next((name for name, number in FILTERS.items() if number in filters), None)
    rows, *row_shape = dataset.shape
    layout = ArrayLayout(
        rows,
        dataset.dtype.itemsize * int(np.prod(row_shape)),
        int(dataset.attrs["block_samples"]),
        dataset.id.get_offset() if dataset.size and not compression else 0,
        checksums.id.get_offset() if rows else 0,
        compression,
    )
    if layout.block_rows < 1 or len(checksums) != layout.blocks:
        raise ValueError(f"{dataset.name} has the wrong number of checksums")
    if compression:
        return layout, chunk_spans(dataset).tolist()
    return layout, [(layout.offset, layout.offset + rows * layout.row_bytes)]


def _between(spans: list[Span], size: int) -> tuple[Span, ...]:
    gaps, reached = [], 0
    for start, stop in [*sorted(map(tuple, spans)), (size, size)]:
        if start > reached:
            gaps.append((reached, start))
        reached = max(reached, stop)
    return tuple(gaps)
