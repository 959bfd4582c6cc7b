"""Random numbers that follow from a seed, an epoch and a sample, and from nothing else."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longhaul.hashing import hashed


@dataclass(frozen=True, eq=False)
class Draws:
    """The random numbers of one batch. `samples` holds its samples' indices, of shape (n,).

    A `name` says what a number is for. The same name gives the same numbers again.
    """

    seed: int
    epoch: int
    samples: NDArray[np.int64]

    def uniform(self, name: str) -> NDArray[np.float64]:
        """A number in [0, 1) for each sample."""
        words = hashed(np.asarray(self.samples, np.uint64), f"{self.seed:d},{self.epoch:d},{name}")
        return (words >> np.uint64(11)) * 2.0**-53

    def integers(self, name: str, count: int) -> NDArray[np.int64]:
        """A number in range(count) for each sample."""
        return (self.uniform(name) * count).astype(np.int64)
