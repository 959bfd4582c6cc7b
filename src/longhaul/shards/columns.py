"""Reads and checksums rows of one array, across all the shards that a batch touches."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import compress
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from longhaul.shards import arena, codecs, hdf5
from longhaul.shards.format import Array, Indices, as_bytes, damaged, reading
from longhaul.shards.layout import chunk_spans, chunked_array
from longhaul.shards.mapping import Listing, MappedShards
from longhaul.shards.ragged import offsets_of

# Calls a function on each job, in threads if worthwhile. The int is the jobs' total bytes.
ParallelMap = Callable[[Callable[[Any], None], Sequence[Any], int], None]
# Once this share of an array has been needed, the rest of it is likely to be needed too.
READ_AHEAD_AFTER = 1 / 8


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
        self._read_ahead: set[int] = set()  # shard ids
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
        if self._needs_advice():
            self._advise(shard_ids, rows, rows + 1)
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
        if len(counts) and self._needs_advice():
            self._advise(shard_ids, starts, starts + counts)
        if not self._all_checked:
            first = starts // block_rows
            spanned = (starts + counts - 1) // block_rows - first + 1
            shifts = self._first_blocks[shard_ids] + first - offsets_of(spanned)[:-1]
            self._check(np.repeat(shifts, spanned) + np.arange(spanned.sum()))
        return self._maps.arena.runs(
            self._starts[shard_ids] + starts * row_bytes, counts * row_bytes
        )

    def _needs_advice(self) -> bool:
        """Page faults would wait for one read after another, and read data that is not kept."""
        return not self._maps.arena.fits_in_memory and self._maps.arena.disk_reads.are_recent()

    def _advise(self, shard_ids: Indices, starts: Indices, stops: Indices) -> None:
        """Start reading these ranges of rows, and the rest of any block that is yet to check."""
        if len(starts) > 1 and (starts[1:] == stops[:-1]).all():
            return  # The kernel's own read-ahead is better: it runs on into the next batch.
        size, first = self._block_rows[shard_ids], self._first_blocks[shard_ids]
        ends = np.minimum(stops + -stops % size, self._rows[shard_ids])
        stops = np.where(self._checked[first + (stops - 1) // size], stops, ends)
        starts = np.where(self._checked[first + starts // size], starts, starts - starts % size)
        offsets, row_bytes = self._starts[shard_ids], self.row_bytes[shard_ids]
        self._maps.arena.advise(offsets + starts * row_bytes, offsets + stops * row_bytes)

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
        if self._maps.arena.fits_in_memory and self._maps.arena.disk_reads.are_recent():
            self._check_cold(jobs)
            jobs = list(compress(jobs, ~self._checked[unchecked]))
        if jobs:
            self._parallel_map(check, jobs, self._bytes_of_blocks(shard_ids))
        # Threads can make this count too low, so it only decides when to run the exact test.
        self._unchecked -= len(jobs)
        self._all_checked = self._unchecked <= 0 and bool(self._checked.all())

    def _check_cold(self, blocks: Sequence[tuple[int, int]]) -> None:
        """Read and check the huge pages of these (shard, block) pairs, in file order."""
        runs = sorted({self._run_around(*each) for each in blocks})
        shard_ids, firsts, stops = np.array(runs).T
        needed = len(self._checked) - self._unchecked + (stops - firsts).sum()
        if needed >= READ_AHEAD_AFTER * len(self._checked):
            for shard_id in sorted(set(shard_ids.tolist()) - self._read_ahead):
                self._read_ahead.add(shard_id)
                start, layout = int(self._starts[shard_id]), self._layouts[shard_id]
                self._maps.arena.read_ahead(start, start + layout.rows * layout.row_bytes)
        size = self._bytes_of_blocks(shard_ids.repeat(stops - firsts))
        self._parallel_map(self._check_run, runs, size)

    def _run_around(self, shard_id: int, block: int) -> tuple[int, int, int]:
        """Return the shard, and the range of its blocks that start in this block's huge page."""
        layout = self._layouts[shard_id]
        size = layout.block_rows * layout.row_bytes
        within = (layout.offset + block * size) % arena.HUGE_PAGE_BYTES
        stop = block - (within - arena.HUGE_PAGE_BYTES) // size
        return shard_id, max(block - within // size, 0), min(stop, layout.blocks)

    def _check_run(self, run: tuple[int, int, int]) -> None:
        """Read a run of blocks in one go, and check them while the disk serves other threads.

        A damaged block stays unchecked, so that only a read of its own rows fails.
        """
        shard_id, first, stop = run
        layout, content = self._layouts[shard_id], self._maps.mapped[shard_id].content
        size, start = layout.block_rows * layout.row_bytes, int(self._starts[shard_id])
        begin, end = first * size, min(stop * size, layout.rows * layout.row_bytes)
        self._maps.arena.load(start + begin, start + end)
        values = content[layout.offset :][begin:end].data
        found = [zlib_ng.crc32(values[at : at + size]) for at in range(0, len(values), size)]
        are_intact = content[layout.checksums_offset :][4 * first : 4 * stop].view("<u4") == found
        self._checked[self._first_blocks[shard_id] :][first:stop] = are_intact
        self._unchecked -= stop - first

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

        if copies and self._needs_advice():
            self._maps.arena.advise(*np.array([self._span(*each) for each in copies]).T)
        size = self._bytes_of_blocks([shard_id for shard_id, _ in copies])
        self._parallel_map(copy, sorted(copies), 0 if self._any_lzf else size)

    def _span(self, shard_id: int, block: int) -> Indices:
        """Return where a block starts and stops in the arena."""
        layout, size = self._layouts[shard_id], len(self._maps.mapped[shard_id].content)
        if layout.compression:
            span = self._chunks(shard_id)[block]
        else:
            span = (
                layout.offset + np.array([block, block + 1]) * layout.block_rows * layout.row_bytes
            )
        return np.asarray(self._maps.arena.offsets[shard_id] + span.clip(0, size))

    def _chunks(self, shard_id: int) -> Indices:
        path, chunks = self._paths[shard_id], self._maps.mapped[shard_id].chunks
        if self._name not in chunks:
            with reading(path), hdf5.open_file(path) as file:
                chunks[self._name] = chunk_spans(file, self._name, self._layouts[shard_id])
        return chunks[self._name]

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
        if zlib_ng.crc32(values.data) != int.from_bytes(content[at : at + 4].tobytes(), "little"):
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
            start, stop = self._chunks(shard_id)[block].tolist()
            return codecs.decode(
                str(layout.compression),
                shard.content[start:stop],
                layout.block_rows * layout.row_bytes,
                self._dense_itemsize or layout.row_bytes,
            )
