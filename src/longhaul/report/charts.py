"""Computes the coordinates of the line charts that the page draws as SVG.

A page may hold hundreds, in a light or a dark theme, so matplotlib only chooses their ticks.
Drawing one with matplotlib takes over 40 times as long, and gives 8 times the bytes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from matplotlib.ticker import LogLocator, MaxNLocator

WIDTH, HEIGHT = 440, 270
LEFT, RIGHT, TOP, BOTTOM = 58, 426, 22, 228
MAX_POINTS = 400
# A line with at most this many points gets a marker at each.
FEW_POINTS = 20
# Values that span more than this factor get a logarithmic axis.
WIDE_SPAN = 20
LABEL_GAP = 20


@dataclass(frozen=True)
class Series:
    label: str  # empty to leave it out of the legend
    xs: Sequence[float]
    ys: Sequence[float]
    style: str  # its CSS classes


@dataclass(frozen=True)
class Line:
    label: str
    style: str
    path: str
    dots: list[tuple[float, float]]


@dataclass(frozen=True)
class Chart:
    x_label: str
    y_label: str
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]
    marks: list[tuple[float, str]]  # vertical lines; a label is empty where there is no room


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    is_log: bool = False

    def place(self, value: float) -> float:
        low, high, at = (math.log(v) if self.is_log else v for v in (self.low, self.high, value))
        return round(float(self.start + (at - low) / (high - low) * (self.end - self.start)), 1)

    def ticks(self, *, are_whole: bool = False) -> list[tuple[float, str]]:
        locator: LogLocator | MaxNLocator = MaxNLocator(7, steps=[1, 2, 5, 10], integer=are_whole)
        if self.is_log:
            is_short = self.high / self.low < 300
            locator = LogLocator(subs=(1, 2, 5) if is_short else (1,), numticks=8)
        slack = 1e-9 * (self.low if self.is_log else self.high - self.low)
        values = map(float, locator.tick_values(self.low, self.high))
        kept = [v for v in values if self.low - slack <= v <= self.high + slack]
        return [(self.place(v), f"{0 if abs(v) < slack else v:.6g}") for v in kept]


def line_chart(
    series: Sequence[Series],
    x_label: str,
    y_label: str,
    marks: Sequence[tuple[float, str]] = (),
    y_range: tuple[float, float] | None = None,
) -> Chart | None:
    """Lays out a chart whose x axis starts at 0. Drops non-finite points; None if none is left."""
    points = [_finite(each) for each in series]
    if not any(len(each) for each in points):
        return None
    xs, ys = np.concatenate(points).T
    x_axis = _Axis(min(xs.min(), 0), xs.max() if xs.max() > 0 else 1, LEFT, RIGHT)
    y_axis = _Axis(*y_range, BOTTOM, TOP) if y_range else _spanning(ys.min(), ys.max())
    lines = []
    for each, kept in zip(series, points, strict=True):
        placed = [(x_axis.place(x), y_axis.place(y)) for x, y in _downsampled(kept).tolist()]
        path = "M" + "L".join(f"{x:g} {y:g}" for x, y in placed)
        has_dots = len(placed) == 1 or (len(placed) <= FEW_POINTS and len(series) <= 2)
        lines += [Line(each.label, each.style, path, placed * has_dots)] if placed else []
    labelled, last = [], -math.inf
    for x, label in ((x_axis.place(x), label) for x, label in marks):
        labelled.append((x, label * (x - last >= LABEL_GAP)))
        last = x if labelled[-1][1] else last
    x_ticks = x_axis.ticks(are_whole=bool((xs % 1 == 0).all()))
    y_label += " (log scale)" * y_axis.is_log
    return Chart(x_label, y_label, x_ticks, y_axis.ticks(), lines, labelled)


def _finite(series: Series) -> np.ndarray:
    points = np.column_stack([series.xs, series.ys]).astype(np.float64)
    # Also drop values so large that their difference would overflow.
    return np.asarray(points[(np.abs(points) < 1e300).all(axis=1)])


def _downsampled(points: np.ndarray) -> np.ndarray:
    """Downsamples to the ends and each interval's minimum and maximum, so that spikes survive."""
    if len(points) <= MAX_POINTS:
        return points
    intervals = np.array_split(np.arange(len(points)), MAX_POINTS // 2)
    kept = {int(s[pick(points[s, 1])]) for s in intervals for pick in (np.argmin, np.argmax)}
    return points[sorted(kept | {0, len(points) - 1})]


def _spanning(low: float, high: float) -> _Axis:
    if low > 1e-300 and high > WIDE_SPAN * low:
        return _Axis(low / 1.2, high * 1.2, BOTTOM, TOP, is_log=True)
    padding = max(0.06 * (high - low), 1e-3 * abs(high)) or 1
    return _Axis(low - padding if low < 0 else max(low - padding, 0), high + padding, BOTTOM, TOP)
