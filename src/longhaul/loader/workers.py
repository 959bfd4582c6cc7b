"""Prefetches batches in worker threads or processes."""

import multiprocessing
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from longhaul.errors import LonghaulError
from longhaul.loader.draws import Draws
from longhaul.loader.reading import Reader, Task
from longhaul.shards.processes import init_worker_process, seed_global_generators

S = TypeVar("S")
T = TypeVar("T")

# The reader of this worker process, set by `_init_worker`.
_reader: Reader


def in_threads(
    work: Callable[[S], T], tasks: Iterable[S], threads: int, ahead: int
) -> Generator[T, None, None]:
    """Yield `work(task)` for each task in order, prefetching at most `ahead` results.

    An error is raised when its task's turn comes. If `ahead` is 0, no thread is started.
    """
    if ahead == 0:
        yield from map(work, tasks)
        return
    executor = ThreadPoolExecutor(threads, thread_name_prefix="longhaul-prefetch")
    try:
        yield from _in_order(executor, work, tasks, ahead)
    finally:
        # Do not wait: the garbage collector may run this while holding a lock that `work` needs.
        executor.shutdown(wait=False, cancel_futures=True)


def for_each(work: Callable[[S], None], tasks: Iterable[S], threads: int) -> None:
    """Run all tasks. After an error, start no more, wait for the running ones, and raise it."""
    if threads == 1:
        deque(map(work, tasks), 0)
        return
    with ThreadPoolExecutor(threads) as executor:
        deque(_in_order(executor, work, tasks, 2 * threads), 0)


class WorkerPool:
    """Worker processes that start lazily, and live until `close` or their parent's exit."""

    def __init__(self, reader: Reader, count: int, start_method: str) -> None:
        if start_method not in (known := multiprocessing.get_all_start_methods()):
            raise LonghaulError(
                f"start_method is {start_method!r}. Use one of: {', '.join(known)}."
            )
        self._reader, self._count, self._start_method = reader, count, start_method
        self._pool: ProcessPoolExecutor | None = None

    def run(self, tasks: Iterable[Task], ahead: int) -> Generator[list[Any], None, None]:
        if self._pool is None:
            context = multiprocessing.get_context(self._start_method)
            self._pool = ProcessPoolExecutor(self._count, context, _init_worker, (self._reader,))
        try:
            yield from _in_order(self._pool, _run_task, tasks, ahead)
        except BrokenProcessPool as error:
            self.close()
            raise LonghaulError(
                "A worker process of the loader has died. If it ran out of memory, lower workers "
                "or prefetch. Under spawn, start the loop below `if __name__ == '__main__':`."
            ) from error

    def close(self) -> None:
        if pool := self._pool:
            self._pool = None
            pool.shutdown(cancel_futures=True)


def _in_order(
    executor: Executor, work: Callable[[S], T], tasks: Iterable[S], ahead: int
) -> Generator[T, None, None]:
    pending: deque[Future[T]] = deque()
    try:
        for task in tasks:
            pending.append(executor.submit(work, task))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        for future in pending:
            future.cancel()


def _init_worker(reader: Reader) -> None:
    global _reader
    _reader = reader
    init_worker_process()


def _run_task(task: Task) -> list[Any]:
    draws = Draws(_reader.seed, task.epoch, task.batches[0][:1])
    seed_global_generators(int(draws.integers("global generators", 2**32).sum()))
    return _reader(task)
