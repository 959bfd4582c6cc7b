"""Detects a scan's invalid pixels and blank frames, which are then treated as missing data.

Reconstruction, training, inference, `predict` and ONNX export all use this one rule.
"""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longhaul.prepare.packed import PackedArray
from longhaul.schema import Settings

Mask = NDArray[np.bool_]

# The sentinel values that 16- and 32-bit detectors write for a gap, bad pixel or overflow. They are
# ranges because frames keep them when saved in a wider type, and float32 rounds the large ones up.
SENTINELS = ((2**16 - 2, 2**16 - 1), (2**31 - 2, 2**31), (2**32 - 2, 2**32))
# A frame with less than this fraction of the typical counts was taken with the beam off.
BLANK_FRACTION = 0.02
# With fewer frames, a pixel could stay constant by chance.
MIN_FRAMES = 16
# If more pixels than this are negative, they are noise around a subtracted background.
MAX_NEGATIVE_FRACTION = 1e-3
HOT_FACTOR = 200
MIN_SATURATION, MIN_SATURATED_PIXELS = 15, 8


class Detector(Settings):
    bad: PackedArray | None = None  # pixels that are missing in every frame
    saturation: float | None = None  # the lowest value that is not a valid count
    marks_by_sign: bool = False  # whether negative values mark bad pixels, as on a Pilatus
    counts: float = 0.0  # the total of a bright frame in the scan it was measured on

    @classmethod
    def measured(cls, frames: NDArray[Any], masked: Mask | None, saturation: float | None) -> Self:
        """Estimates the defects from some frames (n, rows, columns), and the file's metadata."""
        limits = [saturation, np.iinfo(frames.dtype).max if frames.dtype.kind in "iu" else None]
        saturation = min((float(limit) for limit in limits if limit), default=None)
        bad = np.zeros(frames.shape[1:], bool) if masked is None else masked
        valid = cls(saturation=saturation).valid(frames) & ~bad
        frames = np.where(valid, frames, 0)
        # Ignore constant pixels: a stuck hot pixel would make a blank frame look lit.
        changing = np.ptp(frames, axis=0) > 0
        totals = (frames.clip(min=0) * changing).sum(axis=(1, 2), dtype=np.float64)
        is_lit = totals >= BLANK_FRACTION * _bright_total(totals)
        frames, valid = frames[is_lit], valid[is_lit]
        if len(frames) >= MIN_FRAMES:
            bad = bad | ~valid.any(axis=0) | _stuck(frames)
            bad |= _dead((frames != 0).sum(axis=0), bad, len(frames)) | _hot(frames, bad)
        values = np.where(bad, 0, frames)
        return cls(
            bad=PackedArray.of(bad) if bad.any() else None,
            saturation=_clipping_level(values) or saturation,
            marks_by_sign=bool(np.mean(values < 0) <= MAX_NEGATIVE_FRACTION),
            counts=_bright_total(values.clip(min=0).sum(axis=(1, 2), dtype=np.float64)),
        )

    def valid(self, frames: NDArray[Any]) -> Mask:
        """Returns the valid pixels of raw frames (n, rows, columns), by value and position
        alone."""
        valid = np.ones(frames.shape, bool) if self.bad is None else ~self.bad.stacked(len(frames))
        low, high = float(frames.min()), float(frames.max())
        if not np.isfinite([low, high]).all():
            valid &= np.isfinite(frames)
            low, high = -np.inf, np.inf
        if self.marks_by_sign and low < 0:
            valid &= frames >= 0
        spans = [*SENTINELS, *([(self.saturation, np.inf)] if self.saturation else ())]
        for first, last in spans:
            if high >= first:
                valid &= (frames < np.float64(first)) | (frames > np.float64(last))
        return valid

    def screened(
        self, frames: NDArray[Any], masked: Mask | None = None
    ) -> tuple[NDArray[Any], Mask]:
        """Returns raw frames with missing pixels zeroed, and the valid mask.

        A blank frame has no valid pixels.
        """
        valid = self.valid(frames)
        if masked is not None:
            valid &= ~masked
        if not valid.all():
            frames = np.where(valid, frames, frames.dtype.type(0))
        positive = frames if self.marks_by_sign else frames.clip(min=0)
        blank = positive.sum(axis=(1, 2), dtype=np.float64) <= BLANK_FRACTION * self.counts
        if blank.any():
            valid[blank] = False
            frames = np.where(valid, frames, frames.dtype.type(0))
        return frames, valid

    def at_any_flux(self) -> Self:
        """Returns a copy for a scan of unknown flux, in which only all-zero frames are blank."""
        return self.model_copy(update={"counts": 0.0})


def _bright_total(totals: NDArray[np.float64]) -> float:
    """Returns a typical bright frame's total, robust to many blank frames or a few outliers."""
    lit = totals[totals > 0]
    return float(np.percentile(lit, 90, method="lower")) if len(lit) else 0.0


def _stuck(frames: NDArray[Any]) -> Mask:
    """Finds constant nonzero pixels. With shot noise, no working pixel is constant."""
    stuck = (np.ptp(frames, axis=0) == 0) & (frames[0] != 0)
    # A constant offset under the whole frame is not a defect.
    return np.asarray(stuck & (stuck.mean() < 0.25))


def _dead(lit_in: NDArray[np.int64], bad: Mask, frames: int) -> Mask:
    """Finds pixels that never count between ones that mostly do: gaps, dead pixels, beam stops."""
    silent, bright = (lit_in == 0) | bad, (lit_in >= max(frames / 2, MIN_FRAMES)) & ~bad
    dead = np.zeros(silent.shape, bool)
    # The second pass finds where two gaps cross.
    for _ in range(2):
        for lines, found, lit in ((silent, dead, bright), (silent.T, dead.T, bright.T)):
            between = _between(lines & ~found, lit | found)
            # A gap between modules runs right across the detector, through its dark parts too.
            found |= between | (lines.all(axis=0) & between.any(axis=0))
    return dead


def _between(silent: Mask, lit: Mask) -> Mask:
    """Finds the runs of silent pixels in each row that have a lit pixel at both ends."""

    def after_a_lit_one(silent: Mask, lit: Mask) -> Mask:
        last = np.maximum.accumulate(np.where(silent, 0, np.arange(silent.shape[1])), axis=1)
        return np.take_along_axis(lit, last, axis=1)

    backwards = after_a_lit_one(silent[:, ::-1], lit[:, ::-1])[:, ::-1]
    return silent & after_a_lit_one(silent, lit) & backwards


def _hot(frames: NDArray[Any], bad: Mask) -> Mask:
    """Finds hot pixels. A probe that fits its window cannot light one pixel and no neighbour."""
    mean = np.where(bad, 0, frames.mean(axis=0, dtype=np.float64))
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(mean, 1), (3, 3))
    second = np.sort(windows.reshape(*mean.shape, 9))[..., -2]
    return np.asarray(mean > HOT_FACTOR * np.maximum(second, 1))


def _clipping_level(values: NDArray[Any]) -> float | None:
    """Returns the maximum if it is far more common than the next value, which indicates
    clipping."""
    top = values.max(initial=0)
    if top < MIN_SATURATION:
        return None
    at_top, below = np.count_nonzero(values == top), values[values < top]
    at_next = np.count_nonzero(below == below.max()) if below.size else values.size
    return float(top) if at_top >= max(MIN_SATURATED_PIXELS, 3 * at_next) else None
