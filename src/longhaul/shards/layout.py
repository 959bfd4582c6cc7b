"""The byte offsets of a shard's arrays. The manifest records them, so readers can bypass HDF5."""

import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from longhaul.shards import hdf5
from longhaul.shards.codecs import FILTERS, LZF, pipeline
from longhaul.shards.format import (
    CHECKSUM_GROUP,
    DENSE,
    MAX_BLOCK_SAMPLES,
    MAX_EXPANSION,
    TEXT,
    VERSION_KEY,
    Array,
    Field,
    Indices,
    Shard,
    array_names,
    check_file,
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
    """Return the SHA-256 of a shard's frame (its non-value bytes) and its manifest entry.

    The frame includes the blocks' CRCs, so together they cover every byte of the file.
    """
    types = {name: [field.kind, field.dtype.str, field.shape] for name, field in fields.items()}
    digest = hashlib.sha256(json.dumps([shard.samples, types, arrays], sort_keys=True).encode())
    for piece in frame:
        digest.update(piece)
    return digest.hexdigest()


def check_arrays(
    shard: Shard, fields: Mapping[str, Field], arrays: Mapping[str, ArrayLayout]
) -> None:
    """Raise ValueError unless the arrays match the shard's samples and fields, and fit its file."""
    for name, array in arrays.items():
        field, _, part = name.partition("/")
        is_flat, size = part in ("values", "indices"), array.rows * array.row_bytes
        rows = arrays[f"{field}/values"].rows if is_flat else shard.samples + (part == "offsets")
        max_block_rows = max(rows, 1) if is_flat else min(max(rows, 1), MAX_BLOCK_SAMPLES)
        if array.rows != rows or array.row_bytes not in _row_bytes(fields[field], part):
            raise ValueError(f"{name!r} is not of the size that the samples of {shard.file} need")
        is_inside = (
            0 < array.block_rows <= max_block_rows
            and array.checksums_offset + 4 * array.blocks <= shard.bytes
            and array.offset + (0 if array.compression else size) <= shard.bytes
        )
        if not is_inside or size > MAX_EXPANSION * shard.bytes:
            raise ValueError(f"{name!r} does not fit in {shard.file}")


def _row_bytes(field: Field, part: str) -> tuple[int, ...]:
    if not part:
        return (field.sample_bytes,)
    value_bytes = 1 if field.kind == TEXT else field.dtype.itemsize
    sizes = {"values": (value_bytes,), "offsets": (8,), "shapes": (8 * len(field.shape),)}
    return sizes.get(part, (1, 2, 4, 8))


def inspect(path: Path, shard: Shard) -> tuple[dict[str, Field], Layout]:
    """Read a shard's fields, sorted by name, and its layout from its HDF5 metadata."""
    with reading(path):
        check_file(path, shard)
        with hdf5.open_file(path) as file:
            check_version(path, file.attrs.get(VERSION_KEY))
            if (samples := file.attrs["samples"]) != shard.samples:
                raise damaged(path, f"has {samples} samples, but is listed with {shard.samples}")
            names = sorted(set(file) - {CHECKSUM_GROUP})
            fields = {name: _field(path, name, hdf5.get_local(file, name)) for name in names}
            arrays, spans = {}, []
            for name in [array for field in names for array in array_names(field, fields[field])]:
                arrays[name], array_spans = _array(file, name)
                spans += array_spans
        check_arrays(shard, fields, arrays)
        frame = _gaps(spans, shard.bytes)
        with path.open("rb") as stream:
            pieces = []
            for start, stop in frame:
                stream.seek(start)
                pieces.append(stream.read(stop - start))
        return fields, Layout(arrays, frame, fingerprint(shard, fields, arrays, pieces))


def chunked_array(file: h5py.File, name: str, layout: ArrayLayout) -> h5py.Dataset:
    """Return a compressed array, after checking that its chunks and filters match `layout`."""
    dataset = hdf5.get_local(file, name)
    if not isinstance(dataset, h5py.Dataset) or dataset.dtype.hasobject or not dataset.shape:
        raise ValueError(f"{name} is not an array of numbers")
    rows, *row_shape = dataset.shape
    found = rows, dataset.dtype.itemsize * math.prod(row_shape), dataset.chunks, _filters(dataset)
    chunk = (layout.block_rows, *row_shape)
    if found != (layout.rows, layout.row_bytes, chunk, pipeline(str(layout.compression))):
        raise ValueError(f"{name} is not chunked and compressed as longhaul does it")
    return dataset


def chunk_spans(file: h5py.File, name: str, layout: ArrayLayout) -> Indices:
    """Return each compressed block's start and stop offset in the file, as int64 (blocks, 2)."""
    found: list[Any] = []
    chunked_array(file, name, layout).id.chunk_iter(found.append)
    # HDF5 skips a filter that fails on a chunk, and records that in `filter_mask`. Only lzf, which
    # HDF5 itself decodes, can cope with that.
    skips_filters = layout.compression != LZF and any(chunk.filter_mask for chunk in found)
    if len(found) != layout.blocks or skips_filters:
        raise ValueError(f"{name} has chunks that are missing, or not compressed")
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
    return parse_field(path, name, hdf5.get_local(stored, "values").dtype.str, shape, kind)


def _filters(dataset: h5py.Dataset) -> list[int]:
    creation = dataset.id.get_create_plist()
    return [creation.get_filter(n)[0] for n in range(creation.get_nfilters())]


def _array(file: h5py.File, name: str) -> tuple[ArrayLayout, list[Span]]:
    dataset, checksums = (
        hdf5.get_local(file, name),
        hdf5.get_local(file, f"{CHECKSUM_GROUP}/{name}"),
    )
    filters = _filters(dataset)
    compression = next((codec for codec, number in FILTERS.items() if number in filters), None)
    if dataset.chunks and not compression:
        raise ValueError(f"{name} is not chunked and compressed as longhaul does it")
    rows, *row_shape = dataset.shape
    layout = ArrayLayout(
        rows,
        dataset.dtype.itemsize * math.prod(row_shape),
        int(dataset.attrs["block_samples"]),
        dataset.id.get_offset() if dataset.size and not compression else 0,
        checksums.id.get_offset() if rows else 0,
        compression,
    )
    if layout.block_rows < 1 or len(checksums) != layout.blocks:
        raise ValueError(f"{dataset.name} has the wrong number of checksums")
    if compression:
        return layout, chunk_spans(file, name, layout).tolist()
    return layout, [(layout.offset, layout.offset + rows * layout.row_bytes)]


def _gaps(spans: list[Span], size: int) -> tuple[Span, ...]:
    gaps, reached = [], 0
    for start, stop in [*sorted(map(tuple, spans)), (size, size)]:
        if start > reached:
            gaps.append((reached, start))
        reached = max(reached, stop)
    return tuple(gaps)
