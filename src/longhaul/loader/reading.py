"""Reads batches from any map-style dataset."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhaul.errors import LonghaulError
from longhaul.loader.draws import Draws
from longhaul.loader.pytree import collate, take_rows, tree_map
from longhaul.loader.transforms import Transform, apply_transforms
from longhaul.shards import Dataset
from longhaul.shards.sources import is_iterable_dataset

Indices = NDArray[np.int64]


class MapStyle(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Batched(ABC):
    """A dataset that reads many samples in one call, as shards do."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Any: ...

    @abstractmethod
    def read(self, indices: ArrayLike | slice, fields: Sequence[str] | None = None) -> Any:
        """A batch of new arrays, for a slice or integers in any order."""

    def _positions(self, indices: ArrayLike | slice) -> Indices:
        if isinstance(indices, slice):
            return np.arange(*indices.indices(len(self)), dtype=np.int64)
        chosen = np.asarray(indices)
        if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
            raise IndexError(f"indices must be a slice or flat integers, not {chosen.dtype}")
        if chosen.size and not -len(self) <= chosen.min() <= chosen.max() < len(self):
            raise IndexError(f"an index lies outside the {len(self)} samples")
        return chosen.astype(np.int64) % max(len(self), 1)


Batched.register(Dataset)


def is_batched(dataset: object) -> TypeGuard[Batched]:
    """Return whether `read` may be used. It would bypass a user subclass's own `__getitem__`."""
    if not isinstance(dataset, Batched):
        return False
    return type(dataset).__getitem__.__module__.startswith("longhaul.")


def check_map_style(dataset: object) -> None:
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    are_columns = isinstance(dataset, dict) and 0 not in dataset
    if (
        not is_indexed
        or isinstance(dataset, str | bytes)
        or are_columns
        or is_iterable_dataset(dataset)
    ):
        raise LonghaulError(
            f"A {type(dataset).__name__} is not a dataset with a length and an index of samples. "
            "Open a folder with longhaul.shards.Dataset, or write() a stream or columns first."
        )


def select_fields(sample: Any, fields: Sequence[str] | None) -> Any:
    """Return only the given fields of a sample or batch, or all of it if `fields` is None."""
    if fields is None:
        return sample
    if not isinstance(sample, Mapping):
        raise LonghaulError("The dataset's samples are not dicts. Leave `fields` out.")
    if isinstance(fields, str):
        raise LonghaulError(f"fields takes a list of names, such as [{fields!r}].")
    for name in fields:
        if name not in sample:
            names = ", ".join(map(str, sample))
            raise LonghaulError(f"The dataset has no field {name!r}. Use one of: {names}.")
    return {name: sample[name] for name in fields}


def read_batch(dataset: MapStyle, indices: Indices, fields: Sequence[str] | None) -> Any:
    if is_batched(dataset):
        return dataset.read(indices, fields)
    return read_by_sample(dataset, indices, fields)


def read_by_sample(dataset: MapStyle, indices: Indices, fields: Sequence[str] | None) -> Any:
    if not len(indices):
        return _rows(read_by_sample(dataset, np.zeros(1, np.int64), fields), indices)
    samples = [select_fields(dataset[index], fields) for index in indices.tolist()]
    return collate([dict(s) if isinstance(s, Mapping) else s for s in samples], indices)


@dataclass(frozen=True)
class Task:
    """The sample indices of one or more batches that are read together."""

    epoch: int
    batches: list[Indices]


class Reader:
    """Reads and transforms the batches of a `Task`. Thread-safe, and sent to worker processes."""

    def __init__(
        self,
        dataset: MapStyle,
        fields: Sequence[str] | None,
        transforms: Sequence[Transform],
        seed: int,
    ) -> None:
        check_map_style(dataset)
        if is_batched(dataset) and len(dataset):
            # An empty read opens no file, but reports an unknown field early.
            dataset.read([], fields)
        self.seed, self._dataset, self._fields = seed, dataset, fields
        self._transforms = () if callable(transforms) else tuple(transforms)
        if callable(transforms) or not all(map(_is_transform, self._transforms)):
            raise LonghaulError(
                "transforms takes a list of functions of a batch and its draws, such as "
                "[FlipAndTurn(), lambda batch, draws: batch]."
            )

    def __call__(self, task: Task) -> list[Any]:
        dataset = self._dataset
        if isinstance(dataset, Dataset):
            dataset = dataset.in_epoch(task.epoch)
        if len(task.batches) == 1:
            batches = [read_batch(dataset, task.batches[0], self._fields)]
        else:
            in_file_order = np.sort(np.concatenate(task.batches))
            whole = read_batch(dataset, in_file_order, self._fields)
            batches = [_rows(whole, in_file_order.searchsorted(each)) for each in task.batches]
        return [
            apply_transforms(batch, self._transforms, Draws(self.seed, task.epoch, indices))
            for batch, indices in zip(batches, task.batches, strict=True)
        ]


def _rows(batch: Any, rows: Indices) -> Any:
    return tree_map(lambda values: take_rows(values, rows), batch)


def _is_transform(given: Any) -> bool:
    try:
        inspect.signature(given).bind("batch", "draws")
    except TypeError:
        return False
    except ValueError:  # a compiled function has no signature
        pass
    return not isinstance(given, type)
