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
UNDECIDED = 255
# So many means are looked up at once, which leaves room for the table in the cache.
BLOCK = 1 << 15


def poisson(means: NDArray[np.float32], random: np.random.Generator) -> NDArray[np.float32]:
    """Draws a count for each of `means`, which must be finite and non-negative."""
    flat, (quantiles, cdf) = means.reshape(-1), _tables()
    words = random.bit_generator.random_raw(-(-flat.size // 4)).astype("<u8", copy=False)
    words &= (CELLS - 1) * 0x0001_0001_0001_0001
    digits, looked_up = words.view("<u2")[: flat.size], np.empty(flat.size, np.uint8)
    for start in range(0, flat.size, BLOCK):
        block = slice(start, start + BLOCK)
        # No index is out of range, and "wrap" is the fastest mode.
        quantiles.take(_cells(flat[block], digits[block]), out=looked_up[block], mode="wrap")
    counts = looked_up.astype(np.float32)

    undecided = np.flatnonzero(looked_up == UNDECIDED)
    is_large = flat.take(undecided) >= LARGEST_MEAN
    large, between = undecided.compress(is_large), undecided.compress(~is_large)
    counts[large] = random.poisson(flat.take(large))
    # Where a table cell spans two counts, draw more digits of the same uniform number.
    exact = _cells(flat.take(between), digits.take(between)) + random.random(len(between))
    order = exact.argsort()  # which makes the search faster
    counts[between[order]] = cdf.searchsorted(exact[order], "right") % COUNTS

    # Thinning: draw events at rate 1/16, and keep each in proportion to its voxel's remainder.
    indices = random.integers(flat.size, size=random.poisson(flat.size / ROWS_PER_COUNT))
    reached = _rows(flat.take(indices))
    is_kept = random.random(len(indices), np.float32) < reached - np.floor(reached)
    np.add.at(counts, indices.compress(is_kept), np.float32(1))
    return counts.reshape(means.shape)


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
    quantiles[whole[whole < cdf]] = UNDECIDED
    return np.append(quantiles, np.full(CELLS, UNDECIDED, np.uint8)), cdf
