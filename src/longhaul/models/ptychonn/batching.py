"""Divides a pass of the iterative solver into batches whose frames can share one shifted probe.

Shifting the probe by a fraction of a pixel, and its gradient back, takes two Fourier transforms:
as many as the update of a frame. So a batch is drawn from frames whose positions have nearly the
same fraction.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import distance

from longhaul.models.ptychonn.canvas import Size, nearest
from longhaul.models.ptychonn.diffraction import Indices

# Each batch is one update, so a short scan uses small batches. The largest still fit in the cache.
UPDATES_PER_PASS = 20
BATCH_PIXELS = 2**19
BATCH_LIMITS = 8, 128
# The fractions in a batch differ by less than a pixel over this. A long scan has more bins.
MIN_BINS = 4


@dataclass(frozen=True)
class Batches:
    """Frames in the order of their updates."""

    rows: Indices
    pixels: NDArray[np.int64]  # (n, 2): the whole pixels at which their patches are cut
    sizes: list[int]  # of the batches
    # The rest of each position, by which the probe is shifted: (n, 2), or else (batches, 2).
    shifts: NDArray[np.float64]

    @cached_property
    def slices(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise(accumulate(self.sizes, initial=0))]

    def overlaps(self, area: float) -> NDArray[np.float64]:
        """Returns how many frames of its batch light each frame's spot, itself included.

        The probe is taken as a Gaussian that covers `area` pixels.
        """
        squares = (
            distance.cdist(*[self.pixels[batch]] * 2, "sqeuclidean") for batch in self.slices
        )
        return np.concatenate([np.exp(-math.pi / area * each).sum(axis=1) for each in squares])


def batch_limit(frame: Size) -> int:
    return int(np.clip(BATCH_PIXELS // (frame[0] * frame[1]), *BATCH_LIMITS))


def batch_size(count: int, frame: Size) -> int:
    return min(max(count // UPDATES_PER_PASS, 1), batch_limit(frame))


def in_order(rows: Indices, positions: NDArray[np.float64], size: int) -> Batches:
    """Returns batches in which each frame keeps its own shift. `positions` are those of `rows`."""
    pixels = nearest(positions)
    sizes = [min(size, len(rows) - start) for start in range(0, len(rows), size)]
    shifts = positions - pixels
    return Batches(rows, pixels, sizes, shifts if shifts.any() else shifts[: len(sizes)])


def by_shift(
    rows: Indices, positions: NDArray[np.float64], size: int, random: np.random.Generator
) -> Batches:
    """Returns batches of about `size` frames, in random order, each with its frames' mean shift.

    The bins of the fractions have a random offset, so that a frame's error averages out over the
    passes. A patch may lie one pixel from the nearest to its position.
    """
    bins, offset = max(math.isqrt(len(rows) // size), MIN_BINS), random.uniform(-0.5, 0.5, 2)
    pixels = nearest(positions - offset)
    fractions = positions - pixels
    keys = ((fractions - offset + 0.5) * bins).astype(np.int64).clip(0, bins - 1) @ (bins, 1)
    order = np.argsort(keys, kind="stable")
    groups = [
        group
        for members in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        for group in np.array_split(members, max(round(len(members) / size), 1))
    ]
    sizes = np.array([len(group) for group in groups])
    turns = random.permutation(len(groups))
    # Each batch runs from the top of the scan to the bottom, so that its halves lie apart.
    order = order[np.lexsort((*pixels[order].T[::-1], turns.repeat(sizes)))]
    sizes = sizes[np.argsort(turns)]
    means = np.add.reduceat(fractions[order], sizes.cumsum() - sizes) / sizes[:, np.newaxis]
    return Batches(rows[order], pixels[order], sizes.tolist(), means)
