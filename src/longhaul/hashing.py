"""A hash for per-sample random numbers that are the same in every NumPy release."""

import hashlib

import numpy as np
from numpy.typing import NDArray

_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB


def hashed(numbers: NDArray[np.uint64], seed: str) -> NDArray[np.uint64]:
    """Return the seeded SplitMix64 hash of each uint64. It is a bijection, so there are no ties."""
    state = numbers * np.uint64(_GAMMA)
    state += _seed_word(seed)
    state = (state ^ (state >> np.uint64(30))) * np.uint64(_FIRST)
    state = (state ^ (state >> np.uint64(27))) * np.uint64(_SECOND)
    state ^= state >> np.uint64(31)
    return np.asarray(state)


def unhashed(words: NDArray[np.uint64], seed: str) -> NDArray[np.uint64]:
    """Return the numbers whose hashes are `words`: the inverse of `hashed`."""
    state = words.copy()
    for shift, factor in ((31, _SECOND), (27, _FIRST), (30, 1)):
        state ^= state >> np.uint64(shift)
        state ^= state >> np.uint64(2 * shift)
        state *= np.uint64(pow(factor, -1, 2**64))
    state -= _seed_word(seed)
    state *= np.uint64(pow(_GAMMA, -1, 2**64))
    return state


def _seed_word(seed: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(seed.encode()).digest()[:8], "little"))
