"""`Loader`: splits epochs into batches, and tracks its position so that it can resume."""

import operator
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhaul.errors import LonghaulError
from longhaul.loader.order import block_order, shuffled_order, weighted_order
from longhaul.loader.reading import Indices, MapStyle, Reader, Task
from longhaul.loader.transforms import Transform
from longhaul.loader.workers import WorkerPool, in_threads

if TYPE_CHECKING:
    import torch

FORMAT_VERSION = 1

Batches = Generator[Any, None, None]


class Loader:
    """Loads batches from any map-style dataset. See docs/loader.md for the settings.

    A batch depends only on the settings, the epoch and the step.
    """

    def __init__(
        self,
        dataset: MapStyle,
        batch_size: int,
        *,
        fields: Sequence[str] | None = None,
        shuffle: bool = False,
        shuffle_block: int | None = None,
        weights: ArrayLike | None = None,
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
        """`batch_size` is the global batch size, summed over all ranks."""
        self._seed = operator.index(seed)
        self._reader = Reader(dataset, fields, transforms, self._seed)
        self._samples, self._batch_size = len(dataset), _check_int("batch_size", batch_size, 1)
        self._shuffle, self._drop_last, self._share = bool(shuffle), bool(drop_last), share
        self._block = 1 if shuffle_block is None else _check_int("shuffle_block", shuffle_block, 1)
        self._rank, self._ranks = _check_int("rank", rank, 0), _check_int("ranks", ranks, 1)
        self._workers = _check_int("workers", workers, 0)
        self._ahead = self._workers * _check_int("prefetch", prefetch, 0)
        self._cumulative = None if weights is None else _cumulative_weights(weights, self._samples)
        self._check_settings()
        self._processes = None
        if start_method and self._workers:
            self._processes = WorkerPool(self._reader, self._workers, start_method)
        self._to_device: Callable[[Batches], Batches] | None = None
        if device is not None:
            from longhaul.loader.tensors import DeviceTransfer

            self._to_device = DeviceTransfer(device, ahead=min(self._ahead, 1))
        self._epoch, self._step, self._is_restored = 0, 0, False

    def __len__(self) -> int:
        """The number of steps in an epoch, which is the same on every rank."""
        full, left_over = divmod(self._samples, self._batch_size)
        return full + 1 if left_over and not self._drop_last else full

    def __iter__(self) -> Batches:
        """Iterate over the next epoch or, after `load_state_dict`, the rest of the saved one."""
        self._skip_interrupted_epoch()
        return self.until(self._epoch + 1)

    def until(self, epochs: int) -> Batches:
        """Yield batches until `epochs` epochs are done. Prefetching continues across epochs."""
        self._skip_interrupted_epoch()
        with closing(self._batches(range(self._epoch, epochs), self._step)) as batches:
            for batch in batches:
                finished, self._step = divmod(self._step + 1, len(self))
                self._epoch, self._is_restored = self._epoch + finished, False
                yield batch

    def epoch(self, epoch: int = 0, start_step: int = 0) -> Batches:
        """Yield one epoch's batches from `start_step` on, without changing the loader's state.

        Earlier steps are not read. Closing or dropping the iterator ends its threads.
        """
        if not 0 <= start_step <= len(self):
            raise LonghaulError(
                f"start_step is {start_step}, but an epoch has {len(self)} steps. "
                "Resume with the dataset and batch size that the run began with."
            )
        return self._batches([epoch], start_step)

    def state_dict(self) -> dict[str, int]:
        """Return the next batch's position and the order's settings. All ranks return the same."""
        place = {"format_version": FORMAT_VERSION, "epoch": self._epoch, "step": self._step}
        return place | self._order_settings()

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        state = {"weights": 0, **state}  # The states of 0.1.0 have none.
        if state.get("format_version") != FORMAT_VERSION or self.state_dict().keys() - state.keys():
            raise LonghaulError(
                f"This is not a loader's state of format version {FORMAT_VERSION}. Pass the result "
                "of state_dict(), or upgrade longhaul if a newer version saved it."
            )
        for name, value in self._order_settings().items():
            if state[name] != value:
                raise LonghaulError(
                    f"The state was saved with {name} at {state[name]}, and this loader has "
                    f"{value}. Resume with the dataset and settings that the run began with."
                )
        epoch, step = _check_int("epoch", state["epoch"], 0), _check_int("step", state["step"], 0)
        if step >= max(len(self), 1):
            raise LonghaulError(
                f"The state is at step {step}, but an epoch has {len(self)} steps, counted from 0. "
                "Pass the result of state_dict()."
            )
        self._epoch, self._step, self._is_restored = epoch, step, True

    def close(self) -> None:
        """Stop the worker processes, if there are any. The next epoch restarts them."""
        if self._processes:
            self._processes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_settings(self) -> None:
        size, samples, rank, ranks = self._batch_size, self._samples, self._rank, self._ranks
        problems = {
            f"rank is {rank}, and ranks is {ranks}. Count the ranks from 0.": rank >= ranks,
            f"{ranks} ranks cannot share a batch of {size}. batch_size counts the samples of all "
            "ranks together: raise it.": size < ranks,
            "share takes the place of rank and ranks. Give one or the other.": (
                self._share and ranks > 1
            ),
            "shuffle_block needs shuffle=True. Add it.": self._block > 1 and not self._shuffle,
            "weights draws single samples at random. Set shuffle=True, and no shuffle_block.": (
                self._cumulative is not None and (self._block > 1 or not self._shuffle)
            ),
            f"drop_last leaves nothing of {samples} samples in batches of {size}. Lower "
            "batch_size.": self._drop_last and 0 < samples < size,
        }
        for message, applies in problems.items():
            if applies:
                raise LonghaulError(message)

    def _order_settings(self) -> dict[str, int]:
        return {
            "samples": self._samples,
            "batch_size": self._batch_size,
            "shuffle": self._shuffle,
            "shuffle_block": self._block,
            "seed": self._seed,
            "drop_last": self._drop_last,
            "weights": 0 if self._cumulative is None else zlib.crc32(self._cumulative.data),
        }

    def _skip_interrupted_epoch(self) -> None:
        # Otherwise a loop that breaks after a few steps would see the same samples every time.
        if self._step and not self._is_restored:
            self._epoch, self._step = self._epoch + 1, 0

    def _batches(self, epochs: Iterable[int], start_step: int) -> Batches:
        tasks = self._tasks(epochs, start_step)
        if self._processes:
            done = self._processes.run(tasks, self._ahead)
        else:
            done = in_threads(self._reader, tasks, self._workers, self._ahead)
        return self._to_device(_flatten(done)) if self._to_device else _flatten(done)

    def _tasks(self, epochs: Iterable[int], step: int) -> Iterator[Task]:
        for epoch in epochs:
            order = self._order(epoch)
            while step < len(self):
                stop = min(step - step % self._block + self._block, len(self))
                yield Task(epoch, [self._rank_indices(order, each) for each in range(step, stop)])
                step = stop
            step = 0

    def _order(self, epoch: int) -> Indices:
        if not self._shuffle:
            return np.arange(self._samples, dtype=np.int64)
        if self._cumulative is not None:
            return weighted_order(self._cumulative, self._seed, epoch)
        if self._block == 1:
            return shuffled_order(self._samples, self._seed, epoch)
        return block_order(self._samples, self._seed, epoch, self._block, self._batch_size)

    def _rank_indices(self, order: Indices, step: int) -> Indices:
        batch = order[step * self._batch_size :][: self._batch_size]
        if self._share:
            return batch[self._share(len(batch))]
        start, stop = (len(batch) * rank // self._ranks for rank in (self._rank, self._rank + 1))
        return batch[start:stop]


def _flatten(done: Generator[list[Any], None, None]) -> Batches:
    with closing(done):
        for batches in done:
            while batches:
                yield batches.pop(0)


def _cumulative_weights(weights: ArrayLike, samples: int) -> NDArray[np.float64]:
    values = np.asarray(weights)
    if values.dtype.kind not in "biuf" or values.shape != (samples,):
        raise LonghaulError(
            f"weights is {values.dtype} {values.shape}. Give one real number for each of the "
            f"{samples} samples."
        )
    cumulative = np.cumsum(values, dtype=np.float64)
    if not (values >= 0).all() or not (samples and 0 < cumulative[-1] < np.inf):
        raise LonghaulError("weights must be finite and not negative, and not all 0. Correct them.")
    return cumulative


def _check_int(name: str, value: Any, minimum: int) -> int:
    if not isinstance(value, int | np.integer) or value < minimum:
        raise LonghaulError(f"{name} is {value!r}. Set it to a whole number, {minimum} or more.")
    return int(value)
