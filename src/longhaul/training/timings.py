"""Knowing how long one more step and a save would take, from an allocation's first step on."""

import statistics
from collections import deque

from longhaul.pacing import RECENT


class Timings:
    def __init__(self) -> None:
        self._recent_s = {kind: deque[float](maxlen=RECENT) for kind in ("step", "check", "save")}

    def add(self, kind: str, seconds: float) -> None:
        self._recent_s[kind].append(seconds)

    @property
    def needed_s(self) -> float:
        slowest_s = {kind: max(times_s, default=0.0) for kind, times_s in self._recent_s.items()}
        return max(slowest_s["step"], slowest_s["check"]) + slowest_s["save"]

    def typical(self) -> dict[str, float]:
        """For the next allocation. The slowest would let one stall bar it from its first step."""
        return {kind: statistics.median_low(s) for kind, s in self._recent_s.items() if s}
