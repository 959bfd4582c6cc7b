"""Fourier ring correlation (FRC): the finest detail at which two images still agree."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

MIN_SIDE_PX = 16
# The fraction of the region's shorter side over which the window tapers at each edge.
FADE = 0.2
# One ring may cross the threshold by chance, so a crossing needs this many in a row.
RINGS_IN_A_ROW = 3
NYQUIST = 0.5

Values = NDArray[np.float64]


@dataclass(frozen=True)
class RingCorrelation:
    frequencies: Values  # in cycles per pixel, ascending, without zero
    correlations: Values
    thresholds: Values  # the half-bit criterion (van Heel and Schatz, 2005)

    @property
    def resolution_px(self) -> float | None:
        """The period where the FRC falls below the threshold: 2 if never, None if it is never
        above."""
        margins = self.correlations - self.thresholds
        begins = _first_run(margins > 0, 0)
        if begins is None:
            return None
        ends = _first_run(margins <= 0, begins)
        if ends is None:
            return 1 / NYQUIST
        pair = [ends, ends - 1]
        return 1 / float(np.interp(0, margins[pair], self.frequencies[pair]))


def ring_correlation(
    image: NDArray[Any], reference: NDArray[Any], region: NDArray[np.bool_]
) -> RingCorrelation | None:
    """Correlates real images (rows, columns) over the pixels of `region` where both are finite.

    For stacks (n, rows, columns), each ring is summed over all n, but the threshold stays that of
    one image. Returns None if the region is too small, or if either image is constant in it.
    """
    stacks = [each.reshape(-1, *region.shape) for each in (image, reference)]
    region = region & (np.isfinite(stacks[0]) & np.isfinite(stacks[1])).all(axis=0)
    if not region.any():
        return None
    (box,) = ndimage.find_objects(region.astype(np.int8))
    region, side = region[box], min(region[box].shape)
    stacks = [each[:, *box].astype(np.float64) for each in stacks]
    if side < MIN_SIDE_PX or not all(np.ptp(each[:, region], axis=1).any() for each in stacks):
        return None
    window = _window(region)
    first, second = (_spectra(each, region, window) for each in stacks)
    radii = np.hypot(*np.ix_(*map(fft.fftfreq, region.shape)))
    rings, kept = np.rint(radii * side).astype(int).ravel(), slice(1, side // 2 + 1)

    def summed(values: NDArray[Any]) -> Values:
        return np.bincount(rings, values.sum(axis=0).ravel())[kept].astype(np.float64)

    power = np.sqrt(summed(np.abs(first) ** 2) * summed(np.abs(second) ** 2))
    correlations = summed((first * second.conj()).real) / np.where(power > 0, power, 1)
    # A window correlates neighbouring frequencies, so a ring has fewer independent values than
    # pixels.
    free = (window**2).mean() ** 2 / (window**4).mean()
    root = np.sqrt(np.maximum(summed(np.ones((1, *region.shape))) * free, 1))
    thresholds = (0.2071 + 1.9102 / root) / (1.2071 + 0.9102 / root)
    return RingCorrelation(np.arange(side)[kept] / side, correlations, thresholds)


def _window(region: NDArray[np.bool_]) -> Values:
    """Tapers to zero at the region's edge, which both images share and so would agree on."""
    depth = ndimage.distance_transform_edt(np.pad(region, 1))[1:-1, 1:-1]
    fade_px = 2 * FADE * depth.max()
    # Smoothed, since the distance to a ragged edge has creases.
    depth = ndimage.gaussian_filter(depth, fade_px / 8, mode="constant")
    inside = depth - depth[~ndimage.binary_erosion(region)].max()
    if inside.max() <= 0:
        return region.astype(np.float64)
    return np.asarray(np.sin(np.pi / 2 * (inside / fade_px).clip(0, 1)) ** 2 * region)


def _spectra(stack: Values, region: NDArray[np.bool_], window: Values) -> NDArray[Any]:
    values = np.where(region, stack, 0)
    means = (values * window).sum(axis=(1, 2), keepdims=True) / window.sum()
    return np.asarray(fft.fft2((values - means) * window))


def _first_run(holds: NDArray[np.bool_], start: int) -> int | None:
    """Returns the first index from `start` at which `holds` is true for several rings in a row."""
    places = range(start, len(holds) - RINGS_IN_A_ROW + 1)
    return next((n for n in places if holds[n : n + RINGS_IN_A_ROW].all()), None)
