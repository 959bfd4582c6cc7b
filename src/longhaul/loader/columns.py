"""How preloaded samples lie in their one file.

What has the same type and shape in every sample is a column, so that a batch is one gather. All
else is pickled, a record for each sample. The file holds the columns, each record's start and
stop, the records, the pickled template, and last that pickle's length.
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

from longhaul.loader.nests import UnlikeError, as_numbers, is_tensor, leaves, mapped, taken
from longhaul.loader.reading import Indices

ALIGNMENT = 64
# A sample with more parts than this is a list of tokens or the like.
MOST_COLUMNS = 256
SPAN_BYTES = 16
# The free memory is looked at each time that the records have grown by this.
GROWTH_BYTES = 2**24


@dataclass(frozen=True)
class Column:
    """`form` is what the dataset gave, and so what a sample gives back."""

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
    """`parts` has what stands at the template's Nones. Without it, `whole` is the sample."""

    parts: list[Any] | None
    whole: Any = None


@dataclass(frozen=True)
class Layout:
    """`template` is nested as a sample is, with a Column or else None at each leaf."""

    template: Any
    samples: int
    spans_offset: int

    @property
    def records_offset(self) -> int:
        return self.spans_offset + self.samples * SPAN_BYTES


def template_of(examples: Sequence[Any]) -> Any:
    def common(*values: Any) -> Column | None:
        columns = set(map(_column_of, values))
        return columns.pop() if len(columns) == 1 else None

    try:
        template = mapped(common, *examples)
    except UnlikeError:
        return None
    return template if len(leaves(template)) <= MOST_COLUMNS else None


def lay_out(template: Any, samples: int) -> Layout:
    end = 0

    def place(column: Column | None) -> Column | None:
        nonlocal end
        if column is None:
            return None
        start, end = end, end + math.ceil(samples * column.sample_bytes / ALIGNMENT) * ALIGNMENT
        return replace(column, offset=start)

    placed = mapped(place, template)
    return Layout(placed, samples, end)


def divided(template: Any, sample: Any) -> tuple[Values, bytes]:
    """What goes into the columns, and the pickled record, which is empty if nothing is left."""
    pairs: list[tuple[Column | None, Any]] = []
    try:
        mapped(lambda *pair: pairs.append(pair), template, sample)
    except UnlikeError:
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
    """It writes and does not map, since a full /dev/shm would then kill the process.

    Threads may add samples at once.
    """

    def __init__(self, descriptor: int, layout: Layout, check: Callable[[int, int], None]) -> None:
        """`check` takes further bytes and the total with them, and raises if they do not fit."""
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
        """For a template that is a dict. A record's parts are then batches of one sample."""
        template = self._layout.template
        runs = np.split(np.arange(len(indices)), np.flatnonzero(np.diff(indices) != 1) + 1)
        for name, column in template.items():
            for run in runs if column else ():
                offset = column.offset + int(indices[run[0]]) * column.sample_bytes
                self._write(batch[name][run[0] : run[-1] + 1], offset)
        if others := [batch[name] for name, column in template.items() if column is None]:
            for row, index in enumerate(indices.tolist()):
                parts = [taken(each, np.array([row])) for each in others]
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
    """Torch would pickle all the storage that a slice was cut from, and slowly."""

    def reducer_override(self, value: Any) -> Any:
        if not is_tensor(value):
            return NotImplemented
        if (numbers := as_numbers(value)) is not None:
            return _as_tensor, (numbers.copy(),)
        return value.detach().cpu().clone().__reduce_ex__(5)
