"""Cutting samples into shards, and writing those side by side."""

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
from longhaul.shards.options import Advance, counting, even_bounds
from longhaul.shards.processes import become_a_worker, seed_global_generators
from longhaul.shards.samples import BATCH_BYTES, Packed, Schema
from longhaul.shards.sources import Indexable
from longhaul.shards.writer import store

DEFAULT_SHARD_BYTES = 256 * 2**20
POLL_EVERY_S = 0.1

Written = tuple[Shard, Layout]


@dataclass(frozen=True)
class Plan:
    schema: Schema
    stem: str  # of the shards' names
    shards: int | None
    shard_bytes: int | None
    processes: int
    compression: Compression
    level: Level
    progress: bool
    sample_bytes: float = 0  # on average, once surveyed

    @property
    def folder(self) -> Path:
        return self.schema.folder

    def surveyed(self, samples: Iterator[Any]) -> tuple["Plan", list[Any]]:
        """The plan with all fields known, and the samples that it took to know them."""
        schema, seen = self.schema.survey(samples)
        choose_codecs(self.folder, schema.fields, self.compression, self.level)
        size = sum(batch.bytes for batch in schema.batches(seen))
        return replace(self, schema=schema, sample_bytes=size / max(len(seen), 1)), seen

    def bounds(self, samples: int) -> list[int]:
        by_size = (self.shard_bytes or DEFAULT_SHARD_BYTES) / max(self.sample_bytes, 1)
        count = math.ceil(samples / max(int(by_size), 1))
        fewest = 1 if self.shard_bytes else self.processes
        return even_bounds(samples, self.shards or max(count, fewest))

    def store(self, number: int, batches: Iterable[Packed], samples: int) -> Written:
        path, fields = self.folder / f"{self.stem}-{number:05}.h5", self.schema.fields
        codecs = choose_codecs(self.folder, fields, self.compression, self.level)
        shard = store(path, batches, samples, fields, codecs)
        return shard, inspect(path, shard)[1]

    def store_range(
        self, source: Indexable, number: int, start: int, stop: int, advance: Advance
    ) -> Written:
        at_once = max(int(BATCH_BYTES / max(self.sample_bytes, 16)), 1)
        batches = source.batches(self.schema, start, stop, at_once)
        return self.store(number, _reported(batches, advance), stop - start)


def fill(plan: Plan, source: Indexable | Iterator[Any]) -> tuple[dict[str, Field], list[Written]]:
    """Write all samples, or an empty shard for none. Return their fields, and the shards."""
    if not isinstance(source, Indexable):
        plan, written = _from_iterator(plan, source)
    elif plan.processes > 1 and source.count > 1:
        plan, written = _in_processes(plan, source)
    else:
        plan, _ = plan.surveyed(source.samples(0, source.count))
        spans = enumerate(itertools.pairwise(plan.bounds(source.count)))
        with counting(plan.folder, source.count, plan.progress) as advance:
            written = [plan.store_range(source, n, a, b, advance) for n, (a, b) in spans]
    return dict(plan.schema.fields), written or [plan.store(0, [], 0)]


def _reported(batches: Iterable[Packed], advance: Advance) -> Iterator[Packed]:
    for batch in batches:
        advance(batch.samples)
        yield batch


def _from_iterator(plan: Plan, samples: Iterator[Any]) -> tuple[Plan, list[Written]]:
    """Only this process can read it. Compressing and hashing let go of the interpreter's lock."""
    if plan.shards:
        raise LonghaulError(
            f"{plan.folder}: an iterator's samples cannot be counted into {plan.shards} shards. "
            "Give shard_bytes, or a dataset that can be indexed."
        )
    plan, seen = plan.surveyed(samples)
    samples, first = itertools.chain(iter(seen), samples), 0
    del seen
    jobs: list[futures.Future[Written]] = []
    with (
        counting(plan.folder, None, plan.progress) as advance,
        futures.ThreadPoolExecutor(plan.processes) as threads,
    ):
        while True:
            packed = plan.schema.batches(samples, first, plan.shard_bytes or DEFAULT_SHARD_BYTES)
            held = deque(_reported(packed, advance))
            if not held:
                return plan, [job.result() for job in jobs]
            if len(jobs) >= plan.processes:
                jobs[-plan.processes].result()
            count = sum(batch.samples for batch in held)
            jobs.append(threads.submit(plan.store, len(jobs), _emptying(held), count))
            first += count


def _emptying(batches: deque[Packed]) -> Iterator[Packed]:
    while batches:
        yield batches.popleft()


def _in_processes(plan: Plan, source: Indexable) -> tuple[Plan, list[Written]]:
    context = multiprocessing.get_context()
    # No locks, which a killed worker could keep. A shard's slot is its number, wrapped around.
    done, stop = context.RawArray("q", 4096), context.RawValue("b")
    workers = min(plan.processes, plan.shards or source.count)
    # From the caller's generator, so that its seed counts and its next write differs.
    seed = int(np.random.randint(2**32, dtype=np.uint32))
    with futures.ProcessPoolExecutor(workers, context, _start, (source, done, stop)) as pool:
        try:
            # In a worker, so that no file that the dataset opens on first use is shared by a fork.
            plan = pool.submit(_survey, plan).result()
            spans = enumerate(itertools.pairwise(plan.bounds(source.count)))
            jobs = [pool.submit(_store_range, plan, n, a, b, seed + n) for n, (a, b) in spans]
            with counting(plan.folder, source.count, plan.progress) as advance:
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


def _start(source: Indexable, done: Any, stop: Any) -> None:
    _worker.update(source=source, done=done, stop=stop)
    become_a_worker()


def _survey(plan: Plan) -> Plan:
    source: Indexable = _worker["source"]
    return plan.surveyed(source.samples(0, source.count))[0]


def _store_range(plan: Plan, number: int, start: int, stop: int, seed: int) -> Written:
    seed_global_generators(seed)

    def advance(samples: int) -> None:
        if _worker["stop"].value:
            raise futures.CancelledError
        _worker["done"][number % len(_worker["done"])] += samples

    return plan.store_range(_worker["source"], number, start, stop, advance)
