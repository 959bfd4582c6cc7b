"""The order of an epoch, as a pure function of its seed and number."""

import math

import numpy as np
from numpy.typing import NDArray

from longhaul.hashing import hashed


def shuffled_order(samples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """A permutation of range(samples), of shape (samples,).

    NumPy's generators may change between releases, and a run must resume after an upgrade. So
    this sorts by a hash of each position.
    """
    words = hashed(np.arange(samples, dtype=np.uint64), f"{seed:d},{epoch:d}")
    return np.argsort(words).astype(np.int64, copy=False)


def block_order(samples: int, seed: int, epoch: int, block: int, batch: int) -> NDArray[np.int64]:
    """A permutation in which every `block` batches hold `batch` runs of `block` neighbours.

    Each place in the batch draws on one run, in a shuffled order. So no two samples of a batch
    share a run, and a rank's slice of the batches is whole runs, however many ranks there are.
    """

    def keys(count: int, name: str) -> NDArray[np.uint64]:
        return hashed(np.arange(count, dtype=np.uint64), f"{seed:d},{epoch:d},{name}")

    # Other neighbours share a run in each epoch, and others are left for the last batch.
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
