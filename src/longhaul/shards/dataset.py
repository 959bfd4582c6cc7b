"""Reading a folder of shards as one sequence of samples."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from longhaul.errors import LonghaulError
from longhaul.shards.format import Array, Field, Indices, Shard
from longhaul.shards.manifest import read_manifest
from longhaul.shards.pool import ReaderPool
from longhaul.shards.reader import group_by
from longhaul.shards.splits import read_split


class Dataset:
    """The samples in `folder`, or those of one split in that split's order.

    It keeps the manifest that it opened. Threads may share it, and so may processes, by fork
    or by pickle: each opens its own files as it needs them.
    """

    def __init__(self, folder: str | Path, split: str | None = None) -> None:
        self._folder = Path(folder).resolve()
        self._manifest = manifest = read_manifest(self._folder)
        self.fields: Mapping[str, Field] = dict(manifest.fields)
        self.shards: tuple[Shard, ...] = manifest.shards
        self.attributes: Mapping[str, Any] = manifest.attributes
        self.splits: tuple[str, ...] = tuple(manifest.splits.ranges) if manifest.splits else ()
        self._starts = np.cumsum([0, *(shard.samples for shard in self.shards)])
        self._indices = self._split_indices(split)
        self._pool: ReaderPool | None = None

    @property
    def indices(self) -> Indices:
        """This view's positions in the whole dataset: int64, of shape (len(self),), read-only."""
        view = self._indices.view()
        view.flags.writeable = False
        return view

    def __len__(self) -> int:
        return len(self._indices)

    def read(
        self, indices: ArrayLike | slice, fields: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """New arrays of shape (n, *field.shape), for all fields or those named.

        `indices` picks n samples of this view as NumPy would: a slice, integers of shape (n,)
        in any order, or a mask of shape (len(self),).
        """
        names, positions = self._field_names(fields), self._positions(indices)
        if not len(positions):
            return self._allocate(0, names)
        pool = self._own_pool()
        groups = list(group_by(np.searchsorted(self._starts, positions, side="right") - 1))
        if len(groups) == 1:
            number = groups[0][0]
            return pool.gather(number, positions - self._starts[number], names)
        batch = self._allocate(len(positions), names)
        for number, places in groups:
            part = pool.gather(number, positions[places] - self._starts[number], names)
            for name, values in part.items():
                batch[name][places] = values
        return batch

    def in_epoch(self, epoch: int) -> Self:
        """What a loader reads in that epoch. A subclass may give other samples in each."""
        return self

    def close(self) -> None:
        """Let go of all files. A read in progress finishes, and a later one opens them again."""
        self._pool = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_pool": None}

    def _own_pool(self) -> ReaderPool:
        pool = self._pool
        # A forked child starts afresh: the pool's lock may be held by a thread that it lacks.
        if pool is None or pool.pid != os.getpid():
            pool = self._pool = ReaderPool(self._folder, self._manifest)
        return pool

    def _split_indices(self, split: str | None) -> Indices:
        samples = int(self._starts[-1])
        if split is None:
            return np.arange(samples, dtype=np.int64)
        if self._manifest.splits is None or split not in self.splits:
            cure = f"Use one of: {', '.join(self.splits)}" if self.splits else "Open it without one"
            raise LonghaulError(f"{self._folder} has no split {split!r}. {cure}.")
        return read_split(self._folder, self._manifest.splits, split, samples)

    def _field_names(self, fields: Sequence[str] | None) -> list[str]:
        if isinstance(fields, str):
            raise TypeError(f"fields takes a list of names, such as [{fields!r}]")
        names = list(self.fields if fields is None else fields)
        for name in names:
            if name not in self.fields:
                raise LonghaulError(
                    f"{self._folder} has no field {name!r}. Use one of: {', '.join(self.fields)}."
                )
        return names

    def _positions(self, indices: ArrayLike | slice) -> Indices:
        if isinstance(indices, slice):
            return self._indices[indices]
        chosen = np.asarray(indices)
        if chosen.ndim != 1:
            raise IndexError(f"indices must be a slice or flat, not of shape {chosen.shape}")
        # NumPy takes an empty list for floats, and refuses floats as indices.
        return self._indices[chosen] if chosen.size else self._indices[:0]

    def _allocate(self, count: int, names: Sequence[str]) -> dict[str, Array]:
        return {
            name: np.empty((count, *self.fields[name].shape), self.fields[name].dtype)
            for name in names
        }
