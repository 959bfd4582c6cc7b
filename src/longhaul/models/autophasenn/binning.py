"""From a measured intensity, with NaN where it is missing, to a box about its Bragg peak."""

import numpy as np
from numpy.typing import NDArray

from longhaul.models.autophasenn.detector import Volume
from longhaul.models.autophasenn.recipes import About, Size

# The core of a peak is what reaches this share of its height.
CORE = 0.1
# Of each axis, so many voxels about the peak show the crystal's size.
SIZING_SIDE = 256
# The peak is damped over this share of each axis. The facets' fringes then decide the size, and
# not a detector that counts too few where it is brightest.
DAMPED = 1 / 12
# The crystal ends where its autocorrelation falls below this share of the peak, or to this
# multiple of what is left at the box's edge, whichever is higher.
LEAST_CORRELATION, OVER_BACKGROUND = 0.01, 2.5
# Binning lets the crystal span up to this share of the box: three voxels to a fringe.
WIDEST = 1 / 3
# A bin is measured if this share of its voxels is.
LEAST_MEASURED = 0.75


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
        known = bridged(intensity)
    profiles = [known.sum(others, np.float64) for others in ((1, 2), (0, 2), (0, 1))]
    return tuple(round(float(np.average(np.arange(len(each)), weights=each))) for each in profiles)


def binning_for(intensity: Volume, peak: Size, size: Size) -> Size:
    """For each axis, the largest factor that leaves three voxels to a fringe.

    It is no larger than it takes for the whole axis to fit in `size`.
    """
    enough = [-(-have // want) for have, want in zip(intensity.shape, size, strict=True)]
    if max(enough) == 1:
        return (1, 1, 1)
    starts = [max(n - SIZING_SIDE // 2, 0) for n in peak]
    near = bridged(intensity[tuple(slice(start, start + SIZING_SIDE) for start in starts)])
    z, y, x = (
        np.exp(-np.square((np.arange(side) + start - centre) / (DAMPED * side)) / 2).astype("f4")
        for side, start, centre in zip(near.shape, starts, peak, strict=True)
    )
    near *= (1 - z[:, None, None] * y[:, None] * x) / (near.max() or 1)
    correlation = np.abs(np.fft.rfftn(near))
    # A constant background adds only to this one.
    correlation[0, 0, 0] = 0
    factors = []
    for side, others in zip(near.shape, ((1, 2), (0, 2), (0, 1)), strict=True):
        profile = correlation.max(axis=others)
        lags = np.minimum(np.arange(len(profile)), side - np.arange(len(profile)))
        background = np.median(profile[lags >= 3 * side // 8])
        level = max(LEAST_CORRELATION * profile.max(), OVER_BACKGROUND * background)
        inside = lags[profile > level]
        factors.append(max(int(WIDEST * side / (inside.max() + 1)), 1) if len(inside) else 1)
    return tuple(map(min, factors, enough))


def binned(intensity: Volume, peak: Size, factors: Size, size: Size) -> Volume:
    """Sums of blocks, with the peak's block in the middle. Beyond the volume they are NaN."""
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
    share = np.isfinite(blocks).mean(axis=(1, 3, 5), dtype=np.float32)
    box = np.full(size, np.nan, np.float32)
    share[share < LEAST_MEASURED] = np.nan
    box[tuple(placed)] = np.nansum(blocks, axis=(1, 3, 5)) / share
    return box


def bridged(volume: Volume) -> Volume:
    """Each NaN is interpolated across its narrowest gap; with no value on either side, it is 0."""
    missing = np.isnan(volume)
    filled = np.where(missing, np.float32(0), volume)
    if not missing.any():
        return filled
    places = np.nonzero(missing)
    values, narrowest = np.zeros(len(places[0]), np.float32), np.full(len(places[0]), np.inf)
    for axis, side in enumerate(volume.shape):
        before, after = _ends_of_gaps(places, volume.shape, axis)
        width = np.where((before >= 0) & (after < side), after - before, np.inf)
        low, high = (
            filled[(*places[:axis], end.clip(0, side - 1), *places[axis + 1 :])]
            for end in (before, after)
        )
        between = low + (high - low) * (places[axis] - before) / width
        values = np.where(width < narrowest, between, values)
        narrowest = np.minimum(width, narrowest)
    filled[places] = values
    return filled


def _ends_of_gaps(places: tuple[NDArray[np.intp], ...], shape: Size, axis: int) -> NDArray[np.intp]:
    """For each missing voxel, the index before its run along the axis, and the one after it."""
    others = [n for n in range(3) if n != axis]
    line = places[others[0]] * shape[others[1]] + places[others[1]]
    # One spare index to a line, so that no run goes on into the next.
    keys = line * (shape[axis] + 1) + places[axis]
    order = np.argsort(keys, kind="stable")
    starts = np.diff(keys[order], prepend=-2) > 1
    run, along = np.cumsum(starts) - 1, places[axis][order]
    ends = np.empty((2, len(keys)), np.intp)
    ends[:, order] = along[starts][run] - 1, along[np.roll(starts, -1)][run] + 1
    return ends
