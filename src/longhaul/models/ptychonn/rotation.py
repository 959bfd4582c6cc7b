"""Cuts rotated patches from an image."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Rotator:
    """Cuts rotated patches of one size from a complex image, which is mirrored at its edges.

    It equals SciPy's `affine_transform` at order 1, and is several times as fast.
    """

    def __init__(self, image: NDArray[Any], size: tuple[int, ...], least_zoom: float = 1) -> None:
        self._margin = math.ceil(math.hypot(*size) / (2 * least_zoom)) + 2
        padded = np.pad(image.astype(np.complex64), self._margin, "symmetric")
        self._values, self._width = padded.ravel(), padded.shape[1]
        rows, columns = (np.arange(n, dtype=np.float32) - n // 2 for n in size)
        self._rows, self._columns = rows[:, np.newaxis], columns

    def patch(
        self, centre: NDArray[Any], angle: float, hand: int, zoom: float = 1
    ) -> NDArray[np.complex64]:
        """Returns the patch at `centre` (row, column), inside the image.

        A `hand` of -1 mirrors it, and a `zoom` below 1 shrinks its features.
        """
        cos, sin = math.cos(angle) / zoom, math.sin(angle) / zoom
        # Only offsets from the centre's pixel are in float32, so a large image loses no precision.
        (top, down), (left, across) = (divmod(float(at) + self._margin, 1) for at in centre)
        downs = (down + cos * self._rows) - sin * hand * self._columns
        acrosses = (across + sin * self._rows) + cos * hand * self._columns
        rows, columns = np.floor(downs), np.floor(acrosses)
        downs -= rows
        acrosses -= columns
        indices = rows.astype(np.intp) * self._width
        indices += columns.astype(np.intp)
        indices += int(top) * self._width + int(left)
        upper, lower = (
            _lerp(self._values[at:].take(indices), self._values[at + 1 :].take(indices), acrosses)
            for at in (0, self._width)
        )
        return _lerp(upper, lower, downs)


def _lerp(
    low: NDArray[np.complex64], high: NDArray[np.complex64], weight: NDArray[Any]
) -> NDArray[np.complex64]:
    high -= low
    high *= weight
    high += low
    return high
