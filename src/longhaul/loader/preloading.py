"""Reading any dataset once, into memory that all of a node's processes share."""

import errno
import logging
import math
import operator
import os
import pickle
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhaul.errors import LonghaulError
from longhaul.loader import sharing
from longhaul.loader.columns import (
    Column,
    Layout,
    Record,
    Writer,
    divided,
    lay_out,
    pickled,
    read_layout,
    template_of,
)
from longhaul.loader.crops import Crops
from longhaul.loader.likeness import described, digest
from longhaul.loader.nests import as_numbers, joined, leaves, mapped, taken
from longhaul.loader.reading import (
    Batched,
    Indices,
    MapStyle,
    check_map_style,
    is_batched,
    read_singly,
    selected,
)
from longhaul.loader.workers import for_each
from longhaul.progress import Progress
from longhaul.shards import Dataset, room

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
EXAMPLES = 8
PIECE_BYTES, PIECE_SAMPLES = 2**24, 1024
# Of the free memory. The run itself needs some.
USABLE = 0.9
# Jobs do not share a copy: one would be charged for the other's memory.
JOB_VARIABLES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")

# Datasets that only look alike, such as two of one simulator, must not get one copy. So these
# calls are counted, and a process's second shares only with the second of each other process.
_doubtful_calls: Counter[str] = Counter()


class Preloaded(Batched):
    """What `preload` gives. Its samples are new objects, which may be changed freely."""

    def __init__(self, file: sharing.SharedFile, from_batches: bool) -> None:
        self._file, self._from_batches = file, from_batches
        layout = read_layout(file.bytes)
        self._template, self._samples = layout.template, layout.samples
        self._spans = np.ndarray((layout.samples, 2), np.int64, file.bytes, layout.spans_offset)
        self._columns = mapped(self._mapped_column, self._template)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preloaded, (self._file, self._from_batches)

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Any:
        record = self._record(index := operator.index(index))
        if record.parts is None:
            return record.whole
        parts = (part[0] if self._from_batches else part for part in record.parts)

        def restored(column: Column | None, values: NDArray[Any]) -> Any:
            return column.restored(values, index) if column else next(parts)

        return mapped(restored, self._template, self._columns)

    def read(self, indices: ArrayLike | slice, fields: Sequence[str] | None = None) -> Any:
        positions = self._positions(indices)
        if self._template is None or (self._spans[positions].any() and not self._from_batches):
            return read_singly(self, positions, fields)
        columns = selected(self._columns, fields)
        if all(values is not None for values in leaves(columns)):
            return mapped(lambda values: values.take(positions, 0), columns)
        if not self._from_batches:
            return read_singly(self, positions, fields)
        if not len(positions):
            return {name: taken(one, positions) for name, one in self.read([0], fields).items()}
        records = [self._record(index).parts or [] for index in positions.tolist()]
        names = [name for name, values in self._columns.items() if values is None]
        parts = dict(zip(names, zip(*records, strict=True), strict=True))
        return {
            name: joined(parts[name]) if values is None else values.take(positions, 0)
            for name, values in columns.items()
        }

    def _mapped_column(self, column: Column | None) -> NDArray[Any] | None:
        if column is None:
            return None
        shape = (self._samples, *column.shape)
        return np.ndarray(shape, column.dtype, self._file.bytes, column.offset)

    def _record(self, index: int) -> Record:
        start, stop = self._spans[index].tolist()
        return pickle.loads(self._file.bytes[start:stop]) if stop else Record([])


def preload(
    dataset: MapStyle,
    *,
    fields: Sequence[str] | None = None,
    workers: int = 1,
    key: str | None = None,
    guard: Callable[[], None] = lambda: None,
    allow_random: bool = False,
) -> Preloaded:
    """The same samples, from one copy in shared memory for all of this node's processes.

    Processes share a copy if their datasets are alike in all that can be seen, or if they give
    one `key`. `workers` threads read the dataset. `guard` is called often, and raises to stop.
    """
    check_map_style(dataset)
    if not len(dataset):
        raise LonghaulError("preload was given a dataset with no samples. Check its source.")
    if isinstance(dataset, Dataset) and dataset.in_epoch(1) is not dataset:
        raise LonghaulError(
            "preload would keep one epoch of samples that are new in each. Leave it out."
        )
    # Before any sample is read, which may open files or fill caches.
    try:
        likeness, is_certain = described(dataset) if key is None else (key, True)
    except RecursionError:
        raise LonghaulError(
            "preload cannot tell this dataset from others, as it is nested too deeply. Give a key."
        ) from None
    is_ours = isinstance(dataset, Dataset | Crops) and is_batched(dataset)
    source = (_Batches if is_ours else _Samples)(dataset, fields)
    if source.is_random and not allow_random:
        raise LonghaulError(
            "preload: sample 0 differs each time that it is read, and only one reading would be "
            "kept. Preload the raw samples, and augment them afterwards; or pass allow_random=True."
        )
    if key is None:
        likeness, is_certain = likeness + source.likeness, is_certain and not source.is_random
    job = [os.environ.get(name) for name in JOB_VARIABLES]
    name = digest(ascii([FORMAT_VERSION, job, likeness, len(dataset), fields]))[:40]
    fill = partial(_fill, source, max(workers, 1), guard)
    file = sharing.shared_file(f"{name}-{_doubtful_calls[name]}", fill, guard)
    _doubtful_calls[name] += not is_certain
    return Preloaded(file, isinstance(source, _Batches))


class _Samples:
    """A dataset that is known only by its samples. A few are read to learn their form."""

    def __init__(self, dataset: Any, fields: Sequence[str] | None) -> None:
        self._dataset, self._fields = dataset, fields
        indices = np.unique(np.linspace(0, len(dataset) - 1, EXAMPLES).astype(int)).tolist()
        examples = [self._sample(index) for index in indices]
        self.likeness = digest([_values(example) for example in examples])
        self.is_random = digest(_values(self._sample(0))) != digest(_values(examples[0]))
        if self.is_random:
            self.likeness = ""
        self.layout = lay_out(template_of(examples), len(dataset))
        records = [_divided(self.layout, *each)[1] for each in zip(indices, examples, strict=True)]
        self.record_bytes = sum(map(len, records)) / len(records)

    def pieces(self, size: int) -> list[Indices]:
        # Few at a time, since each may take long, and a stop waits for a piece.
        return _cut(self.layout.samples, min(size, EXAMPLES))

    def store(self, writer: Writer, indices: Indices) -> None:
        for index in indices.tolist():
            writer.add_sample(index, *_divided(self.layout, index, self._sample(index)))

    def _sample(self, index: int) -> Any:
        return selected(self._dataset[index], self._fields)


class _Batches:
    """One of our own datasets, which declares its fields and reads many samples at once."""

    likeness, is_random = "", False

    def __init__(self, dataset: Any, fields: Sequence[str] | None) -> None:
        self._dataset, self.record_bytes = dataset, 0.0
        template = {
            name: Column("array" if field.shape else "scalar", field.dtype, field.shape)
            if field.kind == "dense"
            else None
            for name, field in selected(dataset.fields, fields).items()
        }
        self.layout = lay_out(template, len(dataset))
        if others := [name for name, column in template.items() if column is None]:
            indices = np.linspace(0, len(dataset) - 1, EXAMPLES).astype(int)
            self.record_bytes = len(pickled(dataset.read(indices, others))) / EXAMPLES

    def pieces(self, size: int) -> list[Indices]:
        is_crops = isinstance(self._dataset, Crops)
        return self._dataset.by_image() if is_crops else _cut(self.layout.samples, size)

    def store(self, writer: Writer, indices: Indices) -> None:
        writer.add_batch(indices, self._dataset.read(indices, list(self.layout.template)))


def _fill(source: _Samples | _Batches, workers: int, guard: Callable[[], None], file: int) -> None:
    samples = source.layout.samples
    expected = source.layout.records_offset + math.ceil(samples * source.record_bytes)
    _check_room(expected, expected)
    log.info("Preloading %s samples, about %s.", f"{samples:,}", room.in_units(expected))
    pieces = source.pieces(min(max(PIECE_BYTES * samples // expected, 1), PIECE_SAMPLES))
    try:
        writer = Writer(file, source.layout, _check_room)
        with Progress("preload", samples, "samples") as progress:

            def store(indices: Indices) -> None:
                guard()
                source.store(writer, indices)
                progress.advance(len(indices))

            for_each(store, pieces, workers)
        writer.finish()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.ENOMEM):
            raise
        raise LonghaulError(
            f"{sharing.FOLDER} filled up while preloading. Enlarge it, or leave preload out."
        ) from None


def _check_room(more: int, total: int) -> None:
    """Refuse if `more` bytes do not fit, of `total` so far known to be needed."""
    in_cgroup, shared = room.cgroup_memory_free(), shutil.disk_usage(sharing.FOLDER)
    limits = [
        (USABLE * room.node_memory_free(), "this node's memory", "Use a larger node"),
        (
            math.inf if in_cgroup is None else USABLE * in_cgroup,
            "the memory limit of this job or container",
            "Raise it (resources.mem_mb, sbatch --mem or docker run --memory)",
        ),
        (
            shared.free if shared.total else math.inf,
            str(sharing.FOLDER),
            "Enlarge it (docker run --shm-size)",
        ),
    ]
    for free, what, cure in limits:
        if more > free:
            raise LonghaulError(
                f"preload needs about {room.in_units(total)}, but {what} has room for "
                f"{room.in_units(free + total - more)}. {cure}, or leave preload out."
            )


def _cut(samples: int, size: int) -> list[Indices]:
    return np.array_split(np.arange(samples, dtype=np.int64), math.ceil(samples / size))


def _values(sample: Any) -> list[Any]:
    """Its numbers and text, which unlike other objects are the same when read again."""
    plain = (each if isinstance(each, str) else as_numbers(each) for each in leaves(sample))
    return [digest(each) for each in plain]


def _divided(layout: Layout, index: int, sample: Any) -> Any:
    try:
        return divided(layout.template, sample)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise LonghaulError(
            f"preload cannot keep sample {index} ({error}). Have the dataset give arrays, tensors "
            "or anything else that can be pickled."
        ) from None
