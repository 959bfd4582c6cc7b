"""Runs a network on several batches at once, which keeps cores busier than sharing each batch."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch

# Each holds a batch's activations, and takes its turn at the GIL.
MAX_WORKERS = 4
# Enough for the workers to carry on while the caller saves.
BATCHES_AHEAD = 8

T = TypeVar("T")


def in_parallel(make: Callable[[slice], T], batches: Iterable[slice]) -> Generator[T, None, None]:
    """As `map`, in threads that share torch's. `make` must be thread-safe. Close it after use."""
    threads = torch.get_num_threads()
    workers = max(n for n in range(1, MAX_WORKERS + 1) if threads % n == 0)
    pool = ThreadPoolExecutor(workers, initializer=_use_threads, initargs=(threads // workers,))
    waiting: deque[Future[T]] = deque()
    try:
        for rows in batches:
            waiting.append(pool.submit(make, rows))
            if len(waiting) > BATCHES_AHEAD * workers:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)


def _use_threads(count: int) -> None:
    # A thread's first call takes the number that any thread has set last, so make that call now.
    torch.get_num_threads()
    torch.set_num_threads(count)
