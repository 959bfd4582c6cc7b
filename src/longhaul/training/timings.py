"""How long one more step and a save would take, known from an allocation's first step on."""

import statistics
from collections import deque

from longhaul.pacing import RECENT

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
        """For the next allocation. The slowest would let one stall bar it from its first step."""
        return {kind: statistics.median_low(s) for kind, s in self._recent_s.items() if s}
