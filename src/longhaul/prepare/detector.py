"""Which pixels and frames of a scan measured something. All others are missing data.

This is the one rule for reconstruction, training, inference, `predict` and ONNX.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longhaul.prepare.packed import PackedArray
from longhaul.schema import Settings

Mask = NDArray[np.bool_]

# What detectors of 16 and 32 bits write for a gap, a bad pixel or an overflow. Frames keep these
# when they are saved in a wider type, and float32 rounds the large ones up.
MARKERS = ((2**16 - 2, 2**16 - 1), (2**31 - 2, 2**31), (2**32 - 2, 2**32))
# A frame with less than this share of the usual counts was taken with the beam off.
BLANK_SHARE = 0.02
# It takes this many frames to tell a pixel that never changes from chance.
LEAST_FRAMES = 16
# Beyond this share of the pixels, negative values are the noise about a subtracted background.
MOST_MARKED_SHARE = 1e-3
HOT_FACTOR = 200
LEAST_SATURATION, LEAST_SATURATED = 15, 8


class Detector(Settings):
    bad: PackedArray | None = None  # pixels that are missing in every frame
    saturation: float | None = None  # the lowest value that is no count
    marks_by_sign: bool = False  # whether a negative value marks a pixel, as a Pilatus's does
    counts: float = 0.0  # in a bright frame of the scan that it was measured on

    @classmethod
    def measured(cls, frames: NDArray[Any], masked: Mask | None, saturation: float | None) -> Self:
        """From a sample (n, rows, columns) of a scan's frames, and what its file states."""
        limits = [saturation, np.iinfo(frames.dtype).max if frames.dtype.kind in "iu" else None]
        saturation = min((float(limit) for limit in limits if limit), default=None)
        bad = np.zeros(frames.shape[1:], bool) if masked is None else masked
        valid = cls(saturation=saturation).valid(frames) & ~bad
        frames = np.where(valid, frames, 0)
        # A marker of any value, such as a hot pixel that is stuck, would hide a blank frame.
        changing = np.ptp(frames, axis=0) > 0
        totals = (frames.clip(min=0) * changing).sum(axis=(1, 2), dtype=np.float64)
        is_lit = totals >= BLANK_SHARE * _bright(totals)
        frames, valid = frames[is_lit], valid[is_lit]
        if len(frames) >= LEAST_FRAMES:
            bad = bad | ~valid.any(axis=0) | _stuck(frames)
            bad |= _dead((frames != 0).sum(axis=0), bad, len(frames)) | _hot(frames, bad)
        values = np.where(bad, 0, frames)
        return cls(
            bad=PackedArray.of(bad) if bad.any() else None,
            saturation=_plateau(values) or saturation,
            marks_by_sign=bool(np.mean(values < 0) <= MOST_MARKED_SHARE),
            counts=_bright(values.clip(min=0).sum(axis=(1, 2), dtype=np.float64)),
        )

    def valid(self, frames: NDArray[Any]) -> Mask:
        """Of raw frames (n, rows, columns), by each pixel's own value and place."""
        valid = np.ones(frames.shape, bool) if self.bad is None else ~self.bad.stacked(len(frames))
        low, high = float(frames.min()), float(frames.max())
        if not np.isfinite([low, high]).all():
            valid &= np.isfinite(frames)
            low, high = -np.inf, np.inf
        if self.marks_by_sign and low < 0:
            valid &= frames >= 0
        spans = [*MARKERS, *([(self.saturation, np.inf)] if self.saturation else ())]
        for first, last in spans:
            if high >= first:
                valid &= (frames < np.float64(first)) | (frames > np.float64(last))
        return valid

    def screened(
        self, frames: NDArray[Any], masked: Mask | None = None
    ) -> tuple[NDArray[Any], Mask]:
        """Raw frames with 0 at their missing pixels, and which are valid. A blank one has none."""
        valid = self.valid(frames)
        if masked is not None:
            valid &= ~masked
        if not valid.all():
            frames = np.where(valid, frames, frames.dtype.type(0))
        positive = frames if self.marks_by_sign else frames.clip(min=0)
        blank = positive.sum(axis=(1, 2), dtype=np.float64) <= BLANK_SHARE * self.counts
        if blank.any():
            valid[blank] = False
            frames = np.where(valid, frames, frames.dtype.type(0))
        return frames, valid

    def at_any_flux(self) -> Self:
        """For frames of another scan, of which only an empty one is known to be blank."""
        return self.model_copy(update={"counts": 0.0})


def _bright(totals: NDArray[np.float64]) -> float:
    """A value that one frame has, and that neither many blank ones nor a few wild ones move."""
    lit = totals[totals > 0]
    return float(np.percentile(lit, 90, method="lower")) if len(lit) else 0.0


def _stuck(frames: NDArray[Any]) -> Mask:
    """With counting noise, no live pixel repeats itself in every frame."""
    stuck = (np.ptp(frames, axis=0) == 0) & (frames[0] != 0)
    # A pedestal under the whole frame is no fault.
    return np.asarray(stuck & (stuck.mean() < 0.25))


def _dead(lit_in: NDArray[np.int64], bad: Mask, frames: int) -> Mask:
    """Pixels that never count, between ones that mostly do: gaps, dead pixels and beam stops."""
    silent, bright = (lit_in == 0) | bad, (lit_in >= max(frames / 2, LEAST_FRAMES)) & ~bad
    dead = np.zeros(silent.shape, bool)
    # Twice, for where two gaps cross.
    for _ in range(2):
        for lines, found, lit in ((silent, dead, bright), (silent.T, dead.T, bright.T)):
            between = _between(lines & ~found, lit | found)
            # A gap between modules runs right across the detector, through its dark parts too.
            found |= between | (lines.all(axis=0) & between.any(axis=0))
    return dead


def _between(silent: Mask, lit: Mask) -> Mask:
    """The runs of silent pixels along each row that have a lit one at both ends."""

    def after_a_lit_one(silent: Mask, lit: Mask) -> Mask:
        last = np.maximum.accumulate(np.where(silent, 0, np.arange(silent.shape[1])), axis=1)
        return np.take_along_axis(lit, last, axis=1)

    backwards = after_a_lit_one(silent[:, ::-1], lit[:, ::-1])[:, ::-1]
    return silent & after_a_lit_one(silent, lit) & backwards


def _hot(frames: NDArray[Any], bad: Mask) -> Mask:
    """A probe that fits its window cannot light one pixel and leave its neighbours dark."""
    mean = np.where(bad, 0, frames.mean(axis=0, dtype=np.float64))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(mean, 1), (3, 3))
    second = np.sort(windows.reshape(*mean.shape, 9))[..., -2]
    return np.asarray(mean > HOT_FACTOR * np.maximum(second, 1))


def _plateau(values: NDArray[Any]) -> float | None:
    """The highest value, if it comes far more often than the next: counts were cut off there."""
    top = values.max(initial=0)
    if top < LEAST_SATURATION:
        return None
    at_top, below = np.count_nonzero(values == top), values[values < top]
    at_next = np.count_nonzero(below == below.max()) if below.size else values.size
    return float(top) if at_top >= max(LEAST_SATURATED, 3 * at_next) else None
