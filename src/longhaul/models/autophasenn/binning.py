"""Crops and bins a measured intensity, with NaN where it is missing, around its Bragg peak."""

import numpy as np
from numpy.typing import NDArray

from longhaul.models.autophasenn.detector import Volume
from longhaul.models.autophasenn.recipes import About, Size

# A peak's core is the voxels above this fraction of its height.
CORE = 0.1
# The crystal's size is estimated from this many voxels around the peak, on each axis.
SIZING_SIDE = 256
# The peak is damped over this fraction of each axis, so that the facets' fringes decide the size,
# and not a detector that undercounts where it is brightest.
DAMPED = 1 / 12
# The crystal ends where its autocorrelation falls below this fraction of the peak, or to this
# multiple of the level at the box's edge, whichever is higher.
MIN_CORRELATION, OVER_BACKGROUND = 0.01, 2.5
# After binning, the crystal spans at most this fraction of the box: three voxels per fringe.
MAX_SPAN = 1 / 3
# A bin is valid if at least this fraction of its voxels is.
MIN_VALID_FRACTION = 0.75


def peak_of(intensity: Volume, about: About) -> Size:
    if about == "middle":
        return tuple(side // 2 for side in intensity.shape)
    known = np.nan_to_num(intensity)
    peak = tuple(int(n) for n in np.unravel_index(known.argmax(), known.shape))
    if about == "brightest":
        if not np.isnan(intensity[tuple(slice(max(n - 1, 0), n + 2) for n in peak)]).any():
            return peak
        # The true peak may be among the missing voxels.
        known[known < CORE * known[peak]] = 0
    else:
        known = interpolate_gaps(intensity)
    profiles = [known.sum(others, np.float64) for others in ((1, 2), (0, 2), (0, 1))]
    return tuple(round(float(np.average(np.arange(len(each)), weights=each))) for each in profiles)


def binning_for(intensity: Volume, peak: Size, size: Size) -> Size:
    """Returns, for each axis, the largest binning factor that leaves three voxels per fringe.

    It is never larger than is needed for the whole axis to fit in `size`.
    """
    enough = [-(-have // want) for have, want in zip(intensity.shape, size, strict=True)]
    if max(enough) == 1:
        return (1, 1, 1)
    starts = [max(n - SIZING_SIDE // 2, 0) for n in peak]
    near = interpolate_gaps(intensity[tuple(slice(start, start + SIZING_SIDE) for start in starts)])
    z, y, x = (
        np.exp(-np.square((np.arange(side) + start - centre) / (DAMPED * side)) / 2).astype("f4")
        for side, start, centre in zip(near.shape, starts, peak, strict=True)
    )
    near *= (1 - z[:, None, None] * y[:, None] * x) / (near.max() or 1)
    correlation = np.abs(np.fft.rfftn(near))
    # A constant background adds only to the zero lag.
    correlation[0, 0, 0] = 0
    factors = []
    for side, others in zip(near.shape, ((1, 2), (0, 2), (0, 1)), strict=True):
        profile = correlation.max(axis=others)
        lags = np.minimum(np.arange(len(profile)), side - np.arange(len(profile)))
        background = np.median(profile[lags >= 3 * side // 8])
        level = max(MIN_CORRELATION * profile.max(), OVER_BACKGROUND * background)
        inside = lags[profile > level]
        factors.append(max(int(MAX_SPAN * side / (inside.max() + 1)), 1) if len(inside) else 1)
    return tuple(map(min, factors, enough))


def binned(intensity: Volume, peak: Size, factors: Size, size: Size) -> Volume:
    """Sums blocks, with the peak's block in the centre. Blocks outside the volume are NaN."""
    taken, placed, padding = [], [], []
    for centre, have, factor, want in zip(peak, intensity.shape, factors, size, strict=True):
        start = centre - factor // 2 - want // 2 * factor
        first, last = max(-start // factor, 0), min(-((start - have) // factor), want)
        low, high = start + first * factor, start + last * factor
        taken.append(slice(max(low, 0), min(high, have)))
        placed.append(slice(first, last))
        padding.append((max(-low, 0), max(high - have, 0)))
    kept = np.pad(intensity[tuple(taken)], padding, constant_values=np.nan)
    shape = [n for side, f in zip(kept.shape, factors, strict=True) for n in (side // f, f)]
    blocks = kept.reshape(shape)
    fraction = np.isfinite(blocks).mean(axis=(1, 3, 5), dtype=np.float32)
    box = np.full(size, np.nan, np.float32)
    fraction[fraction < MIN_VALID_FRACTION] = np.nan
    box[tuple(placed)] = np.nansum(blocks, axis=(1, 3, 5)) / fraction
    return box


def interpolate_gaps(volume: Volume) -> Volume:
    """Interpolates each NaN across its narrowest gap, or sets it to 0 if no gap is bounded."""
    missing = np.isnan(volume)
    filled = np.where(missing, np.float32(0), volume)
    if not missing.any():
        return filled
    indices = np.nonzero(missing)
    values, narrowest = np.zeros(len(indices[0]), np.float32), np.full(len(indices[0]), np.inf)
    for axis, side in enumerate(volume.shape):
        before, after = _ends_of_gaps(indices, volume.shape, axis)
        width = np.where((before >= 0) & (after < side), after - before, np.inf)
        low, high = (
            filled[(*indices[:axis], end.clip(0, side - 1), *indices[axis + 1 :])]
            for end in (before, after)
        )
        between = low + (high - low) * (indices[axis] - before) / width
        values = np.where(width < narrowest, between, values)
        narrowest = np.minimum(width, narrowest)
    filled[indices] = values
    return filled


def _ends_of_gaps(
    indices: tuple[NDArray[np.intp], ...], shape: Size, axis: int
) -> NDArray[np.intp]:
    """Returns, for each missing voxel, the indices just before and after its gap along the axis."""
    others = [n for n in range(3) if n != axis]
    line = indices[others[0]] * shape[others[1]] + indices[others[1]]
    # One spare index per line, so that no gap continues into the next line.
    keys = line * (shape[axis] + 1) + indices[axis]
    order = np.argsort(keys, kind="stable")
    starts = np.diff(keys[order], prepend=-2) > 1
    run, along = np.cumsum(starts) - 1, indices[axis][order]
    ends = np.empty((2, len(keys)), np.intp)
    ends[:, order] = along[starts][run] - 1, along[np.roll(starts, -1)][run] + 1
    return ends
