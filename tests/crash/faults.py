"""Draws faults at random from the injection points that an unbroken run has passed."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

CONTROLLER = "snakemake"
# Within a write, and then before each step that makes it last.
BOUNDARIES = ("write", "flush", "rename", "flush folder")
OTHER_MOMENTS = ("open", "link", "delete", "make folder", "exit")
# A job comes to these whatever its stage, so they would be drawn far more often than its own.
BOOKKEEPING = ("#", ".#", "#.claim", "allocations.json", "progress.json", ".progress.json.#")


class Point(NamedTuple):
    actor: str
    moment: str
    file: str | None  # None for any


@dataclass(frozen=True)
class Fault:
    point: Point
    nth: int
    effect: str  # job, controller or both, for a kill; or full
    share: float = 0.0  # of a file, that a kill within its writing leaves
    delay_s: float = 0.0
    hold: bool = False  # whether a job that outlives its controller stays until it is waited for
    errno: str | None = None  # with which the disk refuses all further changes
    everywhere: bool = False  # the project's own folder too
    room: int | None = None  # the bytes that the kernel allows in any one file


class InjectionPoints:
    def __init__(self, trace, kind_of_actor):
        self._counts, self._sizes = Counter(), {}
        for actor, moment, file, size in trace:
            self._counts[Point(actor, moment, file)] += 1
            if size is not None:
                self._sizes.setdefault((actor, file), []).append(size)
        self._by_kind = defaultdict(list)
        for point in sorted(self._counts):
            self._by_kind[kind_of_actor(point.actor)].append(point)

    def kill(self, random, kind, moments, *, delayed=False):
        point, nth = self._draw(random, kind, moments)
        effects = ["job"] * 3 + ["both"] + ["controller"] * (point.moment != "write")
        delay_s = random.uniform(0.001, 0.02) if delayed else 0
        effect, share, hold = random.choice(effects), random.random(), random.random() < 0.7
        return Fault(point, nth, effect, share, delay_s, hold)

    def kill_of_the_controller(self, random, moment):
        """Snakemake's own files have new names each time, so this is at any file."""
        count = sum(n for point, n in self._counts.items() if point[:2] == (CONTROLLER, moment))
        effect = random.choice(["controller", "both"])
        nth = random.randint(1, 2 * count)
        return Fault(Point(CONTROLLER, moment, None), nth, effect, random.random())

    def refusal(self, random, kind, moments):
        point, nth = self._draw(random, kind, moments)
        errno, everywhere = random.choice(["ENOSPC", "EDQUOT"]), random.random() < 0.5
        room = 0 if everywhere else None
        return Fault(point, nth, "full", errno=errno, everywhere=everywhere, room=room)

    def short_write(self, random, kind, ending=""):
        """The disk fills within a file whose name has that ending."""
        points = [s for s in self._by_kind[kind] if s.moment == "write" and s.file.endswith(ending)]
        point = _choice(random, points)
        sizes = self._sizes[point.actor, point.file]
        # The last bytes may wait in a buffer whose flush nobody checks.
        room = random.choice([int(min(sizes) * random.uniform(0.1, 0.99)), min(sizes) - 1])
        return Fault(
            point._replace(moment="begin"), random.randint(1, len(sizes)), "full", room=room
        )

    def _draw(self, random, kind, moments):
        point = _choice(random, [point for point in self._by_kind[kind] if point.moment in moments])
        return point, random.randint(1, self._counts[point])


def _choice(random, points):
    return random.choices(points, [1 if point.file in BOOKKEEPING else 4 for point in points])[0]
