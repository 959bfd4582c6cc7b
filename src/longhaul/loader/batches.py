"""Cutting an epoch into batches."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.loader.draws import Draws
from longhaul.loader.order import shuffled_order
from longhaul.loader.prefetch import prefetched
from longhaul.loader.transforms import Transform, transformed
from longhaul.shards import Dataset

Batch = dict[str, NDArray[Any]]


class Loader:
    """Batches of a dataset. It has no state to save: an epoch and a step say where a run is."""

    def __init__(
        self,
        dataset: Dataset,
        batch_size: int,
        *,
        fields: Sequence[str] | None = None,
        shuffle: bool = False,
        seed: int = 0,
        drop_last: bool = False,
        transforms: Sequence[Transform] = (),
        prefetch: int = 2,
        share: Callable[[int], slice] | None = None,
    ) -> None:
        """`prefetch` is how many batches a background thread reads ahead; 0 uses no thread.

        `share` takes a batch's size, and gives the part of it that this process reads.
        """
        if batch_size < 1:
            raise LonghaulError(f"batch_size is {batch_size}. Set it to 1 or more.")
        if prefetch < 0:
            raise LonghaulError(f"prefetch is {prefetch}. Set it to 0 or more.")
        # An empty read opens no file, and refuses an unknown field now and not at the first step.
        self._fields = tuple(dataset.read([], fields))
        self._dataset, self._batch_size, self._prefetch = dataset, batch_size, prefetch
        self._transforms = tuple(transforms)
        self._shuffle, self._seed, self._drop_last, self._share = shuffle, seed, drop_last, share

    def __len__(self) -> int:
        """The number of steps in an epoch."""
        full, left_over = divmod(len(self._dataset), self._batch_size)
        return full + 1 if left_over and not self._drop_last else full

    def epoch(self, epoch: int = 0, start_step: int = 0) -> Generator[Batch, None, None]:
        """The epoch's batches from `start_step` on, as arrays of shape (batch, *field.shape).

        Earlier steps are not read. Closing or dropping the iterator ends its thread.
        """
        if not 0 <= start_step <= len(self):
            raise LonghaulError(
                f"start_step is {start_step}, but an epoch has {len(self)} steps. "
                "Resume with the dataset and batch size that the run began with."
            )
        order = shuffled_order(len(self._dataset), self._seed, epoch) if self._shuffle else None
        dataset = self._dataset.in_epoch(epoch)

        def load(step: int) -> Batch:
            places = range(len(self._dataset))[step * self._batch_size :][: self._batch_size]
            if self._share:
                places = places[self._share(len(places))]
            span = slice(places.start, places.stop, places.step)
            indices = np.array(places, np.int64) if order is None else order[span]
            batch = dataset.read(indices, self._fields)
            return transformed(batch, self._transforms, Draws(self._seed, epoch, indices))

        return prefetched(load, range(start_step, len(self)), self._prefetch)
