"""The order of an epoch, as a pure function of its seed and number."""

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
