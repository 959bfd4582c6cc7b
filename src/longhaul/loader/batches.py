"""Cutting epochs into batches, and knowing where a run is."""

import operator
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.loader.order import block_order, shuffled_order
from longhaul.loader.reading import Indices, MapStyle, Reader, Task
from longhaul.loader.transforms import Transform
from longhaul.loader.workers import Processes, in_threads

if TYPE_CHECKING:
    import torch

FORMAT_VERSION = 1

Batches = Generator[Any, None, None]


class Loader:
    """Batches of any dataset that has a length and an index. docs/loader.md has the settings.

    What a step holds follows from the settings, the epoch and the step's number alone.
    """

    def __init__(
        self,
        dataset: MapStyle,
        batch_size: int,
        *,
        fields: Sequence[str] | None = None,
        shuffle: bool = False,
        shuffle_block: int | None = None,
        seed: int = 0,
        drop_last: bool = False,
        transforms: Sequence[Transform] = (),
        rank: int = 0,
        ranks: int = 1,
        share: Callable[[int], slice] | None = None,
        workers: int = 1,
        start_method: str | None = None,
        prefetch: int = 2,
        device: "str | torch.device | None" = None,
    ) -> None:
        """`batch_size` counts the samples of all ranks together."""
        self._seed = operator.index(seed)
        self._reader = Reader(dataset, fields, transforms, self._seed)
        self._samples, self._batch_size = len(dataset), _count("batch_size", batch_size, 1)
        self._shuffle, self._drop_last, self._share = bool(shuffle), bool(drop_last), share
        self._block = 1 if shuffle_block is None else _count("shuffle_block", shuffle_block, 1)
        self._rank, self._ranks = _count("rank", rank, 0), _count("ranks", ranks, 1)
        self._workers = _count("workers", workers, 0)
        self._ahead = self._workers * _count("prefetch", prefetch, 0)
        self._check_settings()
        self._processes = None
        if start_method and self._workers:
            self._processes = Processes(self._reader, self._workers, start_method)
        self._deliver: Callable[[Batches], Batches] | None = None
        if device is not None:
            from longhaul.loader.tensors import Delivery

            self._deliver = Delivery(device, ahead=min(self._ahead, 1))
        self._epoch, self._step, self._is_restored = 0, 0, False

    def __len__(self) -> int:
        """The number of steps in an epoch, which is the same on every rank."""
        full, left_over = divmod(self._samples, self._batch_size)
        return full + 1 if left_over and not self._drop_last else full

    def __iter__(self) -> Batches:
        """The next epoch, or after `load_state_dict` the rest of the saved one."""
        self._leave_a_broken_epoch()
        return self.until(self._epoch + 1)

    def until(self, epochs: int) -> Batches:
        """Batches until that many epochs are done, with no pause between two of them."""
        self._leave_a_broken_epoch()
        with closing(self._batches(range(self._epoch, epochs), self._step)) as batches:
            for batch in batches:
                finished, self._step = divmod(self._step + 1, len(self))
                self._epoch, self._is_restored = self._epoch + finished, False
                yield batch

    def epoch(self, epoch: int = 0, start_step: int = 0) -> Batches:
        """That epoch's batches from `start_step` on. It leaves the loader's state as it is.

        Earlier steps are not read. Closing or dropping the iterator ends its threads.
        """
        if not 0 <= start_step <= len(self):
            raise LonghaulError(
                f"start_step is {start_step}, but an epoch has {len(self)} steps. "
                "Resume with the dataset and batch size that the run began with."
            )
        return self._batches([epoch], start_step)

    def state_dict(self) -> dict[str, int]:
        """The place of the next batch. It is the same on every rank."""
        place = {"format_version": FORMAT_VERSION, "epoch": self._epoch, "step": self._step}
        return place | self._order_settings()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        if state.get("format_version") != FORMAT_VERSION or self.state_dict().keys() - state.keys():
            raise LonghaulError(
                f"This is not a loader's state of format version {FORMAT_VERSION}. Give what "
                "state_dict() gave, or upgrade longhaul if that was a newer one."
            )
        for name, value in self._order_settings().items():
            if state[name] != value:
                raise LonghaulError(
                    f"The state was saved with {name} at {state[name]}, and this loader has "
                    f"{value}. Resume with the dataset and settings that the run began with."
                )
        epoch, step = _count("epoch", state["epoch"], 0), _count("step", state["step"], 0)
        if step >= max(len(self), 1):
            raise LonghaulError(
                f"The state is at step {step}, but an epoch has {len(self)} steps, counted from 0. "
                "Give what state_dict() gave."
            )
        self._epoch, self._step, self._is_restored = epoch, step, True

    def close(self) -> None:
        """End the worker processes, if there are any. A later epoch starts them again."""
        if self._processes:
            self._processes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_settings(self) -> None:
        size, samples, rank, ranks = self._batch_size, self._samples, self._rank, self._ranks
        faults = {
            f"rank is {rank}, and ranks is {ranks}. Count the ranks from 0.": rank >= ranks,
            f"{ranks} ranks cannot share a batch of {size}. batch_size counts the samples of all "
            "ranks together: raise it.": size < ranks,
            "share takes the place of rank and ranks. Give one or the other.": (
                self._share and ranks > 1
            ),
            "shuffle_block needs shuffle=True. Add it.": self._block > 1 and not self._shuffle,
            f"drop_last leaves nothing of {samples} samples in batches of {size}. Lower "
            "batch_size.": self._drop_last and 0 < samples < size,
        }
        for message, is_at_fault in faults.items():
            if is_at_fault:
                raise LonghaulError(message)

    def _order_settings(self) -> dict[str, int]:
        return {
            "samples": self._samples,
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "shuffle_block": self._block,
            "seed": self._seed,
            "drop_last": self._drop_last,
        }

    def _leave_a_broken_epoch(self) -> None:
        # Or a loop that breaks after some steps would see the same samples every time.
        if self._step and not self._is_restored:
            self._epoch, self._step = self._epoch + 1, 0

    def _batches(self, epochs: Iterable[int], start_step: int) -> Batches:
        tasks = self._tasks(epochs, start_step)
        if self._processes:
            done = self._processes.run(tasks, self._ahead)
        else:
            done = in_threads(self._reader, tasks, self._workers, self._ahead)
        return self._deliver(_one_by_one(done)) if self._deliver else _one_by_one(done)

    def _tasks(self, epochs: Iterable[int], step: int) -> Iterator[Task]:
        for epoch in epochs:
            order = self._order(epoch)
            while step < len(self):
                stop = min(step - step % self._block + self._block, len(self))
                yield Task(epoch, [self._own_part(order, each) for each in range(step, stop)])
                step = stop
            step = 0

    def _order(self, epoch: int) -> Indices:
        if not self._shuffle:
            return np.arange(self._samples, dtype=np.int64)
        if self._block == 1:
            return shuffled_order(self._samples, self._seed, epoch)
        return block_order(self._samples, self._seed, epoch, self._block, self._batch_size)

    def _own_part(self, order: Indices, step: int) -> Indices:
        batch = order[step * self._batch_size :][: self._batch_size]
        if self._share:
            return batch[self._share(len(batch))]
        start, stop = (len(batch) * rank // self._ranks for rank in (self._rank, self._rank + 1))
        return batch[start:stop]


def _one_by_one(done: Generator[list[Any], None, None]) -> Batches:
    with closing(done):
        for batches in done:
            while batches:
                yield batches.pop(0)


def _count(name: str, value: Any, least: int) -> int:
    if not isinstance(value, int | np.integer) or value < least:
        raise LonghaulError(f"{name} is {value!r}. Set it to a whole number, {least} or more.")
    return int(value)
