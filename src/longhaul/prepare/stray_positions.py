"""Positions that lie far from the rest of their scan, as after an encoder's glitch."""

import numpy as np
from numpy.typing import NDArray

# A gap is one that is wider than this many frames, and this many times the scan's middle half.
GAP_FRAMES, GAP_SPREADS = 2, 4
# More than this share of the frames is a second region of the scan.
MOST_STRAY_SHARE = 0.02


def apart_from_the_rest(positions: NDArray[np.float64], frame_px: int) -> NDArray[np.bool_]:
    """Of positions (n, 2): those that are no numbers, or that a gap cuts off from the most."""
    apart = ~np.asarray(np.isfinite(positions).all(axis=1))
    known = positions[~apart]
    if len(known) < 4:
        return apart
    low, high = np.percentile(known, (25, 75), axis=0)
    gap = max(GAP_FRAMES * frame_px, GAP_SPREADS * (high - low).max())
    for axis in (0, 1):
        places = np.sort(known[:, axis])
        groups = np.split(places, np.flatnonzero(np.diff(places) > gap) + 1)
        main = max(groups, key=len)
        apart |= (positions[:, axis] < main[0]) | (positions[:, axis] > main[-1])
    return apart


def never_written(positions: NDArray[np.float64]) -> NDArray[np.bool_]:
    """The run of equal positions at the end, which an aborted scan leaves."""
    is_last = (positions == positions[-1]).all(axis=1)
    run = np.logical_and.accumulate(is_last[::-1])[::-1]
    return np.asarray(run & (1 < run.sum() < len(run)))
