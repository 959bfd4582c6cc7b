"""Gathering checked samples from one shard."""

import mmap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from longhaul.shards import hdf5
from longhaul.shards.format import Array, Field, Indices, Shard, block_checksum, damaged
from longhaul.shards.layout import FieldLayout, check_size, fingerprint, read_layout, reading


def group_by(keys: Indices) -> Iterator[tuple[int, Indices]]:
    """Each distinct value in `keys`, which has shape (n,) with n > 0, and where it occurs."""
    order = np.argsort(keys, kind="stable")
    for places in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[places[0]]), places


class ShardReader:
    """Reads one shard, for any number of threads. It opens the file on first use."""

    def __init__(
        self, path: Path, shard: Shard, fields: Mapping[str, Field], fingerprint: str
    ) -> None:
        self._path, self._shard = path, shard
        self._fields, self._fingerprint = fields, fingerprint
        self._file: _ShardFile | None = None

    def gather(self, rows: Indices, names: Sequence[str]) -> dict[str, Array]:
        """New arrays of shape (n, *field.shape), for `rows` of shape (n,) with n > 0."""
        with reading(self._path):
            # Checked on every read, since touching a map past the file's end kills the process.
            status = check_size(self._path, self._shard)
            stamp = (status.st_ino, status.st_mtime_ns)
            file = self._file
            if file is None or file.stamp != stamp:
                file = self._file = _ShardFile(self._path, stamp, self._listed_layouts())
            return file.gather(rows, names, self._shard.samples)

    def release(self) -> None:
        """Let go of the file, but remember its layout and which blocks were checked."""
        if file := self._file:
            file.release()

    def _listed_layouts(self) -> dict[str, FieldLayout]:
        layouts = read_layout(self._path, self._shard)
        fields = {name: layout.field for name, layout in layouts.items()}
        if fields != self._fields or fingerprint(layouts) != self._fingerprint:
            raise damaged(self._path, "is not the shard that the manifest describes")
        return layouts


def open_unlisted(path: Path, shard: Shard) -> tuple[ShardReader, list[str]]:
    """A reader of a shard that no manifest describes, and its fields' names."""
    with reading(path):
        layouts = read_layout(path, shard)
    fields = {name: layout.field for name, layout in layouts.items()}
    return ShardReader(path, shard, fields, fingerprint(layouts)), list(fields)


class _ShardFile:
    """One state of a shard's file, as told by `stamp`."""

    def __init__(self, path: Path, stamp: tuple[int, int], layouts: dict[str, FieldLayout]) -> None:
        self.stamp = stamp
        self._path, self._layouts = path, layouts
        self._checked = {name: np.zeros(len(at.checksums), bool) for name, at in layouts.items()}
        # For each field, an array over the map or else an h5py dataset, which slices like one.
        self._sources: dict[str, Array] | None = None

    def release(self) -> None:
        # Nothing is closed by hand: a thread in mid-read holds its own reference, and the file
        # closes when the last one goes.
        self._sources = None

    def gather(self, rows: Indices, names: Sequence[str], samples: int) -> dict[str, Array]:
        sources = self._sources
        if sources is None:
            sources = self._sources = self._open(samples)
        return {
            name: self._take(name, sources[name], rows)
            if isinstance(sources[name], np.ndarray)
            else self._inflate(name, sources[name], rows)
            for name in names
        }

    def _open(self, samples: int) -> dict[str, Array]:
        mapped = file = None
        sources: dict[str, Array] = {}
        for name, layout in self._layouts.items():
            shape, dtype = (samples, *layout.field.shape), layout.field.dtype
            if not layout.field.sample_bytes:
                sources[name] = np.empty(shape, dtype)
            elif layout.offset is None:
                file = file or hdf5.open_file(self._path)
                sources[name] = file[name]
            else:
                mapped = mapped or _map(self._path)
                sources[name] = np.ndarray(shape, dtype, mapped, layout.offset)
        return sources

    def _take(self, name: str, values: Array, rows: Indices) -> Array:
        blocks = rows // self._layouts[name].block_samples
        for block in set(blocks[~self._checked[name][blocks]].tolist()):
            self._checked_block(name, values, block)
        return values.take(rows, axis=0)

    def _inflate(self, name: str, chunked: Array, rows: Indices) -> Array:
        layout = self._layouts[name]
        blocks, within = np.divmod(rows, layout.block_samples)
        values = np.empty((len(rows), *layout.field.shape), layout.field.dtype)
        for block, places in group_by(blocks):
            values[places] = self._checked_block(name, chunked, block)[within[places]]
        return values

    def _checked_block(self, name: str, source: Array, block: int) -> Array:
        layout = self._layouts[name]
        start = block * layout.block_samples
        values = source[start : start + layout.block_samples]
        if not self._checked[name][block]:
            if block_checksum(values) != layout.checksums[block]:
                where = f"samples {start} to {start + len(values) - 1} of field {name!r}"
                raise damaged(self._path, f"has been altered in {where}")
            self._checked[name][block] = True
        return values


def _map(path: Path) -> mmap.mmap:
    with path.open("rb", buffering=0) as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)
