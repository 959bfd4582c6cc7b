"""An array in a user's file, whatever its format, read a run of samples at a time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError

NAMES_LISTED = 10


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    def read_all(self) -> NDArray[Any]:
        """The whole array, in C order and this machine's byte order."""
        return self.read(0, 0, 1)[0]  # type: ignore[no-any-return]

    def read(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        """Samples `start` to `stop`, counted in C order over the first `sample_axes` axes.

        Returns (stop - start, *shape[sample_axes:]), in C order and this machine's byte order.
        """
        values = self._values(sample_axes, start, stop)
        shape = (stop - start, *self.shape[sample_axes:])
        return np.ascontiguousarray(values.reshape(shape), self.dtype.newbyteorder("="))

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        raise NotImplementedError

    def _sample_size(self, sample_axes: int) -> int:
        return math.prod(self.shape[sample_axes:])


def require_numbers(dtype: np.dtype[Any], where: str) -> None:
    if dtype.kind not in "biufc":
        raise LonghaulError(f"{where} holds {dtype}, not numbers. Save a plain numeric array.")


def listing(names: list[str]) -> str:
    return ", ".join(names[:NAMES_LISTED]) + ", …" * (len(names) > NAMES_LISTED)


def choose_array(names: list[str], wanted: str | None, where: str) -> str:
    """Among the arrays of a file that can hold several."""
    if not names:
        raise LonghaulError(f"{where} holds no array. Check the file.")
    if wanted is None and len(names) > 1:
        raise LonghaulError(f"{where} holds {listing(names)}. Say which, with `array`.")
    if wanted is not None and wanted not in names:
        raise LonghaulError(f"{where} has no array {wanted}. Name one of: {listing(names)}.")
    return wanted or names[0]
