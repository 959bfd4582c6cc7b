"""Reads and checksums rows of one array, across all the shards that a batch touches."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from longhaul.shards import arena, codecs, hdf5
from longhaul.shards.format import Array, Indices, as_bytes, damaged, reading
from longhaul.shards.layout import chunk_spans, chunked_array
from longhaul.shards.mapping import Listing, MappedShards
from longhaul.shards.ragged import offsets_of

# Calls a function on each job, in threads if worthwhile. The int is the jobs' total bytes.
ParallelMap = Callable[[Callable[[Any], None], Sequence[Any], int], None]


class Column:
    """One named array, such as "image" or "atoms/values", across all shards.

    In every method, `shard_ids` must refer to shards that `maps` has already mapped.
    """

    def __init__(
        self,
        name: str,
        listing: Listing,
        maps: MappedShards,
        files: hdf5.OpenFiles,
        parallel_map: ParallelMap,
    ) -> None:
        self._name, self._paths, self._maps = name, listing.files, maps
        self._files, self._parallel_map = files, parallel_map
        self._layouts = layouts = [layout.arrays[name] for layout in listing.layouts]
        table = np.array([layout[:4] for layout in layouts], np.int64).T.copy()
        self._rows, self.row_bytes, self._block_rows, offsets = table
        self._starts = maps.arena.offsets + offsets
        self._compressed = np.array([layout.compression is not None for layout in layouts])
        self._any_compressed = bool(self._compressed.any())
        # lzf is decoded by h5py, under its global lock, so threads would not help.
        self._any_lzf = any(layout.compression == codecs.LZF for layout in layouts)
        # Blocks are numbered across the shards.
        self._first_blocks = offsets_of([layout.blocks for layout in layouts])
        self._checked = np.zeros(self._first_blocks[-1], bool)
        self._unchecked, self._all_checked = len(self._checked), False
        field, _, part = name.partition("/")
        self._field, self._part = field, part
        # The shuffle filter needs the element size, and a dense field's row has many elements.
        self._dense_itemsize = 0 if part else listing.fields[field].dtype.itemsize

    def rows(self, shard_ids: Indices, rows: Indices, out: Array | None = None) -> Array:
        """Return n > 0 valid rows as uint8 (n, row_bytes), in `out` if it is given."""
        row_bytes = self._layouts[shard_ids[0]].row_bytes
        if not row_bytes or (self._any_compressed and self._compressed[shard_ids].any()):
            if out is None:
                out = np.empty((len(rows), row_bytes), np.uint8)
            if row_bytes:
                self._decode(shard_ids, rows, np.ones_like(rows), out.reshape(-1))
            return out
        if not self._all_checked:
            self._check(self._first_blocks[shard_ids] + rows // self._block_rows[shard_ids])
        return self._uncompressed.gather(shard_ids, rows, out)

    @cached_property
    def _uncompressed(self) -> arena.Rows:
        uncompressed = ~self._compressed & (self._rows > 0)
        # Ignore compressed and empty arrays, whose offsets would shrink the cell size of `Rows`.
        firsts = np.where(uncompressed, self._starts, self._starts[uncompressed][0])
        return self._maps.arena.rows(firsts, int(self.row_bytes[uncompressed][0]))

    def runs(self, shard_ids: Indices, starts: Indices, counts: Indices) -> Array:
        """Return n ranges of rows, concatenated as flat uint8. All arguments have shape (n,)."""
        # The ranges were read from the file, so they need a bounds check.
        outside = (starts < 0) | (counts < 0) | (counts > self._rows[shard_ids] - starts)
        if outside.any():
            path = self._paths[shard_ids[outside][0]]
            raise damaged(path, f"has been altered in the offsets of field {self._field!r}")
        filled = counts > 0
        shard_ids, starts, counts = shard_ids[filled], starts[filled], counts[filled]
        row_bytes, block_rows = self.row_bytes[shard_ids], self._block_rows[shard_ids]
        if self._any_compressed and self._compressed[shard_ids].any():
            out = np.empty(counts @ row_bytes, np.uint8)
            self._decode(shard_ids, starts, counts, out)
            return out
        if not self._all_checked:
            first = starts // block_rows
            spanned = (starts + counts - 1) // block_rows - first + 1
            shifts = self._first_blocks[shard_ids] + first - offsets_of(spanned)[:-1]
            self._check(np.repeat(shifts, spanned) + np.arange(spanned.sum()))
        return self._maps.arena.runs(
            self._starts[shard_ids] + starts * row_bytes, counts * row_bytes
        )

    def _check(self, blocks: Indices) -> None:
        checked = self._checked[blocks]
        if checked.all():
            return
        unchecked = np.unique(blocks[~checked])
        shard_ids = np.searchsorted(self._first_blocks, unchecked, side="right") - 1
        local_blocks = unchecked - self._first_blocks[shard_ids]

        def check(job: tuple[int, int]) -> None:
            self._block(*job)

        jobs = list(zip(shard_ids.tolist(), local_blocks.tolist(), strict=True))
        self._parallel_map(check, jobs, self._bytes_of_blocks(shard_ids))
        # Threads can make this count inexact, so it only decides when to run the exact test.
        self._unchecked -= len(unchecked)
        self._all_checked = self._unchecked <= 0 and bool(self._checked.all())

    def _bytes_of_blocks(self, shard_ids: Indices | list[int]) -> int:
        return int(self._block_rows[shard_ids] @ self.row_bytes[shard_ids])

    def _decode(self, shard_ids: Indices, starts: Indices, counts: Indices, out: Array) -> None:
        """Fill `out` with the given non-empty ranges of rows, decoding each block once."""
        follows = (shard_ids[1:] == shard_ids[:-1]) & (starts[1:] == (starts + counts)[:-1])
        heads = np.flatnonzero(np.concatenate([[True], ~follows]))
        joined = np.stack([shard_ids[heads], starts[heads], np.add.reduceat(counts, heads)], axis=1)
        copies, place = defaultdict(list), 0
        for shard_id, start, count in joined.tolist():
            layout = self._layouts[shard_id]
            block, within = divmod(start, layout.block_rows)
            while count:
                taken = min(count, layout.block_rows - within)
                size = taken * layout.row_bytes
                copies[shard_id, block].append((within * layout.row_bytes, place, size))
                block, within, count, place = block + 1, 0, count - taken, place + size

        def copy(job: tuple[int, int]) -> None:
            content = self._block(*job)
            for source, target, size in copies[job]:
                out[target : target + size] = content[source : source + size]

        size = self._bytes_of_blocks([shard_id for shard_id, _ in copies])
        self._parallel_map(copy, sorted(copies), 0 if self._any_lzf else size)

    def _block(self, shard_id: int, block: int) -> Array:
        """Return one block's uncompressed bytes, after verifying their CRC."""
        layout, content = self._layouts[shard_id], self._maps.mapped[shard_id].content
        start = block * layout.block_rows
        stop = min(start + layout.block_rows, layout.rows)
        if layout.compression:
            values = self._inflate(shard_id, block)[: (stop - start) * layout.row_bytes]
        else:
            values = content[layout.offset :][start * layout.row_bytes : stop * layout.row_bytes]
        at = layout.checksums_offset + 4 * block
        if zlib.crc32(values.data) != int.from_bytes(content[at : at + 4].tobytes(), "little"):
            where = f"{self._part or 'samples'} {start} to {stop - 1} of field {self._field!r}"
            raise damaged(self._paths[shard_id], f"has been altered in {where}")
        self._checked[self._first_blocks[shard_id] + block] = True
        return values

    def _inflate(self, shard_id: int, block: int) -> Array:
        path, layout, shard = (
            self._paths[shard_id],
            self._layouts[shard_id],
            self._maps.mapped[shard_id],
        )
        with reading(path):
            # The metadata that HDF5 parses here has already been verified by the fingerprint.
            if layout.compression == codecs.LZF:
                opened = self._files.get(path, shard.stamp)
                if self._name not in opened.datasets:
                    opened.datasets[self._name] = chunked_array(opened.file, self._name, layout)
                stored = opened.datasets[self._name]
                return as_bytes(stored[block * layout.block_rows : (block + 1) * layout.block_rows])
            if self._name not in shard.chunks:
                with hdf5.open_file(path) as file:
                    shard.chunks[self._name] = chunk_spans(file, self._name, layout)
            start, stop = shard.chunks[self._name][block].tolist()
            return codecs.decode(
                str(layout.compression),
                shard.content[start:stop],
                layout.block_rows * layout.row_bytes,
                self._dense_itemsize or layout.row_bytes,
            )
