"""`preload`: reads a dataset once into memory that all of a node's processes share."""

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
from longhaul.loader import shared_memory
from longhaul.loader.crops import Crops
from longhaul.loader.fingerprint import digest, digest_with_coverage
from longhaul.loader.preload_file import (
    Column,
    Layout,
    Record,
    Writer,
    infer_template,
    pickled,
    plan_layout,
    read_layout,
    split_sample,
)
from longhaul.loader.pytree import as_numbers, concatenate_batches, take_rows, tree_leaves, tree_map
from longhaul.loader.reading import (
    Batched,
    Indices,
    MapStyle,
    check_map_style,
    is_batched,
    read_by_sample,
    select_fields,
)
from longhaul.loader.workers import for_each
from longhaul.progress import Progress
from longhaul.shards import Dataset, free_memory

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
EXAMPLES = 8
CHUNK_BYTES, CHUNK_SAMPLES = 2**24, 1024
# The fraction of free memory that may be used. The training itself needs the rest.
USABLE_FRACTION = 0.9
# Jobs do not share a copy: one would be charged for the other's memory.
JOB_VARIABLES = ("SLURM_JOB_ID", "TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT")

# Different datasets can have the same incomplete fingerprint, such as two from one simulator, and
# must not share a copy. So such calls are counted, and a process's nth call shares only with the
# nth call of other processes.
_uncertain_calls: Counter[str] = Counter()


class Preloaded(Batched):
    """The dataset that `preload` returns. Each read gives new objects, which are safe to modify."""

    def __init__(self, file: shared_memory.SharedFile, from_batches: bool) -> None:
        self._file, self._from_batches = file, from_batches
        layout = read_layout(file.bytes)
        self._template, self._samples = layout.template, layout.samples
        self._spans = np.ndarray((layout.samples, 2), np.int64, file.bytes, layout.spans_offset)
        self._columns = tree_map(self._mapped_column, self._template)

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

        return tree_map(restored, self._template, self._columns)

    def read(self, indices: ArrayLike | slice, fields: Sequence[str] | None = None) -> Any:
        positions = self._positions(indices)
        if self._template is None or (self._spans[positions].any() and not self._from_batches):
            return read_by_sample(self, positions, fields)
        columns = select_fields(self._columns, fields)
        if all(values is not None for values in tree_leaves(columns)):
            return tree_map(lambda values: values.take(positions, 0), columns)
        if not self._from_batches:
            return read_by_sample(self, positions, fields)
        if not len(positions):
            return {name: take_rows(one, positions) for name, one in self.read([0], fields).items()}
        records = [self._record(index).parts or [] for index in positions.tolist()]
        names = [name for name, values in self._columns.items() if values is None]
        parts = dict(zip(names, zip(*records, strict=True), strict=True))
        return {
            name: concatenate_batches(parts[name]) if values is None else values.take(positions, 0)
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
    """Return the same dataset, read from one copy in shared memory for all processes on the node.

    Processes share a copy if their datasets have the same fingerprint, or if they pass the same
    `key`. `workers` threads read the dataset. `guard` is called often, and can raise to cancel.
    """
    check_map_style(dataset)
    if not len(dataset):
        raise LonghaulError("preload was given a dataset with no samples. Check its source.")
    if isinstance(dataset, Dataset) and dataset.in_epoch(1) is not dataset:
        raise LonghaulError(
            "preload would keep only one epoch of a dataset that changes in each. Leave it out."
        )
    # Fingerprint before reading a sample, which may open files or fill caches in the dataset.
    try:
        fingerprint, is_certain = digest_with_coverage(dataset) if key is None else (key, True)
    except RecursionError:
        raise LonghaulError(
            "preload cannot tell this dataset from others, as it is nested too deeply. Give a key."
        ) from None
    is_ours = isinstance(dataset, Dataset | Crops) and is_batched(dataset)
    source = (_BatchSource if is_ours else _SampleSource)(dataset, fields)
    if source.is_random and not allow_random:
        raise LonghaulError(
            "preload: sample 0 differs each time that it is read, and only one reading would be "
            "kept. Preload the raw samples, and augment them afterwards; or pass allow_random=True."
        )
    if key is None:
        fingerprint, is_certain = (
            fingerprint + source.fingerprint,
            is_certain and not source.is_random,
        )
    job = [os.environ.get(name) for name in JOB_VARIABLES]
    name = digest(ascii([FORMAT_VERSION, job, fingerprint, len(dataset), fields]))[:40]
    fill = partial(_fill, source, max(workers, 1), guard)
    file = shared_memory.shared_file(f"{name}-{_uncertain_calls[name]}", fill, guard)
    _uncertain_calls[name] += not is_certain
    return Preloaded(file, isinstance(source, _BatchSource))


class _SampleSource:
    """Reads any dataset one sample at a time. A few samples are read first to infer the layout."""

    def __init__(self, dataset: Any, fields: Sequence[str] | None) -> None:
        self._dataset, self._fields = dataset, fields
        indices = np.unique(np.linspace(0, len(dataset) - 1, EXAMPLES).astype(int)).tolist()
        examples = [self._sample(index) for index in indices]
        self.fingerprint = digest([_values(example) for example in examples])
        self.is_random = digest(_values(self._sample(0))) != digest(_values(examples[0]))
        if self.is_random:
            self.fingerprint = ""
        self.layout = plan_layout(infer_template(examples), len(dataset))
        records = [
            _split_or_explain(self.layout, *each)[1] for each in zip(indices, examples, strict=True)
        ]
        self.record_bytes = sum(map(len, records)) / len(records)

    def chunks(self, size: int) -> list[Indices]:
        # Small chunks: a sample may be slow, and cancelling waits for the current chunk.
        return _split_indices(self.layout.samples, min(size, EXAMPLES))

    def store(self, writer: Writer, indices: Indices) -> None:
        for index in indices.tolist():
            writer.add_sample(index, *_split_or_explain(self.layout, index, self._sample(index)))

    def _sample(self, index: int) -> Any:
        return select_fields(self._dataset[index], self._fields)


class _BatchSource:
    """Reads a longhaul dataset, which declares its fields and reads whole batches."""

    fingerprint, is_random = "", False

    def __init__(self, dataset: Any, fields: Sequence[str] | None) -> None:
        self._dataset, self.record_bytes = dataset, 0.0
        template = {
            name: Column("array" if field.shape else "scalar", field.dtype, field.shape)
            if field.kind == "dense"
            else None
            for name, field in select_fields(dataset.fields, fields).items()
        }
        self.layout = plan_layout(template, len(dataset))
        if others := [name for name, column in template.items() if column is None]:
            indices = np.linspace(0, len(dataset) - 1, EXAMPLES).astype(int)
            self.record_bytes = len(pickled(dataset.read(indices, others))) / EXAMPLES

    def chunks(self, size: int) -> list[Indices]:
        is_crops = isinstance(self._dataset, Crops)
        return self._dataset.by_image() if is_crops else _split_indices(self.layout.samples, size)

    def store(self, writer: Writer, indices: Indices) -> None:
        writer.add_batch(indices, self._dataset.read(indices, list(self.layout.template)))


def _fill(
    source: _SampleSource | _BatchSource, workers: int, guard: Callable[[], None], file: int
) -> None:
    samples = source.layout.samples
    expected = source.layout.records_offset + math.ceil(samples * source.record_bytes)
    _check_memory(expected, expected)
    log.info("Preloading %s samples, about %s.", f"{samples:,}", free_memory.format_bytes(expected))
    chunks = source.chunks(min(max(CHUNK_BYTES * samples // expected, 1), CHUNK_SAMPLES))
    try:
        writer = Writer(file, source.layout, _check_memory)
        with Progress("preload", samples, "samples") as progress:

            def store(indices: Indices) -> None:
                guard()
                source.store(writer, indices)
                progress.advance(len(indices))

            for_each(store, chunks, workers)
        writer.finish()
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.ENOMEM):
            raise
        raise LonghaulError(
            f"{shared_memory.FOLDER} filled up while preloading. Enlarge it, or leave preload out."
        ) from None


def _check_memory(more: int, total: int) -> None:
    """Raise if `more` further bytes do not fit. `total` is the whole need so far, for the error."""
    in_cgroup, shared = free_memory.cgroup_memory_free(), shutil.disk_usage(shared_memory.FOLDER)
    limits = [
        (
            USABLE_FRACTION * free_memory.node_memory_free(),
            "this node's memory",
            "Use a larger node",
        ),
        (
            math.inf if in_cgroup is None else USABLE_FRACTION * in_cgroup,
            "the memory limit of this job or container",
            "Raise it (resources.mem_mb, sbatch --mem or docker run --memory)",
        ),
        (
            shared.free if shared.total else math.inf,
            str(shared_memory.FOLDER),
            "Enlarge it (docker run --shm-size)",
        ),
    ]
    for free, what, hint in limits:
        if more > free:
            raise LonghaulError(
                f"preload needs about {free_memory.format_bytes(total)}, but {what} has room for "
                f"{free_memory.format_bytes(free + total - more)}. {hint}, or leave preload out."
            )


def _split_indices(samples: int, size: int) -> list[Indices]:
    return np.array_split(np.arange(samples, dtype=np.int64), math.ceil(samples / size))


def _values(sample: Any) -> list[Any]:
    """Hash a sample's numbers and text. Other objects may differ from one read to the next."""
    plain = (each if isinstance(each, str) else as_numbers(each) for each in tree_leaves(sample))
    return [digest(each) for each in plain]


def _split_or_explain(layout: Layout, index: int, sample: Any) -> Any:
    try:
        return split_sample(layout.template, sample)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise LonghaulError(
            f"preload cannot keep sample {index} ({error}). Have the dataset give arrays, tensors "
            "or anything else that can be pickled."
        ) from None
