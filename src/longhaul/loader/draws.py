"""Random numbers that depend only on the seed, the epoch and the sample's index."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longhaul.hashing import hashed


@dataclass(frozen=True, eq=False)
class Draws:
    """The random numbers of one batch. `samples` holds its samples' indices, of shape (n,).

    Each `name` is an independent stream, such as "brightness". It always gives the same numbers.
    """

    seed: int
    epoch: int
    samples: NDArray[np.int64]

    def uniform(self, name: str) -> NDArray[np.float64]:
        """Return float64 (n,): a number in [0, 1) for each sample."""
        words = hashed(np.asarray(self.samples, np.uint64), f"{self.seed:d},{self.epoch:d},{name}")
        return (words >> np.uint64(11)) * 2.0**-53

    def integers(self, name: str, count: int) -> NDArray[np.int64]:
        """Return int64 (n,): a number in range(count) for each sample."""
        return (self.uniform(name) * count).astype(np.int64)
