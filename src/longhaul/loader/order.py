"""The order of an epoch, as a pure function of its seed and number."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def shuffled_order(samples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """A permutation of range(samples), of shape (samples,).

    NumPy's generators may change between releases, and a run must resume after an upgrade. So
    this sorts by SplitMix64 of each position. That hash is one-to-one, which leaves no ties.
    """
    key = hashlib.sha256(f"{seed:d},{epoch:d}".encode()).digest()
    state = np.arange(samples, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(int.from_bytes(key[:8], "little"))
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.argsort(state ^ (state >> np.uint64(31))).astype(np.int64, copy=False)
