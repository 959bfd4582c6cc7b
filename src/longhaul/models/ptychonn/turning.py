"""Patches of an image at any angle."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Turner:
    """Cuts turned patches of one size from a complex image, which is mirrored at its edges.

    It gives what SciPy's `affine_transform` does at order 1, several times as fast.
    """

    def __init__(self, image: NDArray[Any], size: tuple[int, ...]) -> None:
        self._margin = math.ceil(math.hypot(*size) / 2) + 2
        padded = np.pad(image.astype(np.complex64), self._margin, "symmetric")
        self._values, self._width = padded.ravel(), padded.shape[1]
        rows, columns = (np.arange(n, dtype=np.float32) - n // 2 for n in size)
        self._rows, self._columns = rows[:, np.newaxis], columns

    def patch(self, centre: NDArray[Any], angle: float, hand: int) -> NDArray[np.complex64]:
        """About `centre` (row, column), which is inside the image. A `hand` of -1 mirrors it."""
        cos, sin = math.cos(angle), math.sin(angle)
        # Float32 holds only the distance from the centre's pixel, however large the image is.
        (top, down), (left, across) = (divmod(float(at) + self._margin, 1) for at in centre)
        downs = (down + cos * self._rows) - sin * hand * self._columns
        acrosses = (across + sin * self._rows) + cos * hand * self._columns
        rows, columns = np.floor(downs), np.floor(acrosses)
        downs -= rows
        acrosses -= columns
        places = rows.astype(np.intp) * self._width
        places += columns.astype(np.intp)
        places += int(top) * self._width + int(left)
        upper, lower = (
            _between(self._values[at:].take(places), self._values[at + 1 :].take(places), acrosses)
            for at in (0, self._width)
        )
        return _between(upper, lower, downs)


def _between(
    low: NDArray[np.complex64], high: NDArray[np.complex64], share: NDArray[Any]
) -> NDArray[np.complex64]:
    high -= low
    high *= share
    high += low
    return high
