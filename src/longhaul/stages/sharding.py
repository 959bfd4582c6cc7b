"""Writes parts as shards in parallel, with their manifest, for the prepare and shard stages."""

import logging
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from longhaul.job import Job
from longhaul.preemption import Durations, Paused
from longhaul.prepare.parts import Part, fields_of
from longhaul.prepare.samples import IDENTITY, Batch
from longhaul.progress import Progress
from longhaul.shards import Shard, write_manifest, write_shard
from longhaul.shards.codecs import choose_codecs
from longhaul.shards.samples import Schema
from longhaul.shards.writer import store
from longhaul.stages.forks import ShouldStop, forked
from longhaul.store.parts import PartPool

log = logging.getLogger(__name__)


def write_parts(
    job: Job, parts: Sequence[Part], compression: str | None = None, level: int | None = None
) -> tuple[list[Shard], int]:
    """Writes or links each part into the job's folder.

    Returns the shards, and how many were new.
    """
    pool, made, durations = PartPool(job.cache.parts), [], Durations()
    is_cached = [pool.record(part.key) is not None for part in parts]
    done = sum(is_cached)
    job.preemption.begin(done, "parts")
    progress_lock = threading.Lock()
    paths = [job.folder.path / f"shard-{number:05d}.h5" for number in range(len(parts))]

    def write(number: int, should_stop: ShouldStop) -> Shard:
        return _write_part(job, parts[number], paths[number], should_stop, compression, level)

    def obtain(number: int) -> Shard:
        nonlocal done
        part, path = parts[number], paths[number]
        count = part.stop - part.start
        if job.preemption.should_stop(0 if is_cached[number] else durations.slowest_s):
            raise Paused

        def make() -> dict[str, object]:
            made.append(number)
            with durations.timing():
                return asdict(write_in_worker(number))

        shard = replace(Shard(**pool.obtain(part.key, path, make)), file=path.name)
        if not is_cached[number]:
            with progress_lock:
                done += 1
                job.preemption.saved(done)
        bar.advance(count)
        return shard

    label = f"{job.description.stage} {job.description.name}"
    # Missing parts go first, so that only the last attempt spends time linking the others.
    order = sorted(range(len(parts)), key=is_cached.__getitem__)
    # One BLAS thread per worker keeps results bit-identical for any number of workers.
    with (
        threadpool_limits(1),
        forked(
            write, min(job.threads, len(parts) - done), job.preemption.should_stop
        ) as write_in_worker,
        Progress(label, sum(part.stop - part.start for part in parts), "samples") as bar,
        ThreadPoolExecutor(job.threads) as workers,
    ):
        shards = dict(zip(order, workers.map(obtain, order), strict=True))
    noun = "part" if len(made) == 1 else "parts"
    log.info("%d %s made, %d reused.", len(made), noun, len(parts) - len(made))
    return [shards[number] for number in range(len(parts))], len(made)


def _write_part(
    job: Job,
    part: Part,
    path: Path,
    should_stop: ShouldStop,
    compression: str | None,
    level: int | None,
) -> Shard:
    batches, count, fields = _until_stopped(part, should_stop), part.stop - part.start, part.fields
    guard = partial(job.guard, part.reads)
    if fields is None:
        first = next(batches)
        batches, fields = chain([first], batches), fields_of(first)
        del first  # A batch may be large.
    if all(field.kind == "dense" for field in fields.values()):
        return write_shard(path, batches, count, compression=compression, level=level, guard=guard)
    samples = (
        {name: batch[name][row] for name in fields}
        for batch in batches
        for row in range(len(batch[IDENTITY]))
    )
    packed = Schema(path, (), fields, complete=True).batches(samples)
    codecs = choose_codecs(path, fields, compression, level)
    return store(path, packed, count, fields, codecs, guard)


def _until_stopped(part: Part, should_stop: ShouldStop) -> Iterator[Batch]:
    """Yields a part's batches. A started part is abandoned only when no time at all is left."""
    left = len(range(part.start, part.stop, part.batch_size))
    for batch in part.batches():
        yield batch
        left -= 1
        if left and should_stop():
            raise Paused


def index_shards(
    job: Job,
    shards: Sequence[Shard],
    attributes: Mapping[str, Any],
    splits: Mapping[str, NDArray[Any]] | None = None,
) -> dict[Path, str | None]:
    """Writes the manifest in the job's folder. Returns all the dataset's files, as outputs."""
    folder = job.folder.path
    index = write_manifest(folder, shards, splits=splits, attributes=attributes, guard=job.guard)
    return {folder / shard.file: shard.sha256 for shard in shards} | dict.fromkeys(index)
