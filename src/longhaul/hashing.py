"""A hash for per-sample random numbers that are the same in every NumPy release."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def hashed(numbers: NDArray[np.uint64], seed: str) -> NDArray[np.uint64]:
    """Return the seeded SplitMix64 hash of each uint64. It is a bijection, so there are no ties."""
    state = numbers * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little"))
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return np.asarray(state)
