"""Reads NumPy's .npy files, and the .npz files in a list, which are not extracted."""

import io
import math
import zipfile
import zlib
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, Box, choose_array, require_numbers
from longhaul.formats.limits import allocating, require_plausible
from longhaul.formats.spans import Span

# NumPy itself refuses a longer header.
HEADER_BYTES = 10_240
# zipfile's other methods can expand without limit in a single read.
NPZ_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# Version 3 differs from 2 only in how it encodes a structured dtype's field names.
_HEADER_READERS = {
    (1, 0): npy_format.read_array_header_1_0,
    (2, 0): npy_format.read_array_header_2_0,
    (3, 0): npy_format.read_array_header_2_0,
}


@dataclass(frozen=True)
class ContiguousArray(Array):
    """An uncompressed array, stored contiguously from the start of `span`."""

    span: Span
    fortran_order: bool = False

    @property
    def read_together(self) -> int:
        return math.prod(self.shape) if self.fortran_order else 1

    def box(self, box: Box) -> NDArray[Any]:
        self._check_not_truncated()
        order: Literal["C", "F"] = "F" if self.fortran_order else "C"
        whole = np.memmap(self.span.path, self.dtype, "r", self.span.offset, self.shape, order)
        return np.array(whole[box])

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        path, offset = self.span.path, self.span.offset
        if self.fortran_order:
            # Each sample is scattered over the whole file.
            return super()._values(sample_axes, start, stop)
        self._check_not_truncated()
        # Read rather than mmap: mapped pages would count towards the job's memory limit.
        size = self._sample_size(sample_axes)
        offset += start * size * self.dtype.itemsize
        return np.fromfile(path, self.dtype, (stop - start) * size, offset=offset)

    def _check_not_truncated(self) -> None:
        end = self.span.offset + math.prod(self.shape) * self.dtype.itemsize
        if self.span.path.stat().st_size < end:
            raise LonghaulError(f"{self.label} was cut short while it was read. Restore it.")


@dataclass(frozen=True)
class LoadedArray(Array):
    values: NDArray[Any]

    def box(self, box: Box) -> NDArray[Any]:
        return np.asarray(self.values[box])


def read_header(head: bytes) -> tuple[tuple[int, ...], bool, np.dtype[Any], int] | None:
    """Parse a .npy header into (shape, fortran_order, dtype, data offset), or return None."""
    stream = io.BytesIO(head)
    try:
        version = npy_format.read_magic(stream)
        shape, fortran_order, dtype = _HEADER_READERS[version](stream)
    except Exception:  # it is parsed as a Python literal, which can fail in many ways
        return None
    is_shape = all(type(side) is int and 0 <= side < 2**63 for side in shape)
    return (shape, fortran_order, dtype, stream.tell()) if is_shape else None


def open_npy(span: Span, where: str) -> Array:
    """Open a .npy file, and check its size against its header. `where` names it in errors."""
    if (header := read_header(span.head(HEADER_BYTES))) is None:
        raise LonghaulError(
            f"{where} is not a NumPy array, nor HDF5, MATLAB, TIFF, PNG or a table. Save it as "
            "one of those."
        )
    shape, fortran_order, dtype, start = header
    return contiguous_array(span, start, shape, dtype, where, fortran_order=fortran_order)


def contiguous_array(
    span: Span,
    start: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    where: str,
    *,
    fortran_order: bool = False,
) -> Array:
    """Return the uncompressed array whose data starts `start` bytes into `span`."""
    require_numbers(dtype, where)
    size, whole = span.length(), start + math.prod(shape) * dtype.itemsize
    if size < whole < 2**63:
        raise LonghaulError(
            f"{where} is cut off: it has {size:,} of {whole:,} bytes. Get a whole copy."
        )
    require_plausible(shape, dtype.itemsize, size, where)
    values = Span(span.path, span.offset + start)
    return ContiguousArray(shape, dtype, values, fortran_order)


def open_npz(span: Span, wanted: str | None, where: str, *, first: bool = False) -> Array:
    with span.open() as stream:
        try:
            with zipfile.ZipFile(stream) as archive:
                members = {each.filename.removesuffix(".npy"): each for each in archive.infolist()}
                names = list(members)[: 1 if first and wanted is None else None]
                member = members[choose_array(names, wanted and wanted.removesuffix(".npy"), where)]
                values = _unzipped(archive, member, span.length(), where)
        except (
            ValueError,
            EOFError,
            OSError,
            OverflowError,
            RuntimeError,
            zipfile.BadZipFile,
            zlib.error,
        ):
            raise LonghaulError(
                f"{where} is not a whole .npz file of numbers. Get an intact copy."
            ) from None
    return LoadedArray(values.shape, values.dtype, values)


def _unzipped(
    archive: zipfile.ZipFile, member: zipfile.ZipInfo, file_bytes: int, where: str
) -> NDArray[Any]:
    if member.compress_type not in NPZ_METHODS:
        raise LonghaulError(f"{where} is not compressed as NumPy does it. Save it with np.savez.")
    with archive.open(member) as stream:
        if (header := read_header(stream.read(HEADER_BYTES))) is None:
            raise ValueError
    shape, _, dtype, start = header
    require_numbers(dtype, where)
    require_plausible(shape, dtype.itemsize, file_bytes, where)
    # zipfile only checks the CRC if the member is read to its end.
    if start + math.prod(shape) * dtype.itemsize != member.file_size:
        raise ValueError
    with archive.open(member) as stream, allocating(member.file_size, where):
        return npy_format.read_array(stream, allow_pickle=False)
