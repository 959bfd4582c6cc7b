"""Which of a rocking curve's counts were measured. Volumes are (frame, row, column).

A voxel that was not measured is NaN.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Volume = NDArray[np.float32]

# Where this many voxels share the largest value, and it is this high, the detector was saturated.
SATURATED_VOXELS, LEAST_SATURATION = 3, 255
# A fringe spans two pixels or more, so no true count is so far above all that surround it.
HOT_FACTOR, HOT_COUNTS = 30, 100
NEIGHBOURS = [(down, across) for down in (-1, 0, 1) for across in (-1, 0, 1) if down or across]
# A pixel that counts photons sees no more than this in the dark.
MOST_DARK_COUNTS = 1
# For a detector that has an offset: in median absolute deviations of the dark field.
DARK_DEVIATIONS = 15
# A pixel whose response differs from the median by more than this factor is beyond correction.
RESPONSE_FACTOR = 3


def without_gaps(raw: NDArray[Any]) -> Volume:
    """NaN in place of what is negative or infinite, and of frames, rows or columns of zeros."""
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
    """Without gaps, and without pixels that have overflowed, or are saturated or hot."""
    counts = without_gaps(raw)
    if raw.dtype.kind in "iu":
        # An Eiger marks gaps with the largest value, and bad pixels with the one below.
        counts[raw >= np.iinfo(raw.dtype).max - 1] = np.nan
    _clear_hot_pixels(counts)
    # Markers that were saved as floats may lie above the level of saturation.
    for _ in range(2):
        largest = np.fmax.reduce(counts, axis=None)
        highest = counts == largest
        if not largest >= LEAST_SATURATION or highest.sum() < SATURATED_VOXELS:
            break
        counts[highest] = np.nan
    # A frame may have held nothing but markers.
    return without_gaps(counts)


def _clear_hot_pixels(counts: Volume) -> None:
    for frame in counts:
        rows, columns = np.nonzero(frame > HOT_COUNTS)
        padded = np.pad(frame, 1, constant_values=np.nan)
        around = [padded[rows + 1 + down, columns + 1 + across] for down, across in NEIGHBOURS]
        is_hot = frame[rows, columns] > HOT_COUNTS + HOT_FACTOR * np.fmax.reduce(around)
        frame[rows[is_hot], columns[is_hot]] = np.nan


def dark_offset(dark: NDArray[Any]) -> Volume:
    """What to subtract from each pixel, or NaN for a bad one."""
    if np.isin(dark, (0, 1)).all():  # a mask
        return np.where(dark, np.float32(np.nan), np.float32(0))
    dark = np.where(np.isfinite(dark) & (dark >= 0), dark, np.inf).astype(np.float32)
    level = np.median(dark)
    if level <= MOST_DARK_COUNTS:
        return np.where(dark > MOST_DARK_COUNTS, np.float32(np.nan), np.float32(0))
    with np.errstate(invalid="ignore"):
        spread = np.maximum(np.median(np.abs(dark - level)), MOST_DARK_COUNTS)
    return np.where(dark <= level + DARK_DEVIATIONS * spread, dark, np.float32(np.nan))


def response(white: NDArray[Any]) -> Volume:
    """What to divide each pixel by, or NaN for a bad one."""
    works = np.isfinite(white) & (white > 0)
    share = (white / (np.median(white[works]) if works.any() else 1)).astype(np.float32)
    is_good = (share > 1 / RESPONSE_FACTOR) & (share < RESPONSE_FACTOR)
    return np.where(is_good, share, np.float32(np.nan))
