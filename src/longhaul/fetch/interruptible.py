"""Interruptible waits, which raise `Paused` as soon as the job is told to stop."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager
from typing import TypeVar

from longhaul.preemption import Paused, Preemption

T = TypeVar("T")

POLL_EVERY_S = 0.2


def sleep(seconds: float, preemption: Preemption) -> None:
    until_s = time.monotonic() + seconds
    while (left_s := until_s - time.monotonic()) > 0:
        if preemption.should_stop():
            raise Paused
        time.sleep(min(left_s, POLL_EVERY_S))


def call_interruptibly(call: Callable[[], T], preemption: Preemption | None) -> T:
    """Run a blocking call, such as a DNS lookup, in a thread that is abandoned on preemption."""
    if preemption is None:
        return call()
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    while not wait([future], POLL_EVERY_S).done:
        if preemption.should_stop():
            raise Paused
    return future.result()


@contextmanager
def on_preemption(preemption: Preemption, interrupt: Callable[[], None]) -> Iterator[None]:
    """Call `interrupt` from another thread if the job is told to stop during this block."""
    ended = threading.Event()

    def watch() -> None:
        while not ended.wait(POLL_EVERY_S):
            if preemption.should_stop():
                interrupt()
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        ended.set()
        watcher.join()
