"""All that long work knows of allocations and signals: should I stop now, and how far am I?"""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

RECENT = 50


class Paused(Exception):
    """The work has been saved and is not finished. Running it again carries on."""


class RankLostError(Exception):
    """A rank has died or gone silent. The work is sound, and running it again carries on."""


class Pace:
    """This one never asks for a stop. A job's own watches its allocation's clock and signals.

    Work calls `begin` once, asks `must_stop` before each piece, and calls `kept` after each save.
    Told to stop, it saves and raises `Paused`. Any thread may call any of these.
    """

    def begin(self, done: int, unit: str) -> None:
        """This attempt starts with `done` units stored. `unit` is a plural noun."""

    def must_stop(self, needed_s: float = 0.0) -> bool:
        """`needed_s` is how long it would take to do one more piece and then save. It is cheap."""
        return False

    def kept(self, done: int) -> None:
        """That many units, earlier attempts' included, would now outlast a kill."""


class Durations:
    """How long one kind of work has taken lately."""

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
