"""Finds the invalid voxels of a rocking curve, and sets them to NaN.

Volumes are (frame, row, column).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Volume = NDArray[np.float32]

# If this many voxels share the maximum, and it is at least this high, the detector saturated.
SATURATED_VOXELS, MIN_SATURATION = 3, 255
# A fringe spans two pixels or more, so no true count is this far above all its neighbours.
HOT_FACTOR, HOT_COUNTS = 30, 100
NEIGHBOURS = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]
# A photon-counting pixel sees no more than this in the dark.
MAX_DARK_COUNTS = 1
# The hot pixel threshold for a detector with an offset, in the dark field's median absolute
# deviations.
DARK_DEVIATIONS = 15
# A pixel whose response differs from the median by more than this factor cannot be corrected.
RESPONSE_FACTOR = 3


def without_gaps(raw: NDArray[Any]) -> Volume:
    """Returns float32, with NaN for negative or infinite values and all-zero frames, rows or
    columns."""
    with np.errstate(over="ignore"):
        values = raw.astype(np.float32)
    values[~(np.isfinite(values) & (values >= 0))] = np.nan
    lit = values > 0
    pixels = np.asarray(lit.any(axis=0))
    values[~lit.any(axis=(1, 2))] = np.nan
    values[:, ~pixels.any(axis=1)] = np.nan
    values[:, :, ~pixels.any(axis=0)] = np.nan
    return values


def measured_counts(raw: NDArray[Any]) -> Volume:
    """Returns counts with NaN for gaps, and for overflowed, saturated or hot pixels."""
    counts = without_gaps(raw)
    if raw.dtype.kind in "iu":
        # An Eiger marks gaps with the largest value, and bad pixels with the one below.
        counts[raw >= np.iinfo(raw.dtype).max - 1] = np.nan
    _clear_hot_pixels(counts)
    # Sentinel values saved as floats may lie above the saturation level, so check twice.
    for _ in range(2):
        largest = np.fmax.reduce(counts, axis=None)
        highest = counts == largest
        if not largest >= MIN_SATURATION or highest.sum() < SATURATED_VOXELS:
            break
        counts[highest] = np.nan
    # A frame may have held only sentinel values.
    return without_gaps(counts)


def _clear_hot_pixels(counts: Volume) -> None:
    for frame in counts:
        rows, columns = np.nonzero(frame > HOT_COUNTS)
        padded = np.pad(frame, 1, constant_values=np.nan)
        around = [padded[rows + 1 + down, columns + 1 + across] for down, across in NEIGHBOURS]
        is_hot = frame[rows, columns] > HOT_COUNTS + HOT_FACTOR * np.fmax.reduce(around)
        frame[rows[is_hot], columns[is_hot]] = np.nan


def dark_offset(dark: NDArray[Any]) -> Volume:
    """Returns the offset to subtract from each pixel, or NaN for a bad one."""
    if np.isin(dark, (0, 1)).all():  # a mask
        return np.where(dark, np.float32(np.nan), np.float32(0))
    dark = np.where(np.isfinite(dark) & (dark >= 0), dark, np.inf).astype(np.float32)
    level = np.median(dark)
    if level <= MAX_DARK_COUNTS:
        return np.where(dark > MAX_DARK_COUNTS, np.float32(np.nan), np.float32(0))
    with np.errstate(invalid="ignore"):
        spread = np.maximum(np.median(np.abs(dark - level)), MAX_DARK_COUNTS)
    return np.where(dark <= level + DARK_DEVIATIONS * spread, dark, np.float32(np.nan))


def response(white: NDArray[Any]) -> Volume:
    """Returns the flat-field response to divide each pixel by, or NaN for a bad one."""
    works = np.isfinite(white) & (white > 0)
    relative = (white / (np.median(white[works]) if works.any() else 1)).astype(np.float32)
    is_good = (relative > 1 / RESPONSE_FACTOR) & (relative < RESPONSE_FACTOR)
    return np.where(is_good, relative, np.float32(np.nan))
