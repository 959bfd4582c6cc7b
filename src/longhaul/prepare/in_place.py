"""Reads samples from a dataset's own files, for an inference that needs no shards."""

import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from longhaul.prepare.origin import Origin
from longhaul.prepare.parts import fields_of, transformed
from longhaul.prepare.samples import IDENTITY, SYNTHETIC, Batch, Samples
from longhaul.prepare.step import Context, Maker, Step, chain
from longhaul.shards import Dataset
from longhaul.shards.format import Indices
from longhaul.shards.mapping import Listing

# The most raw samples that are prepared at once, which bounds the memory that a long read takes.
BATCH_SIZE = 64
# The most raw bytes that are kept from one read for the next.
MAX_BLOCK_BYTES = 2**26


class InPlaceDataset(Dataset):
    """The samples that `prepare` would have stored, made only when they are asked for."""

    def __init__(
        self, read: Maker, origin: Origin, steps: Sequence[Step], context: Context
    ) -> None:
        """`read` gives raw samples, as `Samples.read` does, and `origin` describes those."""
        self._read_raw, self._transform = read, chain(steps, context)
        self._indices = np.arange(origin.measured, dtype=np.int64)
        self.fields = fields_of(self._make(self._indices[:1]))
        self.attributes, self.shards, self.splits = origin.after(steps).attributes, (), ()
        self._folder, self._folder_count = Path(f"datasets.{context.files.dataset}"), 1
        self._listing, self._split = Listing(self.fields, [], [], []), None

    def read(self, indices: ArrayLike | slice, fields: Sequence[str] | None = None) -> Batch:
        names, positions = self._field_names(fields), self._positions(indices)
        batch, order = self._allocate(len(positions), names), np.argsort(positions, kind="stable")
        for start in range(0, len(order), BATCH_SIZE):
            rows = order[start : start + BATCH_SIZE]
            made = self._make(positions[rows])
            for name in names:
                batch[name][rows] = made[name]
        return batch

    def _make(self, positions: Indices) -> Batch:
        runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
        raw = _joined([self._read_raw(int(run[0]), int(run[-1]) + 1) for run in runs])
        raw |= {IDENTITY: positions.astype(np.uint64)}
        made = transformed(self._transform, raw, int(positions[0]))
        return made | {SYNTHETIC: np.zeros(len(positions), bool)}


def in_blocks(samples: Samples) -> Maker:
    """`samples.read`, but a chunk of many samples is not decoded again for each of them."""
    size = min(samples.read_together, MAX_BLOCK_BYTES // samples.bytes_each)
    if size < 2:
        return samples.read
    kept: tuple[int, Batch] = (-1, {})
    lock = threading.Lock()

    def pieces(start: int, stop: int) -> Iterator[Batch]:
        nonlocal kept
        for first in range(start - start % size, stop, size):
            with lock:
                if kept[0] != first:
                    kept = first, samples.read(first, min(first + size, samples.count))
                block = kept[1]
            rows = slice(max(start - first, 0), stop - first)
            yield {name: values[rows].copy() for name, values in block.items()}

    return lambda start, stop: _joined(list(pieces(start, stop)))


def _joined(pieces: list[Batch]) -> Batch:
    if len(pieces) == 1:
        return pieces[0]
    return {name: np.concatenate([piece[name] for piece in pieces]) for name in pieces[0]}
