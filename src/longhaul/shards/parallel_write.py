"""Splits samples into shards, and writes the shards in parallel."""

import itertools
import math
import multiprocessing
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards.codecs import Compression, Level, choose_codecs
from longhaul.shards.format import Field, Shard
from longhaul.shards.layout import Layout, inspect
from longhaul.shards.options import Advance, even_bounds, progress_callback
from longhaul.shards.processes import init_worker_process, seed_global_generators
from longhaul.shards.samples import BATCH_BYTES, PackedBatch, Schema
from longhaul.shards.sources import Indexable
from longhaul.shards.writer import store

DEFAULT_SHARD_BYTES = 256 * 2**20
POLL_EVERY_S = 0.1

WrittenShard = tuple[Shard, Layout]


@dataclass(frozen=True)
class WritePlan:
    """The settings of one `write` call."""

    schema: Schema
    stem: str  # the start of each shard's file name
    shards: int | None
    shard_bytes: int | None
    processes: int
    compression: Compression
    level: Level
    progress: bool
    sample_bytes: float = 0  # the mean; set by `with_inferred_fields`

    @property
    def folder(self) -> Path:
        return self.schema.folder

    def with_inferred_fields(self, samples: Iterator[Any]) -> tuple["WritePlan", list[Any]]:
        """Return a plan with all fields inferred, and the samples consumed to infer them."""
        schema, seen = self.schema.infer(samples)
        choose_codecs(self.folder, schema.fields, self.compression, self.level)
        size = sum(batch.bytes for batch in schema.batches(seen))
        return replace(self, schema=schema, sample_bytes=size / max(len(seen), 1)), seen

    def bounds(self, samples: int) -> list[int]:
        by_size = (self.shard_bytes or DEFAULT_SHARD_BYTES) / max(self.sample_bytes, 1)
        count = math.ceil(samples / max(int(by_size), 1))
        fewest = 1 if self.shard_bytes else self.processes
        return even_bounds(samples, self.shards or max(count, fewest))

    def store(self, number: int, batches: Iterable[PackedBatch], samples: int) -> WrittenShard:
        path, fields = self.folder / f"{self.stem}-{number:05}.h5", self.schema.fields
        codecs = choose_codecs(self.folder, fields, self.compression, self.level)
        shard = store(path, batches, samples, fields, codecs)
        return shard, inspect(path, shard)[1]

    def store_range(
        self, source: Indexable, number: int, start: int, stop: int, advance: Advance
    ) -> WrittenShard:
        at_once = max(int(BATCH_BYTES / max(self.sample_bytes, 16)), 1)
        batches = source.batches(self.schema, start, stop, at_once)
        return self.store(number, _with_progress(batches, advance), stop - start)


def write_shards(
    plan: WritePlan, source: Indexable | Iterator[Any]
) -> tuple[dict[str, Field], list[WrittenShard]]:
    """Write all samples, or one empty shard if there are none. Return the fields and shards."""
    if not isinstance(source, Indexable):
        plan, written = _from_iterator(plan, source)
    elif plan.processes > 1 and source.count > 1:
        plan, written = _in_processes(plan, source)
    else:
        plan, _ = plan.with_inferred_fields(source.samples(0, source.count))
        spans = enumerate(itertools.pairwise(plan.bounds(source.count)))
        with progress_callback(plan.folder, source.count, plan.progress) as advance:
            written = [plan.store_range(source, n, a, b, advance) for n, (a, b) in spans]
    return dict(plan.schema.fields), written or [plan.store(0, [], 0)]


def _with_progress(batches: Iterable[PackedBatch], advance: Advance) -> Iterator[PackedBatch]:
    for batch in batches:
        advance(batch.samples)
        yield batch


def _from_iterator(plan: WritePlan, samples: Iterator[Any]) -> tuple[WritePlan, list[WrittenShard]]:
    """Read the iterator here and write in threads, as compressing and hashing release the GIL."""
    if plan.shards:
        raise LonghaulError(
            f"{plan.folder}: an iterator's samples cannot be counted into {plan.shards} shards. "
            "Give shard_bytes, or a dataset that can be indexed."
        )
    plan, seen = plan.with_inferred_fields(samples)
    samples, first = itertools.chain(iter(seen), samples), 0
    del seen
    jobs: list[futures.Future[WrittenShard]] = []
    with (
        progress_callback(plan.folder, None, plan.progress) as advance,
        futures.ThreadPoolExecutor(plan.processes) as threads,
    ):
        while True:
            packed = plan.schema.batches(samples, first, plan.shard_bytes or DEFAULT_SHARD_BYTES)
            buffered = deque(_with_progress(packed, advance))
            if not buffered:
                return plan, [job.result() for job in jobs]
            if len(jobs) >= plan.processes:
                jobs[-plan.processes].result()
            count = sum(batch.samples for batch in buffered)
            jobs.append(threads.submit(plan.store, len(jobs), _drain(buffered), count))
            first += count


def _drain(batches: deque[PackedBatch]) -> Iterator[PackedBatch]:
    while batches:
        yield batches.popleft()


def _in_processes(plan: WritePlan, source: Indexable) -> tuple[WritePlan, list[WrittenShard]]:
    context = multiprocessing.get_context()
    # Lock-free, since a killed worker would never release a lock. Shard n counts its progress in
    # done[n % 4096].
    done, stop = context.RawArray("q", 4096), context.RawValue("b")
    workers = min(plan.processes, plan.shards or source.count)
    # Drawn from NumPy's global generator, so the caller's seed applies and each write differs.
    seed = int(np.random.randint(2**32, dtype=np.uint32))
    with futures.ProcessPoolExecutor(workers, context, _init_worker, (source, done, stop)) as pool:
        try:
            # Infer in a worker, so that forks do not share a file that the dataset opens lazily.
            plan = pool.submit(_infer_fields, plan).result()
            spans = enumerate(itertools.pairwise(plan.bounds(source.count)))
            jobs = [pool.submit(_store_range, plan, n, a, b, seed + n) for n, (a, b) in spans]
            with progress_callback(plan.folder, source.count, plan.progress) as advance:
                waiting, shown = set(jobs), 0
                while waiting:
                    finished, waiting = futures.wait(waiting, POLL_EVERY_S, futures.FIRST_EXCEPTION)
                    for job in finished:
                        job.result()
                    total = sum(done)
                    advance(total - shown)
                    shown = total
            return plan, [job.result() for job in jobs]
        except BrokenProcessPool as error:
            raise LonghaulError(
                f"{plan.folder}: a writing process died, and nothing was added. It may have run "
                'out of memory, or the script may lack `if __name__ == "__main__":`. '
                "Try processes=1 to see more."
            ) from error
        finally:
            stop.value = 1
            pool.shutdown(cancel_futures=True)


_worker: dict[str, Any] = {}


def _init_worker(source: Indexable, done: Any, stop: Any) -> None:
    _worker.update(source=source, done=done, stop=stop)
    init_worker_process()


def _infer_fields(plan: WritePlan) -> WritePlan:
    source: Indexable = _worker["source"]
    return plan.with_inferred_fields(source.samples(0, source.count))[0]


def _store_range(plan: WritePlan, number: int, start: int, stop: int, seed: int) -> WrittenShard:
    seed_global_generators(seed)

    def advance(samples: int) -> None:
        if _worker["stop"].value:
            raise futures.CancelledError
        _worker["done"][number % len(_worker["done"])] += samples

    return plan.store_range(_worker["source"], number, start, stop, advance)
