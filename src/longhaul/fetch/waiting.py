"""Waits for the network that end, with `Paused`, as soon as the job must stop."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from longhaul.pacing import Pace, Paused

T = TypeVar("T")

ASK_EVERY_S = 0.2


def sleep(seconds: float, pace: Pace) -> None:
    until_s = time.monotonic() + seconds
    while (left_s := until_s - time.monotonic()) > 0:
        if pace.must_stop():
            raise Paused
        time.sleep(min(left_s, ASK_EVERY_S))


def result_of(call: Callable[[], T], pace: Pace | None) -> T:
    """For a call that nothing can interrupt, such as a name's look-up: a stop leaves it behind."""
    if pace is None:
        return call()
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], ASK_EVERY_S).done:
        if pace.must_stop():
            raise Paused
    return future.result()


@contextmanager
def watching(pace: Pace, interrupt: Callable[[], None]) -> Iterator[None]:
    """Call `interrupt` from another thread, if the job must stop before this block ends."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(ASK_EVERY_S):
            if pace.must_stop():
                interrupt()
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
