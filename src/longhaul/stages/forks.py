"""Workers for work that is many short NumPy calls, on which threads queue for the interpreter."""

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
# A library that has its own threads, or a GPU, does not outlive a fork.
UNFORKABLE = ("torch", "jax", "tensorflow", "cupy", "numba")

T = TypeVar("T")
MustStop = Callable[[], bool]


@contextmanager
def forked(
    work: Callable[[int, MustStop], T], count: int, must_stop: MustStop
) -> Iterator[Callable[[int], T]]:
    """Gives `do(number)`, which any thread may call. Enter this before those threads start.

    It runs `work` in one of `count` copies of this process, or in the calling thread where copies
    would not help or not be safe. The copies end when this process does.
    """
    if count < 2 or not _can_fork():
        yield lambda number: work(number, must_stop)
        return
    context = multiprocessing.get_context("fork")
    stop = context.RawValue("b")

    def there(number: int) -> T:
        return work(number, lambda: bool(stop.value))

    def do(number: int) -> T:
        try:
            result = pool.submit(_do, number)
            while wait([result], POLL_S).not_done:
                stop.value = stop.value or must_stop()
            value: T = result.result()
        except BrokenProcessPool:
            # The pool would wait for ever: its SIGTERM only sets a job's flag.
            for copy in copies:
                copy.kill()
            raise LonghaulError(
                "A worker died, perhaps for lack of memory. Raise resources.mem_mb or lower "
                "resources.threads, and run the same command: it carries on."
            ) from None
        return value

    with ProcessPoolExecutor(count, context, _start, (there,)) as pool:
        others = set(multiprocessing.active_children())
        pool.submit(int).result()  # which forks them all
        copies = set(multiprocessing.active_children()) - others
        try:
            yield do
        finally:
            stop.value = True


def _can_fork() -> bool:
    return (
        sys.platform == "linux"
        and not any(name in sys.modules for name in UNFORKABLE)
        and all(each.daemon or each is threading.current_thread() for each in threading.enumerate())
    )


_work: list[Callable[[int], Any]] = []


def _start(work: Callable[[int], Any]) -> None:
    _work.append(work)
    _own_places_in_files()
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _own_places_in_files() -> None:
    """An inherited file has one position for all copies, so that a seek would move the others."""
    for link in list(Path("/proc/self/fd").iterdir()):
        number = int(link.name)
        with suppress(OSError):
            if link.is_file() and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                with link.open("rb", buffering=0) as own:
                    own.seek(os.lseek(number, 0, os.SEEK_CUR))
                    os.dup2(own.fileno(), number, inheritable=False)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _do(number: int) -> Any:
    return _work[0](number)
