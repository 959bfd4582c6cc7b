"""Anti-aliased resizing as matrix products.

Smoothing and linear interpolation are linear and separable, so each axis is one matrix. The
matrix is banded, and multiplying it in blocks skips most of its zeros.
"""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

OUTPUTS_PER_BLOCK = 16
# Enough frames at a time to amortise Python's overhead, and few enough to stay in the cache.
PIXELS_AT_ONCE = 2**17

# An output range, an input range, and their (outputs, inputs) weights.
Block = tuple[slice, slice, NDArray[Any]]


def working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Returns float32 for integers and half precision. Wider floats keep their width."""
    return np.promote_types(dtype, np.float32) if dtype.kind in "fc" else np.dtype(np.float32)


def resize(images: NDArray[Any], size: tuple[int, int]) -> NDArray[Any]:
    """Resize (…, rows, columns) to (…, *size).

    It equals scikit-image's `resize` with `preserve_range` and `anti_aliasing`. Each image is
    multiplied alone, so its bits do not depend on its neighbours in the batch.
    """
    dtype = working_dtype(images.dtype)
    rows, columns = images.shape[-2:]
    stack = images.reshape(-1, rows, columns)
    resized = np.empty((len(stack), *size), dtype)
    at_once = max(PIXELS_AT_ONCE // (rows * columns), 1)
    for start in range(0, len(stack), at_once):
        some = stack[start : start + at_once].astype(dtype, copy=False)
        half = np.empty((len(some), size[0], columns), dtype)
        for outputs, inputs, weights in _blocks(rows, size[0], dtype.str, "C"):
            np.matmul(weights, some[:, inputs], out=half[:, outputs])
        done = resized[start : start + at_once]
        for outputs, inputs, weights in _blocks(columns, size[1], dtype.str, "F"):
            np.matmul(half[:, :, inputs], weights.T, out=done[:, :, outputs])
    return resized.reshape(*images.shape[:-2], *size)


@cache
def _blocks(before: int, after: int, dtype: str, order: Any) -> list[Block]:
    matrix = _matrix(before, after)
    blocks = []
    for start in range(0, after, OUTPUTS_PER_BLOCK):
        outputs = slice(start, start + OUTPUTS_PER_BLOCK)
        used = np.flatnonzero(matrix[outputs].any(axis=0))
        inputs = slice(int(used[0]), int(used[-1]) + 1)
        blocks.append((outputs, inputs, matrix[outputs, inputs].astype(dtype, order=order)))
    return blocks


def _matrix(before: int, after: int) -> NDArray[np.float64]:
    """Returns the (after, before) matrix that smooths and resamples one axis."""
    from scipy import ndimage  # here, because planning imports this module and needs no SciPy

    sigma = max(0.0, (before / after - 1) / 2)
    smoothed = ndimage.gaussian_filter(np.eye(before), (sigma, 0), mode="mirror")
    zoomed = ndimage.zoom(smoothed, (after / before, 1), order=1, mode="mirror", grid_mode=True)
    return np.asarray(zoomed)
