"""The interface through which long-running work learns of preemption and reports its progress."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

RECENT = 50


class Paused(Exception):
    """The work is saved but not finished. Running it again resumes it."""


class RankLostError(Exception):
    """A rank died or stopped responding. The saved work is intact, and a rerun resumes it."""


class Preemption:
    """Tells work when to stop. This base class never does; a job's watches time limits and signals.

    Work calls `begin` once, `should_stop` before each step, and `saved` after each save. When told
    to stop, it saves and raises `Paused`. All methods are thread-safe.
    """

    def begin(self, done: int, unit: str) -> None:
        """Report that this attempt starts with `done` units saved. `unit` is a plural noun."""

    def should_stop(self, needed_s: float = 0.0) -> bool:
        """Return whether to save and stop now. It is cheap to call.

        `needed_s` is how long one more step and the following save would take.
        """
        return False

    def saved(self, done: int) -> None:
        """Report that `done` units, including earlier attempts', would now survive a kill."""


class Durations:
    """The recent durations of one kind of work, for estimating `needed_s`."""

    def __init__(self) -> None:
        self._recent_s: deque[float] = deque([0.0], maxlen=RECENT)

    @property
    def slowest_s(self) -> float:
        return max(self._recent_s.copy())

    def add(self, seconds: float) -> None:
        self._recent_s.append(seconds)

    @contextmanager
    def timing(self) -> Iterator[None]:
        began_s = time.monotonic()
        yield
        self.add(time.monotonic() - began_s)
