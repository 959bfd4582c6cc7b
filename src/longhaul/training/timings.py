"""Estimates how long one more step and a checkpoint take, to stop in time before preemption."""

import statistics
from collections import deque

from longhaul.preemption import RECENT

KINDS = ("step", "validation", "save")


class Timings:
    def __init__(self) -> None:
        self._recent_s = {kind: deque[float](maxlen=RECENT) for kind in KINDS}

    def add(self, kind: str, seconds: float) -> None:
        self._recent_s[kind].append(seconds)

    @property
    def needed_s(self) -> float:
        step_s, validation_s, save_s = (max(self._recent_s[kind], default=0.0) for kind in KINDS)
        return max(step_s, validation_s) + save_s

    def typical(self) -> dict[str, float]:
        """Medians for the next allocation. With maxima, one stall could stop it from starting."""
        return {kind: statistics.median_low(s) for kind, s in self._recent_s.items() if s}
