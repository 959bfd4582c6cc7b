"""Applies the `while_loading` steps to samples as they are read from shards."""

import copy
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.members import Files
from longhaul.hashing import hashed
from longhaul.prepare.origin import Origin
from longhaul.prepare.parts import fields_of, transformed
from longhaul.prepare.samples import FRAMES, IDENTITY, VALID, VOLUMES, Batch
from longhaul.prepare.step import Context, Step, chain, copies_made, shapes_after
from longhaul.shards import Dataset
from longhaul.shards.dataset import Folder
from longhaul.shards.reader import empty_batch


def with_copies(indices: NDArray[np.int64], copies: int) -> NDArray[np.int64]:
    """The indices of the samples once each has become `copies` consecutive ones."""
    return (indices[:, np.newaxis] * copies + np.arange(copies)).reshape(-1)


def without_augmentation(steps: Sequence[Step], fields: Collection[str]) -> list[Step]:
    """The steps for samples that are evaluated. `fields` are those that the shards hold.

    A `fresh` step that only adds fields stays, with fixed draws, or the samples would lack those.
    """
    kept, there = [], set(fields)
    for step in steps:
        if not step.is_augmentation or there.isdisjoint(step.writes):
            kept.append(step)
        elif added := set(step.writes) - there:
            raise LonghaulError(
                f"{step.step} is fresh, so it runs only on training samples, and the others would "
                f"lack its field {min(added)}. Make it in an earlier step that is not fresh."
            )
        there.update(step.writes)
    return kept


class SteppedDataset(Dataset):
    """The samples that `steps` would have stored, made only when they are asked for."""

    def __init__(
        self,
        folder: Path,
        split: str | None,
        steps: Sequence[Step],
        files: Files,
        threads: int = 1,
        starts: Sequence[int] = (),
    ) -> None:
        """`files` only names the dataset in errors. `starts` are where joined datasets begin."""
        super().__init__(folder, split)
        self._stored, self._steps, self._threads = Dataset(folder), steps, threads
        self._files, self._epoch, self._dataset_starts = files, 0, starts
        # Validation keeps its noise, so that its losses can be compared between epochs.
        self._varies = split == "train" and any(step.varies_by_epoch for step in steps)
        self._copies = copies_made(steps)
        self._changed = {field for step in steps for field in step.writes}
        self._changed |= {VALID} if FRAMES in self._changed else set()
        self._indices = with_copies(self._indices, self._copies)
        shapes_after(steps, {n: field.shape for n, field in self.fields.items()}, self._files)
        example = self._make(np.zeros(1, np.int64))
        self.fields = fields_of(example)
        self.attributes = Origin.of(self._stored.attributes).after(steps).attributes

    def in_epoch(self, epoch: int) -> Self:
        if not self._varies:
            return self
        view = copy.copy(self)
        view._epoch = epoch
        return view

    def with_files(self, files: Sequence[Folder]) -> Self:
        view = super().with_files(files)
        view._stored = self._stored.with_files(files)
        return view

    def read(self, indices: ArrayLike | slice, fields: Sequence[str] | None = None) -> Batch:
        names, positions = self._field_names(fields), self._positions(indices)
        if not self._changed.intersection(names):
            return self._stored.read(positions // self._copies, names)
        if any(self.fields[name].kind != "dense" for name in names):
            made = self._make(positions) if len(positions) else {}
            return {n: made[n] if made else empty_batch(self.fields[n]) for n in names}
        batch = self._allocate(len(positions), names)
        # A volume is large enough to be a batch of its own, and then stays in the cache.
        pieces = len(positions) if VOLUMES & self._changed else min(self._threads, len(positions))

        def fill(rows: NDArray[np.int64]) -> None:
            made = self._make(positions[rows])
            for name in names:
                batch[name][rows] = made[name]

        with ThreadPoolExecutor(self._threads) as workers:
            run = map if self._threads == 1 else workers.map
            list(run(fill, np.array_split(np.arange(len(positions)), pieces) if pieces else []))
        return batch

    def close(self) -> None:
        self._stored.close()

    def _make(self, positions: NDArray[np.int64]) -> Batch:
        """Only steps on volumes make copies, so these are all the same copy."""
        only_copy = int(positions[0] % self._copies)
        context = Context(self._files, {}, self._epoch, only_copy, is_loading=True)
        stored = positions // self._copies
        batch = self._stored.read(stored)
        if self._dataset_starts:
            # Each dataset numbers its samples from 0, and equal identities would share their noise.
            datasets = np.searchsorted(self._dataset_starts, stored, "right").astype(np.uint64)
            batch[IDENTITY] = batch[IDENTITY] ^ hashed(datasets, "dataset")
        return transformed(chain(self._steps, context), batch, int(stored[0]))
