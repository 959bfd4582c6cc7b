"""Forked worker processes, for work of many short NumPy calls in which threads contend for the
GIL."""

import fcntl
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from longhaul.errors import LonghaulError

POLL_S = 0.05
# Libraries that use threads or a GPU are not fork-safe.
NOT_FORK_SAFE = ("torch", "jax", "tensorflow", "cupy", "numba")

T = TypeVar("T")
ShouldStop = Callable[[], bool]


@contextmanager
def forked(
    work: Callable[[int, ShouldStop], T], count: int, should_stop: ShouldStop
) -> Iterator[Callable[[int], T]]:
    """Yields `do(number)`, which any thread may call. Enter this before those threads start.

    `do` runs `work` in one of `count` forked workers, or in the calling thread if forking would be
    useless or unsafe. The workers exit when this process does.
    """
    if count < 2 or not _can_fork():
        yield lambda number: work(number, should_stop)
        return
    context = multiprocessing.get_context("fork")
    stop = context.RawValue("b")

    def in_worker(number: int) -> T:
        return work(number, lambda: bool(stop.value))

    def do(number: int) -> T:
        try:
            result = pool.submit(_do, number)
            while wait([result], POLL_S).not_done:
                stop.value = stop.value or should_stop()
            value: T = result.result()
        except BrokenProcessPool:
            # The pool would wait forever, since a job's SIGTERM handler only sets a flag.
            for worker in workers:
                worker.kill()
            raise LonghaulError(
                "A worker died, perhaps for lack of memory. Raise resources.mem_mb or lower "
                "resources.threads, and run the same command: it carries on."
            ) from None
        return value

    with ProcessPoolExecutor(count, context, _init_worker, (in_worker,)) as pool:
        others = set(multiprocessing.active_children())
        pool.submit(int).result()  # forks all the workers
        workers = set(multiprocessing.active_children()) - others
        try:
            yield do
        finally:
            stop.value = True


def _can_fork() -> bool:
    return (
        sys.platform == "linux"
        and not any(name in sys.modules for name in NOT_FORK_SAFE)
        and all(each.daemon or each is threading.current_thread() for each in threading.enumerate())
    )


_work: list[Callable[[int], Any]] = []


def _init_worker(work: Callable[[int], Any]) -> None:
    _work.append(work)
    _reopen_inherited_files()
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _reopen_inherited_files() -> None:
    """Reopens inherited read-only files, since forked processes share each file's offset."""
    for link in list(Path("/proc/self/fd").iterdir()):
        number = int(link.name)
        with suppress(OSError):
            if link.is_file() and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                with link.open("rb", buffering=0) as reopened:
                    reopened.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(reopened.fileno(), number, inheritable=False)


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do(number: int) -> Any:
    return _work[0](number)
