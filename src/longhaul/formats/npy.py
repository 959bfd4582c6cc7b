"""NumPy's .npy files, and the .npz files of a list, which are not unpacked."""

import io
import math
import tokenize
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, Box, choose_array, require_numbers
from longhaul.formats.spans import Span

# NumPy itself refuses a longer header.
HEADER_BYTES = 10_240


@dataclass(frozen=True)
class PlainArray(Array):
    """Its values lie one after another, from the start of `span`."""

    span: Span
    fortran_order: bool = False

    def box(self, box: Box) -> NDArray[Any]:
        order: Literal["C", "F"] = "F" if self.fortran_order else "C"
        whole = np.memmap(self.span.path, self.dtype, "r", self.span.offset, self.shape, order)
        return np.array(whole[box])

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        path, offset = self.span.path, self.span.offset
        if self.fortran_order:
            # A sample is scattered over the whole file.
            return super()._values(sample_axes, start, stop)
        # Read, not mapped: mapped pages would count towards the job's memory.
        size = self._sample_size(sample_axes)
        offset += start * size * self.dtype.itemsize
        return np.fromfile(path, self.dtype, (stop - start) * size, offset=offset)


@dataclass(frozen=True)
class LoadedArray(Array):
    values: NDArray[Any]

    def box(self, box: Box) -> NDArray[Any]:
        return np.asarray(self.values[box])


def read_header(head: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int] | None:
    """The shape, whether it is in Fortran order, the type, and where the values start."""
    stream = io.BytesIO(head)
    try:
        if npy_format.read_magic(stream) == (1, 0):
            return *npy_format.read_array_header_1_0(stream), stream.tell()
        return *npy_format.read_array_header_2_0(stream), stream.tell()
    except (ValueError, SyntaxError, tokenize.TokenError):
        return None


def open_npy(span: Span, where: str) -> Array:
    """Read the header, and check the file against it. `where` names the file in an error."""
    if (header := read_header(span.head(HEADER_BYTES))) is None:
        raise LonghaulError(
            f"{where} is not a NumPy array, nor HDF5, MATLAB, TIFF, PNG or a table. Save it as "
            "one of those."
        )
    shape, fortran_order, dtype, start = header
    return plain_array(span, start, shape, dtype, where, fortran_order=fortran_order)


def plain_array(
    span: Span,
    start: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    where: str,
    *,
    fortran_order: bool = False,
) -> Array:
    """The array whose values begin `start` bytes into `span`."""
    require_numbers(dtype, where)
    size, whole = span.length(), start + math.prod(shape) * dtype.itemsize
    if size < whole:
        raise LonghaulError(
            f"{where} is cut off: it has {size:,} of {whole:,} bytes. Get a whole copy."
        )
    return PlainArray(shape, dtype, Span(span.path, span.offset + start), fortran_order)


def open_npz(span: Span, wanted: str | None, where: str, *, first: bool = False) -> Array:
    try:
        with span.open() as stream, np.load(stream) as archive:
            names = archive.files[:1] if first and wanted is None else archive.files
            values = archive[choose_array(names, wanted, where)]
    except (ValueError, EOFError, NotImplementedError, zipfile.BadZipFile, zlib.error):
        values = None
    if not isinstance(values, np.ndarray):
        raise LonghaulError(f"{where} is not a whole .npz file of numbers. Get a sound copy.")
    require_numbers(values.dtype, where)
    return LoadedArray(values.shape, values.dtype, values)
