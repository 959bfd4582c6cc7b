"""The layout of the shared-memory file that holds a preloaded dataset.

A leaf with the same dtype and shape in every sample is stored as a column, so a batch is one
gather. The other leaves are pickled into one record per sample. The file holds, in order: the
columns, each record's start and stop, the records, the pickled `Layout`, and that pickle's length.
"""

import io
import math
import os
import pickle
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from longhaul.loader.pytree import (
    TreeMismatchError,
    as_numbers,
    is_tensor,
    take_rows,
    tree_leaves,
    tree_map,
)
from longhaul.loader.reading import Indices

ALIGNMENT = 64
# A sample with more leaves than this is probably a list of tokens, so it is pickled whole.
MAX_COLUMNS = 256
SPAN_BYTES = 16
# Free memory is checked again each time the records have grown by this much.
GROWTH_BYTES = 2**24


@dataclass(frozen=True)
class Column:
    """One leaf of every sample. `form` is its original type, which reads restore."""

    form: Literal["array", "scalar", "python", "tensor"]
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = field(default=0, compare=False)

    @property
    def sample_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def restored(self, values: NDArray[Any], index: int) -> Any:
        if self.form == "scalar":
            return values[index]
        if self.form == "python":
            return values[index].item()
        copy = values[index, ...].copy()
        return _as_tensor(copy) if self.form == "tensor" else copy


Values = list[tuple[Column, NDArray[Any]]]


@dataclass(frozen=True)
class Record:
    """The pickled part of a sample.

    `parts` holds the leaves that are None in the template. If the sample does not match the
    template, `parts` is None and `whole` is the sample.
    """

    parts: list[Any] | None
    whole: Any = None


@dataclass(frozen=True)
class Layout:
    """Where the data is. `template` is nested like a sample, with a Column or None at each leaf."""

    template: Any
    samples: int
    spans_offset: int

    @property
    def records_offset(self) -> int:
        return self.spans_offset + self.samples * SPAN_BYTES


def infer_template(examples: Sequence[Any]) -> Any:
    def common(*values: Any) -> Column | None:
        columns = set(map(_column_of, values))
        return columns.pop() if len(columns) == 1 else None

    try:
        template = tree_map(common, *examples)
    except TreeMismatchError:
        return None
    return template if len(tree_leaves(template)) <= MAX_COLUMNS else None


def plan_layout(template: Any, samples: int) -> Layout:
    end = 0

    def place(column: Column | None) -> Column | None:
        nonlocal end
        if column is None:
            return None
        start, end = end, end + math.ceil(samples * column.sample_bytes / ALIGNMENT) * ALIGNMENT
        return replace(column, offset=start)

    placed = tree_map(place, template)
    return Layout(placed, samples, end)


def split_sample(template: Any, sample: Any) -> tuple[Values, bytes]:
    """Split a sample into its column values and its pickled record, which may be empty."""
    pairs: list[tuple[Column | None, Any]] = []
    try:
        tree_map(lambda *pair: pairs.append(pair), template, sample)
    except TreeMismatchError:
        return [], pickled(Record(None, sample))
    if any(column and column != _column_of(value) for column, value in pairs):
        return [], pickled(Record(None, sample))
    parts = [value for column, value in pairs if column is None]
    values = [(column, np.asarray(as_numbers(value))) for column, value in pairs if column]
    return values, pickled(Record(parts)) if parts else b""


def pickled(value: Any) -> bytes:
    stream = io.BytesIO()
    _Pickler(stream, protocol=5).dump(value)
    return stream.getvalue()


class Writer:
    """Fills the file. Thread-safe.

    It uses pwrite() because writing through a mapping raises SIGBUS when /dev/shm is full.
    """

    def __init__(self, descriptor: int, layout: Layout, check: Callable[[int, int], None]) -> None:
        """`check(more, total)` must raise if `more` further bytes, of `total`, do not fit."""
        self._descriptor, self._layout, self._check = descriptor, layout, check
        self._end = self._checked_to = layout.records_offset
        self._lock = threading.Lock()
        os.posix_fallocate(descriptor, 0, max(self._end, 1))

    def add_sample(self, index: int, values: Values, record: bytes) -> None:
        for column, array in values:
            self._write(array, column.offset + index * column.sample_bytes)
        if record:
            self._add_record(index, record)

    def add_batch(self, indices: Indices, batch: Mapping[str, Any]) -> None:
        """Add a batch, if the template is a flat dict. Record parts are then one-sample batches."""
        template = self._layout.template
        runs = np.split(np.arange(len(indices)), np.flatnonzero(np.diff(indices) != 1) + 1)
        for name, column in template.items():
            for run in runs if column else ():
                offset = column.offset + int(indices[run[0]]) * column.sample_bytes
                self._write(batch[name][run[0] : run[-1] + 1], offset)
        if others := [batch[name] for name, column in template.items() if column is None]:
            for row, index in enumerate(indices.tolist()):
                parts = [take_rows(each, np.array([row])) for each in others]
                self._add_record(index, pickled(Record(parts)))

    def finish(self) -> None:
        layout = pickled(self._layout)
        self._write(np.frombuffer(layout + len(layout).to_bytes(8, "little"), np.uint8), self._end)

    def _add_record(self, index: int, record: bytes) -> None:
        with self._lock:
            start, stop = self._end, self._end + len(record)
            if stop > self._checked_to:
                self._check(len(record), stop)
                self._checked_to = stop + GROWTH_BYTES
            self._end = stop
        self._write(np.frombuffer(record, np.uint8), start)
        self._write(np.array([start, stop]), self._layout.spans_offset + index * SPAN_BYTES)

    def _write(self, values: NDArray[Any], offset: int) -> None:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        while len(data):
            written = os.pwrite(self._descriptor, data.data, offset)
            data, offset = data[written:], offset + written


def read_layout(file: Any) -> Layout:
    layout: Layout = pickle.loads(file[-8 - int.from_bytes(file[-8:], "little") : -8])
    return layout


def _column_of(value: Any) -> Column | None:
    if (array := as_numbers(value)) is None:
        return None
    if is_tensor(value):
        return Column("tensor", array.dtype, array.shape)
    if isinstance(value, np.ndarray):
        return Column("array", array.dtype, array.shape)
    return Column("scalar" if isinstance(value, np.generic) else "python", array.dtype, ())


def _as_tensor(values: NDArray[Any]) -> Any:
    import torch

    return torch.from_numpy(values)


class _Pickler(pickle.Pickler):
    """Pickles only a tensor's own values. torch would slowly pickle a view's entire storage."""

    def reducer_override(self, value: Any) -> Any:
        if not is_tensor(value):
            return NotImplemented
        if (numbers := as_numbers(value)) is not None:
            return _as_tensor, (numbers.copy(),)
        return value.detach().cpu().clone().__reduce_ex__(5)
