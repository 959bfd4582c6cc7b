"""Finds positions far from the rest of their scan, as after an encoder glitch."""

import numpy as np
from numpy.typing import NDArray

# A gap must be wider than this many frames, and this many times the interquartile range.
GAP_FRAMES, GAP_SPREADS = 2, 4
# A larger fraction of the frames is a second region of the scan, and not outliers.
MAX_OUTLIER_FRACTION = 0.02


def find_outliers(positions: NDArray[np.float64], frame_px: int) -> NDArray[np.bool_]:
    """Flags positions (n, 2) that are not finite, or that a gap separates from the main group."""
    is_outlier = ~np.asarray(np.isfinite(positions).all(axis=1))
    known = positions[~is_outlier]
    if len(known) < 4:
        return is_outlier
    low, high = np.percentile(known, (25, 75), axis=0)
    gap = max(GAP_FRAMES * frame_px, GAP_SPREADS * (high - low).max())
    for axis in (0, 1):
        coordinates = np.sort(known[:, axis])
        groups = np.split(coordinates, np.flatnonzero(np.diff(coordinates) > gap) + 1)
        main = max(groups, key=len)
        is_outlier |= (positions[:, axis] < main[0]) | (positions[:, axis] > main[-1])
    return is_outlier


def find_unwritten(positions: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Flags the trailing run of identical positions that an aborted scan leaves."""
    is_last = (positions == positions[-1]).all(axis=1)
    run = np.logical_and.accumulate(is_last[::-1])[::-1]
    return np.asarray(run & (1 < run.sum() < len(run)))


def ends_in_zeros(positions: NDArray[np.float64]) -> bool:
    """Whether the scan ends on (0, 0) for more frames in a row than it spends anywhere else."""
    moves = np.flatnonzero((positions[1:] != positions[:-1]).any(axis=1)) + 1
    *earlier, last = np.diff(moves, prepend=0, append=len(positions)).tolist()
    return not positions[-1].any() and last > max(earlier, default=last)
