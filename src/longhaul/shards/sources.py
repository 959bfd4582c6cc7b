"""Adapts the inputs that `write` accepts to one of two forms: `Indexable`, or an iterator."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards.dataset import Dataset
from longhaul.shards.ragged import Ragged, Sparse
from longhaul.shards.samples import PackedBatch, Schema
from longhaul.shards.values import SparseSample, is_dataframe, to_value


@dataclass(frozen=True)
class Indexable:
    source: Any
    count: int

    def samples(self, start: int, stop: int) -> Iterator[Any]:
        for index in range(start, stop):
            if isinstance(self.source, Dataset | _Columns):
                yield from _rows(self.source.read(slice(index, index + 1)))
                continue
            try:
                sample = self.source[index]
            except Exception as error:
                error.add_note(f"Raised while reading sample {index}.")
                raise
            yield sample

    def batches(self, schema: Schema, start: int, stop: int, at_once: int) -> Iterator[PackedBatch]:
        """Pack a range of samples. A sliceable source is read `at_once` samples at a time."""
        if not isinstance(self.source, Dataset | _Columns):
            yield from schema.batches(self.samples(start, stop), start)
            return
        for first in range(start, stop, at_once):
            columns = self.source.read(slice(first, min(first + at_once, stop)))
            whole = schema.whole_batch(columns)
            yield from [whole] if whole else schema.batches(_rows(columns), first)


@dataclass(frozen=True)
class _Columns:
    columns: Mapping[str, Any]

    def read(self, span: slice) -> dict[str, Any]:
        return {name: column[span] for name, column in self.columns.items()}


def is_iterable_dataset(samples: object) -> bool:
    """Detect torch's IterableDataset by name. It has a `__getitem__`, but that only raises."""
    return any(kind.__name__ == "IterableDataset" for kind in type(samples).__mro__)


def as_source(folder: Path, samples: Any) -> Indexable | Iterator[Any]:
    if is_dataframe(samples):
        samples = {str(name): column.to_numpy() for name, column in samples.items()}
    if isinstance(samples, Mapping) and all(isinstance(name, str) for name in samples):
        return _from_columns(folder, samples)
    if not isinstance(samples, str | bytes):
        if hasattr(samples, "tocsr") and hasattr(samples, "shape"):
            return Indexable(samples.tocsr(), samples.shape[0])
        if (
            hasattr(samples, "__getitem__")
            and hasattr(samples, "__len__")
            and not is_iterable_dataset(samples)
        ):
            return Indexable(samples, len(samples))
        if isinstance(samples, Iterable):
            return iter(samples)
    raise LonghaulError(
        f"{folder}: samples is a {type(samples).__name__}. "
        "Give a dataset, an iterator, or a dict of whole columns."
    )


def _from_columns(folder: Path, given: Mapping[str, Any]) -> Indexable:
    columns, counts = {}, {}
    for name, column in given.items():
        if "sparse" in str(getattr(column, "layout", "")) and column.ndim > 1:
            column = _batch_of_tensor(column)
        if isinstance(column, Ragged | Sparse):
            column = list(_each(column))
        shape = getattr(column, "shape", None)
        if isinstance(column, str | bytes) or not (
            shape or isinstance(column, list | tuple | range)
        ):
            raise LonghaulError(
                f"{folder}: column {name!r} is a {type(column).__name__}, with no axis of samples. "
                "Give an array or a list, or put a single sample in a list."
            )
        columns[name] = column.tocsr() if hasattr(column, "tocsr") else column
        counts[name] = shape[0] if shape else len(column)
    if len(set(counts.values())) > 1:
        raise LonghaulError(
            f"{folder}: the columns have different lengths, {counts}. "
            "Put the samples on the first axis of each."
        )
    return Indexable(_Columns(columns), max(counts.values(), default=0))


def _batch_of_tensor(tensor: Any) -> Sparse:
    """Convert a sparse tensor (n, ...) to a `Sparse` batch, because torch cannot slice one."""
    whole = to_value(tensor)
    assert isinstance(whole, SparseSample)
    count, *shape = whole.shape
    samples, indices = np.divmod(whole.indices, max(math.prod(shape), 1))
    offsets = samples.searchsorted(np.arange(count + 1))
    return Sparse(whole.values, offsets, np.tile(shape, (count, 1)), indices)


def _rows(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    for values in zip(*map(_each, columns.values()), strict=True):
        yield dict(zip(columns, values, strict=True))


def _each(batch: Any) -> Iterable[Any]:
    if hasattr(batch, "indptr") and batch.ndim == 2:
        matrix = batch.copy()
        matrix.sum_duplicates()
        shapes = np.full((matrix.shape[0], 1), matrix.shape[1])
        batch = Sparse(matrix.data, matrix.indptr, shapes, matrix.indices.astype(np.int64))
    return map(batch._entries, range(len(batch))) if isinstance(batch, Sparse) else batch
