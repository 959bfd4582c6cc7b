"""Converts batches to tensors on a device. No other loader module imports torch at the top."""

import math
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from itertools import repeat
from typing import Any

import numpy as np
import torch

from longhaul.errors import LonghaulError
from longhaul.loader.pytree import take_rows, tree_leaves, tree_map
from longhaul.loader.reading import MapStyle, Reader, Task
from longhaul.loader.transforms import Concatenate, Transform
from longhaul.loader.workers import in_threads
from longhaul.shards import Ragged, Sparse
from longhaul.shards.ragged import largest_shape

Move = Callable[[torch.Tensor], torch.Tensor]

_NOT_PER_SAMPLE = (
    "{} gives a field without one row per sample, but TorchDataset returns single samples. "
    "Use Loader, or do that in a collate_fn."
)


class TorchDataset(torch.utils.data.Dataset[Any]):
    """Adapts a dataset to torch's DataLoader. It reads a batch at a time, and returns tensors."""

    def __init__(
        self,
        dataset: MapStyle,
        *,
        fields: Sequence[str] | None = None,
        transforms: Sequence[Transform] = (),
        seed: int = 0,
    ) -> None:
        self._reader, self._samples = Reader(dataset, fields, transforms, seed), len(dataset)
        if any(isinstance(each, Concatenate) for each in transforms):
            raise LonghaulError(_NOT_PER_SAMPLE.format("Concatenate"))
        # In shared memory, so that `set_epoch` reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Set the epoch that seeds the transforms. Call it before each epoch."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        positions = np.array([range(self._samples)[index] for index in indices], np.int64)
        (batch,) = self._reader(Task(int(self._epoch), [positions]))
        if any(len(values) != len(positions) for values in tree_leaves(batch)):
            raise LonghaulError(_NOT_PER_SAMPLE.format("A transform"))
        return [_sample(batch, row) for row in range(len(positions))]


class DeviceTransfer:
    """Turns a stream of batches into tensors on a device.

    For CUDA, a thread pins the next batch and copies it on a side stream during the current step.
    """

    def __init__(self, device: str | torch.device, ahead: int) -> None:
        try:
            self._device, self._ahead = torch.device(device), ahead
        except (RuntimeError, TypeError):
            raise LonghaulError(f"device is {device!r}. Use 'cpu', 'cuda' or 'cuda:1'.") from None
        if self._device.type != "cuda":
            return
        if not torch.cuda.is_available():
            raise LonghaulError(f"device is {device}, but torch finds no GPU. Use 'cpu'.")
        # The current device is per thread, so resolve it before the copying thread starts.
        if self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._stream = _side_stream(self._device)

    def __call__(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        if self._device.type == "cuda":
            yield from self._copy_on_side_stream(batches)
            return
        with closing(batches):
            for batch in batches:
                yield _assemble(_move_batch(batch, lambda tensor: tensor.to(self._device)))

    def _copy_on_side_stream(self, batches: Generator[Any, None, None]) -> Any:
        # `batches` is not closed here, as the thread may be running it. It closes when dropped.
        with closing(in_threads(self._copy_next, repeat(batches), 1, self._ahead)) as sent:
            for batch, tensors, copied in iter(sent.__next__, None):
                stream = torch.cuda.current_stream(self._device)
                stream.wait_event(copied)
                for tensor in tensors:
                    # Otherwise the allocator could reuse its memory while the step still reads it.
                    tensor.record_stream(stream)
                yield _assemble(batch)

    def _copy_next(self, batches: Generator[Any, None, None]) -> Any:
        """Start copying the next batch. Return it, its tensors and an event; None at the end."""
        tensors: list[torch.Tensor] = []

        def move(tensor: torch.Tensor) -> torch.Tensor:
            # Torch does not reuse pinned memory until the copy from it is over.
            tensors.append(tensor.pin_memory().to(self._device, non_blocking=True))
            return tensors[-1]

        for batch in batches:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                return _move_batch(batch, move), tensors, self._stream.record_event()
        return None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return one stream per device for all loaders, as torch caches freed memory per stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _Unassembled:
    """The flat tensors of a ragged or sparse field, to be assembled on the consumer's stream."""

    batch: Ragged | Sparse
    values: torch.Tensor
    coordinates: torch.Tensor | None = None


def _move_batch(batch: Any, move: Move) -> Any:
    def leaf(values: Any) -> Any:
        if isinstance(values, Sparse):
            coordinates = move(_tensor(values.coordinates()))
            return _Unassembled(values, move(_tensor(values.values)), coordinates)
        if isinstance(values, Ragged):
            return _Unassembled(values, move(_tensor(values.values)))
        if isinstance(values, np.ndarray):
            return move(_tensor(values)) if values.dtype.kind in "biufc" else values.tolist()
        return move(values) if isinstance(values, torch.Tensor) else values

    return tree_map(leaf, batch)


def _assemble(batch: Any) -> Any:
    def leaf(pieces: Any) -> Any:
        if not isinstance(pieces, _Unassembled):
            return pieces
        if pieces.coordinates is not None:
            size = (len(pieces.batch), *largest_shape(pieces.batch))
            return _sparse(pieces.coordinates, pieces.values, size)
        shapes = pieces.batch.shapes.tolist()
        parts = torch.split(pieces.values, [math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    return tree_map(leaf, batch)


def _sample(batch: Any, row: int) -> Any:
    def leaf(values: Any) -> Any:
        if isinstance(values, Sparse):
            one = take_rows(values, np.array([row]))
            size = tuple(one.shapes[0].tolist())
            return _sparse(_tensor(one.coordinates()[1:]), _tensor(one.values), size)
        value = values[row]
        is_numbers = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
        return _tensor(value) if is_numbers else value

    return tree_map(leaf, batch)


def _sparse(coordinates: torch.Tensor, values: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    # Shards store a sample's entries sorted and without duplicates, so they are coalesced.
    return torch.sparse_coo_tensor(
        coordinates, values, tuple(size), is_coalesced=True, check_invariants=False
    )


def _tensor(values: Any) -> torch.Tensor:
    try:
        return torch.from_numpy(np.require(values, values.dtype.newbyteorder("="), ["C", "W"]))
    except TypeError:
        raise LonghaulError(
            f"Torch has no type for {values.dtype}. Cast that field in a transform."
        ) from None
