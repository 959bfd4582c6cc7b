"""Working ahead of a consumer, on one background thread."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")


def prefetched(
    load: Callable[[int], T], steps: Iterable[int], ahead: int
) -> Generator[T, None, None]:
    """Yield `load(step)` for each step, with at most `ahead` more loaded or under way.

    An error is raised at its own step. With `ahead` at 0 there is no thread.
    """
    if ahead == 0:
        yield from map(load, steps)
        return
    executor = ThreadPoolExecutor(1, thread_name_prefix="longhaul-prefetch")
    pending: deque[Future[T]] = deque()
    try:
        for step in steps:
            pending.append(executor.submit(load, step))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # No waiting: the garbage collector may run this while holding a lock that `load` needs.
        executor.shutdown(wait=False, cancel_futures=True)
