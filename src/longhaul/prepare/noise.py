"""Exact Poisson sampling for a frame or volume, several times as fast as NumPy's.

A sum of Poisson variables is Poisson. So each mean is split into a multiple of 1/16, which is
sampled from a table of quantiles, and a small remainder, whose few events are scattered over the
array by thinning.
"""

from functools import cache

import numpy as np
from numpy.typing import NDArray

ROWS_PER_COUNT = 16
# Larger means are rare in a diffraction pattern, and are left to NumPy.
LARGEST_MEAN = 64
ROWS = ROWS_PER_COUNT * LARGEST_MEAN
CELL_BITS = 11
CELLS = 1 << CELL_BITS
# At the largest mean, a higher count has a probability below 1e-20.
COUNTS = 160
# A cell that spans several counts holds this plus the lowest. No cell begins above a count of 92.
UNDECIDED = 128
# So many means are looked up at once, which leaves room for the table in the cache.
BLOCK = 1 << 15


def poisson(means: NDArray[np.float32], random: np.random.Generator) -> NDArray[np.float32]:
    """Draws a count for each of `means`, which must be finite and non-negative."""
    flat, (quantiles, _) = means.reshape(-1), _tables()
    words = random.bit_generator.random_raw(-(-flat.size // 4)).astype("<u8", copy=False)
    words &= (CELLS - 1) * 0x0001_0001_0001_0001
    digits, small = words.view("<u2")[: flat.size], np.empty(flat.size, np.uint8)
    for start in range(0, flat.size, BLOCK):
        block = slice(start, start + BLOCK)
        # No index is out of range, and "wrap" is the fastest mode.
        quantiles.take(_cells(flat[block], digits[block]), out=small[block], mode="wrap")

    undecided = np.flatnonzero(small >= UNDECIDED)
    is_large = flat.take(undecided) >= LARGEST_MEAN
    large, between = undecided.compress(is_large), undecided.compress(~is_large)
    large_counts = random.poisson(flat.take(large))
    cells = _cells(flat.take(between), digits.take(between))
    small[between] = _decided(cells, small.take(between) - UNDECIDED, random)

    # Thinning: draw events at rate 1/16, and keep each in proportion to its voxel's remainder.
    indices = random.integers(flat.size, size=random.poisson(flat.size / ROWS_PER_COUNT))
    reached = _rows(flat.take(indices))
    is_kept = random.random(len(indices), np.float32) < reached - np.floor(reached)
    np.add.at(small, indices.compress(is_kept), np.uint8(1))
    counts = small.astype(np.float32)
    counts[large] = large_counts
    return counts.reshape(means.shape)


def _decided(
    cells: NDArray[np.int32], lowest: NDArray[np.uint8], random: np.random.Generator
) -> NDArray[np.int32]:
    """Returns the counts in cells that span several, from more digits of their uniform numbers."""
    (_, cdf), exact = _tables(), cells + random.random(len(cells))
    places = (cells >> CELL_BITS) * COUNTS + lowest
    places += cdf.take(places) <= exact
    # Only a cell in a tail spans more than two counts, and needs a search.
    further = np.flatnonzero(cdf.take(places) <= exact)
    places[further] = cdf.searchsorted(exact[further], "right")
    return np.asarray(places % COUNTS, np.int32)


def _rows(means: NDArray[np.float32]) -> NDArray[np.float32]:
    """Returns each mean's row of the table, with its remainder as the fraction."""
    rows = means.clip(np.float32(0), np.float32(LARGEST_MEAN))
    rows *= ROWS_PER_COUNT
    return rows


def _cells(means: NDArray[np.float32], digits: NDArray[np.uint16]) -> NDArray[np.int32]:
    cells = _rows(means).astype(np.int32)
    cells <<= CELL_BITS
    cells |= digits
    return cells


@cache
def _tables() -> tuple[NDArray[np.uint8], NDArray[np.float64]]:
    """Returns the count in each cell of each row, and the rows' CDFs in units of cells."""
    means = np.arange(ROWS)[:, np.newaxis] / ROWS_PER_COUNT
    probabilities = np.cumprod(np.hstack([np.exp(-means), means / np.arange(1, COUNTS)]), axis=1)
    ends = np.minimum(np.cumsum(probabilities, axis=1), 1)
    ends[:, -1] = 1
    cdf = ((ends + np.arange(ROWS)[:, np.newaxis]) * CELLS).reshape(-1)
    whole = cdf.astype(np.int64)
    quantiles = np.tile(np.arange(COUNTS, dtype=np.uint8), ROWS).repeat(np.diff(whole, prepend=0))
    spanning = np.unique(whole[whole < cdf])
    quantiles[spanning] = UNDECIDED + cdf.searchsorted(spanning, "right") % COUNTS
    return np.append(quantiles, np.full(CELLS, UNDECIDED, np.uint8)), cdf
