"""Infers fields from samples, validates samples against them, and packs them into batches."""

import copy
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards.format import (
    DENSE,
    NUMBER_KINDS,
    SPARSE,
    TEXT,
    Array,
    Field,
    check_field_names,
)
from longhaul.shards.ragged import offsets_of
from longhaul.shards.values import (
    ConversionError,
    SparseSample,
    Value,
    cast_exactly,
    common_type,
    fit_to_field,
    to_value,
)

# Fields are inferred from this many samples, or from fewer once they hold this many bytes.
INFER_SAMPLES = 64
INFER_BYTES = 64 * 2**20
# Small enough for a batch to stay in the CPU cache until it is written.
BATCH_BYTES = 2**20
MAX_BATCH_SAMPLES = 1024
# Progress updates and cancellation happen only between batches, so limit their duration.
MAX_BATCH_S = 0.25


@dataclass(frozen=True)
class PackedBatch:
    """A batch in its stored form, by array name. Offsets are relative to the batch's start."""

    samples: int
    arrays: dict[str, Array]

    @property
    def bytes(self) -> int:
        return sum(values.nbytes for values in self.arrays.values())


@dataclass(frozen=True)
class Schema:
    """The fields that samples must have. `names` names a tuple's items; `folder` is for errors."""

    folder: Path
    names: Sequence[str]
    fields: Mapping[str, Field]
    complete: bool = False  # if False, samples may have more fields, which are inferred

    def infer(self, samples: Iterator[Any]) -> tuple["Schema", list[dict[str, Value]]]:
        """Infer the fields from the first samples. Return the schema and copies of those."""
        seen: list[dict[str, Value]] = []
        size = 0
        for index, sample in enumerate(samples):
            named = self._named(index, sample)
            if seen:
                self._check_names(index, named, seen[0])
            # Copy, since an iterator may reuse one buffer for every sample.
            seen.append({n: copy.deepcopy(self._convert(index, n, v)) for n, v in named.items()})
            size += sum(map(_size, seen[-1].values()))
            if len(seen) == INFER_SAMPLES or (size >= INFER_BYTES and index):
                break
        return (self if self.complete else self._completed(seen)), seen

    def _completed(self, seen: list[dict[str, Value]]) -> "Schema":
        if seen:
            self._check_names(0, seen[0], {*seen[0], *self.names})
        elif not self.fields or set(self.names) - set(self.fields):
            raise LonghaulError(f"{self.folder}: there is no sample. Give one, or declare fields.")
        names = list(seen[0] if seen else self.fields)
        check_field_names(self.folder, names)
        fields = {
            name: self.fields.get(name) or _infer([sample[name] for sample in seen])
            for name in sorted(names)
        }
        return Schema(self.folder, self.names, fields, complete=True)

    def batches(
        self, samples: Iterable[Any], first: int = 0, max_bytes: int | None = None
    ) -> Iterator[PackedBatch]:
        """Pack samples into batches, up to `max_bytes`. Errors count samples from `first`."""
        batch, total = _Batch(self.fields), 0
        for index, sample in enumerate(samples, first):
            named = self._named(index, sample)
            if named.keys() != self.fields.keys():
                self._check_names(index, named, self.fields)
            try:
                for name, field in self.fields.items():
                    batch.add(name, fit_to_field(to_value(named[name]), field))
            except ConversionError as error:
                raise self._error_at(index, name, error) from error.__cause__
            batch.samples += 1
            if max_bytes and total + batch.bytes >= max_bytes:
                break
            if batch.is_full():
                yield batch.packed()
                batch, total = _Batch(self.fields), total + batch.bytes
        if batch.samples:
            yield batch.packed()

    def whole_batch(self, columns: Mapping[str, Any]) -> PackedBatch | None:
        """Pack whole dense columns at once. Return None if `batches` must take them one by one."""
        arrays = {}
        for name, field in self.fields.items():
            column = columns[name]
            numbers = type(column) in (np.ndarray, np.memmap) and column.dtype.kind in NUMBER_KINDS
            if field.kind != DENSE or not numbers or column.shape[1:] != field.shape:
                return None
            try:
                arrays[name] = cast_exactly(np.asarray(column), field.dtype)
            except ConversionError:
                return None
        return PackedBatch(len(column), arrays)

    def _named(self, index: int, sample: Any) -> Mapping[str, Any]:
        if isinstance(sample, dict | Mapping):
            return sample
        items = sample if isinstance(sample, tuple | list) else (sample,)
        names = self.names or getattr(sample, "_fields", None) or [*map(str, range(len(items)))]
        if len(names) != len(items):
            raise LonghaulError(
                f"{self.folder}: sample {index} has {len(items)} items, but fields names "
                f"{list(names)}. Give a tuple with an item for each, or a dict."
            )
        return dict(zip(names, items, strict=True))

    def _check_names(self, index: int, named: Mapping[str, Any], expected: Iterable[str]) -> None:
        if set(named) != set(expected):
            raise LonghaulError(
                f"{self.folder}: sample {index} has the fields {list(named)}, in place of "
                f"{sorted(expected, key=str)}. Give every sample the same fields, and name a "
                "tuple's items in fields."
            )

    def _convert(self, index: int, name: str, value: Any) -> Value:
        try:
            return to_value(value)
        except ConversionError as error:
            raise self._error_at(index, name, error) from error.__cause__

    def _error_at(self, index: int, name: str, error: ConversionError) -> LonghaulError:
        where = f"{self.folder}: sample {index}, field {name!r}"
        return LonghaulError(f"{where} {error.problem}. {error.hint}.")


def _size(value: Value) -> int:
    if isinstance(value, SparseSample):
        return value.indices.nbytes + value.values.nbytes
    return len(value) if isinstance(value, str) else value.nbytes


def _infer(values: Sequence[Value]) -> Field:
    """Infer a field from the values of the same kind as the first. Packing rejects the others."""
    if isinstance(values[0], str):
        return Field(str)
    arrays = [value for value in values if not isinstance(value, str)]
    # An empty list says nothing about the dtype or the axes.
    informative = [a for a in arrays if isinstance(a, SparseSample) or a.shape != (0,)] or arrays
    alike = [array for array in informative if len(array.shape) == len(informative[0].shape)]
    shapes = [array.shape for array in alike]
    shape = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*shapes, strict=True)]
    if len(informative) < len(arrays) and shape and None not in shape:
        shape[0] = None
    dtype = common_type([a.values if isinstance(a, SparseSample) else a for a in alike])
    return Field(dtype, shape, SPARSE if isinstance(alike[0], SparseSample) else None)


class _Batch:
    """Accumulates copies of validated values until the batch is full."""

    def __init__(self, fields: Mapping[str, Field]) -> None:
        self.samples = self.bytes = 0
        self._fields, self._deadline_s = fields, time.monotonic() + MAX_BATCH_S
        dense = {name: field for name, field in fields.items() if field.kind == DENSE}
        fitting = BATCH_BYTES // max(sum(field.sample_bytes for field in dense.values()), 1)
        self._capacity = min(max(fitting, 1), MAX_BATCH_SAMPLES)
        self._dense = {n: np.empty((self._capacity, *f.shape), f.dtype) for n, f in dense.items()}
        self._variable: dict[str, list[SparseSample]] = {
            name: [] for name in fields if name not in dense
        }

    def add(self, name: str, value: Value) -> None:
        if isinstance(value, str):
            value = _encoded(value)
        self.bytes += _size(value)
        if name in self._dense:
            self._dense[name][self.samples] = value
            return
        self.bytes += 8 * (1 + len(value.shape))
        if isinstance(value, SparseSample):
            entries = SparseSample(value.shape, value.indices.copy(), value.values.copy())
        else:
            entries = SparseSample(value.shape, _NO_INDICES, value.flatten())
        self._variable[name].append(entries)

    def is_full(self) -> bool:
        large = self.samples == self._capacity or self.bytes >= BATCH_BYTES
        return large or time.monotonic() >= self._deadline_s

    def packed(self) -> PackedBatch:
        arrays = {name: values[: self.samples] for name, values in self._dense.items()}
        for name, entries in self._variable.items():
            shapes, indices, values = zip(*entries, strict=True)
            arrays[f"{name}/values"] = np.concatenate(values)
            arrays[f"{name}/offsets"] = offsets_of([len(part) for part in values])[1:]
            if self._fields[name].kind != TEXT:
                arrays[f"{name}/shapes"] = np.array(shapes, np.int64)
            if self._fields[name].kind == SPARSE:
                arrays[f"{name}/indices"] = np.concatenate(indices, dtype=np.int64)
        return PackedBatch(self.samples, arrays)


_NO_INDICES = np.zeros(0, np.int64)


def _encoded(text: str) -> Array:
    try:
        return np.frombuffer(text.encode(), np.uint8)
    except UnicodeEncodeError as error:
        raise ConversionError(
            f"is not valid Unicode ({error.reason})", "Correct the text"
        ) from error
