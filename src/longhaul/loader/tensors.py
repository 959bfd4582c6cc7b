"""Batches as tensors, on any device. Of this package, only this file imports torch outright."""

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
from longhaul.loader.nests import leaves, mapped, taken
from longhaul.loader.reading import MapStyle, Reader, Task
from longhaul.loader.transforms import Concatenate, Transform
from longhaul.loader.workers import in_threads
from longhaul.shards import Ragged, Sparse
from longhaul.shards.ragged import largest_shape

Move = Callable[[torch.Tensor], torch.Tensor]

_NOT_BY_SAMPLE = (
    "{} gives a field that has not one row for each sample, and TorchDataset gives samples. "
    "Use Loader, or do that in a collate_fn."
)


class TorchDataset(torch.utils.data.Dataset[Any]):
    """Any dataset's samples as tensors, for torch's own DataLoader, which reads a batch at once."""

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
            raise LonghaulError(_NOT_BY_SAMPLE.format("Concatenate"))
        # Shared, so that it reaches persistent workers.
        self._epoch = torch.zeros((), dtype=torch.int64).share_memory_()  # type: ignore[no-untyped-call]

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch, for new random numbers in the transforms."""
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        positions = np.array([range(self._samples)[index] for index in indices], np.int64)
        (batch,) = self._reader(Task(int(self._epoch), [positions]))
        if any(len(values) != len(positions) for values in leaves(batch)):
            raise LonghaulError(_NOT_BY_SAMPLE.format("A transform"))
        return [_sample(batch, row) for row in range(len(positions))]


class Delivery:
    """Turns a stream of batches into tensors on a device.

    For CUDA, a thread pins the next batch and copies it on a stream of its own, beside the step.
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
        # Another thread's current device is not this one's.
        if self._device.index is None:
            self._device = torch.device("cuda", torch.cuda.current_device())
        self._stream = _side_stream(self._device)

    def __call__(self, batches: Generator[Any, None, None]) -> Generator[Any, None, None]:
        if self._device.type == "cuda":
            yield from self._through_a_side_stream(batches)
            return
        with closing(batches):
            for batch in batches:
                yield _finished(_moved(batch, lambda tensor: tensor.to(self._device)))

    def _through_a_side_stream(self, batches: Generator[Any, None, None]) -> Any:
        # `batches` is not closed here, since the thread may be in it. It ends when it is dropped.
        with closing(in_threads(self._send, repeat(batches), 1, self._ahead)) as sent:
            for batch, tensors, arrival in iter(sent.__next__, None):
                stream = torch.cuda.current_stream(self._device)
                stream.wait_event(arrival)
                for tensor in tensors:
                    # Or its memory could go to a later batch while the step still reads it.
                    tensor.record_stream(stream)
                yield _finished(batch)

    def _send(self, batches: Generator[Any, None, None]) -> Any:
        """The next batch, its tensors, and the event of their arrival. None after the last."""
        tensors: list[torch.Tensor] = []

        def move(tensor: torch.Tensor) -> torch.Tensor:
            # Torch does not reuse pinned memory until the copy from it is over.
            tensors.append(tensor.pin_memory().to(self._device, non_blocking=True))
            return tensors[-1]

        for batch in batches:
            with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
                return _moved(batch, move), tensors, self._stream.record_event()
        return None


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all loaders, since torch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class _Pieces:
    """A ragged or sparse field's plain tensors, of which the consumer's stream makes the rest."""

    batch: Ragged | Sparse
    values: torch.Tensor
    coordinates: torch.Tensor | None = None


def _moved(batch: Any, move: Move) -> Any:
    def leaf(values: Any) -> Any:
        if isinstance(values, Sparse):
            coordinates = move(_tensor(values.coordinates()))
            return _Pieces(values, move(_tensor(values.values)), coordinates)
        if isinstance(values, Ragged):
            return _Pieces(values, move(_tensor(values.values)))
        if isinstance(values, np.ndarray):
            return move(_tensor(values)) if values.dtype.kind in "biufc" else values.tolist()
        return move(values) if isinstance(values, torch.Tensor) else values

    return mapped(leaf, batch)


def _finished(batch: Any) -> Any:
    def leaf(pieces: Any) -> Any:
        if not isinstance(pieces, _Pieces):
            return pieces
        if pieces.coordinates is not None:
            size = (len(pieces.batch), *largest_shape(pieces.batch))
            return _sparse(pieces.coordinates, pieces.values, size)
        shapes = pieces.batch.shapes.tolist()
        parts = torch.split(pieces.values, [math.prod(shape) for shape in shapes])
        return [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]

    return mapped(leaf, batch)


def _sample(batch: Any, row: int) -> Any:
    def leaf(values: Any) -> Any:
        if isinstance(values, Sparse):
            one = taken(values, np.array([row]))
            size = tuple(one.shapes[0].tolist())
            return _sparse(_tensor(one.coordinates()[1:]), _tensor(one.values), size)
        value = values[row]
        is_numbers = isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufc"
        return _tensor(value) if is_numbers else value

    return mapped(leaf, batch)


def _sparse(coordinates: torch.Tensor, values: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    # Shards keep a sample's entries in order, and each once.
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
