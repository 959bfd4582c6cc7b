"""The sample order of an epoch, as a pure function of the seed and the epoch."""

import math

import numpy as np
from numpy.typing import NDArray

from longhaul.hashing import hashed, unhashed


def shuffled_order(samples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return a permutation of range(samples), as int64 (samples,).

    It sorts by a hash of each index. NumPy's generators may change between releases, and a run must
    be able to resume after an upgrade.
    """
    words = hashed(np.arange(samples, dtype=np.uint64), f"{seed:d},{epoch:d}")
    # The same as argsort, which is several times slower than sort.
    words.sort()
    return unhashed(words, f"{seed:d},{epoch:d}").view(np.int64)


def weighted_order(cumulative: NDArray[np.float64], seed: int, epoch: int) -> NDArray[np.int64]:
    """Draw as many samples as there are, with replacement, given their weights' cumulative sums."""
    words = hashed(np.arange(len(cumulative), dtype=np.uint64), f"{seed:d},{epoch:d},weighted")
    draws = (words >> 11) / 2**53
    return np.asarray((cumulative / cumulative[-1]).searchsorted(draws, "right"), np.int64)


def block_order(samples: int, seed: int, epoch: int, block: int, batch: int) -> NDArray[np.int64]:
    """Return a block-shuffled permutation of range(samples), as int64 (samples,).

    A run is `block` consecutive samples. Each group of `block` batches holds `batch` runs, and each
    position in the batch reads one run, in shuffled order. So no two samples of a batch share a
    run, and each rank reads whole runs, however many ranks there are.
    """

    def keys(count: int, name: str) -> NDArray[np.uint64]:
        return hashed(np.arange(count, dtype=np.uint64), f"{seed:d},{epoch:d},{name}")

    # Rotate first, so that the runs' boundaries and the last batch's samples vary by epoch.
    order = np.roll(np.arange(samples, dtype=np.int64), int(keys(1, "start")[0]) % max(samples, 1))
    runs = order[: samples // block * block].reshape(-1, block)
    runs[:] = runs[np.argsort(keys(len(runs), "runs"))]
    within = keys(samples, "within")
    windows, steps_left = divmod(samples // batch, block)
    for first, shape in ((0, (windows, batch, block)), (windows * block, (1, batch, steps_left))):
        span = slice(first * batch, first * batch + math.prod(shape))
        places = np.argsort(within[span].reshape(shape))
        order[span] = np.take_along_axis(order[span].reshape(shape), places, 2).mT.reshape(-1)
    return order
