"""NumPy's .npy files, read a run of samples at a time."""

import math
import tokenize
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from longhaul.errors import LonghaulError


@dataclass(frozen=True)
class NpyArray:
    path: Path
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fortran_order: bool
    offset: int

    def read_all(self) -> NDArray[Any]:
        """The whole array, in C order and this machine's byte order."""
        return self.read(0, 0, 1)[0]  # type: ignore[no-any-return]

    def read(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        """Samples `start` to `stop`, counted in C order over the first `sample_axes` axes.

        Returns (stop - start, *shape[sample_axes:]), in C order and this machine's byte order.
        """
        shape = self.shape[sample_axes:]
        if self.fortran_order:
            # A sample is scattered over the whole file.
            whole = np.memmap(self.path, self.dtype, "r", self.offset, self.shape, "F")
            places = np.unravel_index(np.arange(start, stop), (1, *self.shape[:sample_axes]))
            values = whole[np.newaxis][places]
        else:
            # Read, not mapped: mapped pages would count towards the job's memory.
            size = math.prod(shape)
            offset = self.offset + start * size * self.dtype.itemsize
            values = np.fromfile(self.path, self.dtype, (stop - start) * size, offset=offset)
        native = self.dtype.newbyteorder("=")
        return np.ascontiguousarray(values.reshape(stop - start, *shape), native)


def open_npy(path: Path, where: str) -> NpyArray:
    """Read the header, and check the file against it. `where` names the file in an error."""
    try:
        with path.open("rb") as stream:
            if npy_format.read_magic(stream) == (1, 0):
                shape, fortran_order, dtype = npy_format.read_array_header_1_0(stream)
            else:
                shape, fortran_order, dtype = npy_format.read_array_header_2_0(stream)
            offset = stream.tell()
    except (ValueError, SyntaxError, tokenize.TokenError):
        raise LonghaulError(
            f"{where} is not a NumPy array. Save it as .npy or .npz, with numpy.save or savez."
        ) from None
    if dtype.kind not in "biufc":
        raise LonghaulError(f"{where} holds {dtype}, not numbers. Save a plain numeric array.")
    size, whole = path.stat().st_size, offset + math.prod(shape) * dtype.itemsize
    if size < whole:
        raise LonghaulError(
            f"{where} is cut off: it has {size:,} of {whole:,} bytes. Get a whole copy."
        )
    return NpyArray(path, shape, dtype, fortran_order, offset)
