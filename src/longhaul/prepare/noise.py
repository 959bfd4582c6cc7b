"""Poisson counts for a frame or volume, several times as fast as NumPy draws them, by the same law.

A sum of Poisson counts is a Poisson count. So a mean is cut into a multiple of 1/16, whose count
is looked up in a table of quantiles, and a small rest, whose few events are strewn over the volume.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

ROWS_PER_COUNT = 16
# Larger means are rare in a diffraction pattern, and NumPy draws them.
LARGEST_MEAN = 64
ROWS = ROWS_PER_COUNT * LARGEST_MEAN
CELL_BITS = 11
CELLS = 1 << CELL_BITS
# At the largest mean, a higher count has a chance of under 1e-20.
COUNTS = 160
UNDECIDED = 255


def poisson(means: NDArray[np.float32], random: np.random.Generator) -> NDArray[np.float32]:
    """A count for each of `means`, which are finite and not negative."""
    flat, (quantiles, ladder) = means.reshape(-1), _tables()
    words = random.bit_generator.random_raw(-(-flat.size // 4)).astype("<u8", copy=False)
    words &= (CELLS - 1) * 0x0001_0001_0001_0001
    rows = flat.clip(np.float32(0), np.float32(LARGEST_MEAN))
    rows *= ROWS_PER_COUNT
    cells = rows.astype(np.int32)
    cells <<= CELL_BITS
    cells |= words.view("<u2")[: flat.size]
    looked_up = quantiles.take(cells)
    counts = looked_up.astype(np.float32)

    undecided = np.flatnonzero(looked_up == UNDECIDED)
    is_large = flat[undecided] >= LARGEST_MEAN
    large, between = undecided[is_large], undecided[~is_large]
    counts[large] = random.poisson(flat[large])
    # More digits of the same uniform number settle a cell that two counts share.
    exact = cells[between] + random.random(len(between))
    counts[between] = ladder.searchsorted(exact, "right") % COUNTS

    # Events at the rate of a whole row, each kept in proportion to its voxel's rest.
    places = random.integers(flat.size, size=random.poisson(flat.size / ROWS_PER_COUNT))
    reached = rows.take(places)
    is_kept = random.random(len(places), np.float32) < reached - np.floor(reached)
    np.add.at(counts, places.compress(is_kept), np.float32(1))
    return counts.reshape(means.shape)


@cache
def _tables() -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """The count in each cell of each row; and, in cells from the start, where each count ends."""
    means = np.arange(ROWS)[:, np.newaxis] / ROWS_PER_COUNT
    chances = np.cumprod(np.hstack([np.exp(-means), means / np.arange(1, COUNTS)]), axis=1)
    ends = np.minimum(np.cumsum(chances, axis=1), 1)
    ends[:, -1] = 1
    ladder = ((ends + np.arange(ROWS)[:, np.newaxis]) * CELLS).reshape(-1)
    whole = ladder.astype(np.int64)
    quantiles = np.tile(np.arange(COUNTS, dtype=np.uint8), ROWS).repeat(np.diff(whole, prepend=0))
    quantiles[whole[whole < ladder]] = UNDECIDED
    return np.append(quantiles, np.full(CELLS, UNDECIDED, np.uint8)), ladder
