"""Finds how much of an HDF5 dataset has been written.

Its shape does not tell: a writer extends a dataset before it fills it, or makes it whole at the
start, and HDF5 reads the rest as the fill value. Writers go in order, so a sample is complete once
a later one differs from that value.
"""

import math
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray


def is_fill(samples: NDArray[Any], fill: Any) -> NDArray[np.bool_]:
    """Flags the samples (n, …) that hold nothing but the fill value."""
    same = np.isnan(samples) if np.isnan(fill) else samples == fill
    return np.asarray(same.all(axis=tuple(range(1, samples.ndim))))


def begun(dataset: h5py.Dataset, sample_axes: int, known: int) -> int:
    """Returns the number of samples up to the last one that was begun, which is at least `known`.

    It reads a few dozen samples. After a run of blank ones, a call may return too few.
    """
    grid, fill = dataset.shape[:sample_axes], dataset.fillvalue
    count: int = math.prod(grid)

    def has_begun(number: int) -> bool:
        return not is_fill(dataset[np.unravel_index(number, grid)][np.newaxis], fill)[0]

    if known >= count or has_begun(count - 1):
        return count
    low, high = known - 1, count - 1
    for power in reversed(range((high - low - 1).bit_length())):
        if has_begun(known - 1 + 2**power):
            low = known - 1 + 2**power
            high = min(high, low + 2**power)
            break
    else:
        return known
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if has_begun(middle) else (low, middle)
    return int(low) + 1


def appears_whole(dataset: h5py.Dataset) -> bool:
    """Whether a frame cannot be seen half-written: it is one chunk, listed once it is on disk."""
    is_one_chunk = dataset.chunks == (*[1] * (dataset.ndim - 2), *dataset.shape[-2:])
    allocation = dataset.id.get_create_plist().get_alloc_time()
    return bool(is_one_chunk and allocation == h5py.h5d.ALLOC_TIME_INCR)
