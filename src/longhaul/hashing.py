"""Random numbers that are a pure function of a sample, in any release of NumPy."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def hashed(numbers: NDArray[np.uint64], seed: str) -> NDArray[np.uint64]:
    """SplitMix64 of each number. It is one-to-one, so different numbers never tie."""
    state = numbers * np.uint64(0x9E3779B97F4A7C15)
    state += np.uint64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little"))
    state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    state ^= state >> np.uint64(31)
    return np.asarray(state)
