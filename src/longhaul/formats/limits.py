"""Limits on the sizes that a file may declare. A few corrupt bytes can declare any size."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from longhaul.errors import LonghaulError
from longhaul.formats.spans import Span

# HDF5 allows no more, and NumPy must have room to add the sample axis.
MAX_AXES = 32
# For one batch, or anything that must be decoded whole: an image, a chunk or a MATLAB variable.
MAX_BYTES_AT_ONCE = 2**33
# The largest plausible compression ratio; zstd reaches 33,000 on blank frames. Arrays up to
# ALWAYS_PLAUSIBLE_BYTES pass anyway, since they may take no space in the file at all.
MAX_EXPANSION = 100_000
ALWAYS_PLAUSIBLE_BYTES = 2**28
# The nesting depth of HDF5 groups and MATLAB structs.
MAX_DEPTH = 64
MAX_TEXT_BYTES = 2**29


def require_plausible(shape: Sequence[int], itemsize: int, file_bytes: int, where: str) -> None:
    """Raise unless a file of `file_bytes` could plausibly hold such an array."""
    if len(shape) > MAX_AXES or not all(0 <= side < 2**63 for side in shape):
        raise LonghaulError(
            f"{where} has an impossible size, or over {MAX_AXES} axes. Get an intact copy."
        )
    # Count a zero-length axis as 1, or it would hide huge sizes on the other axes.
    size = math.prod(side or 1 for side in shape) * itemsize
    if size > max(ALWAYS_PLAUSIBLE_BYTES, MAX_EXPANSION * file_bytes):
        raise LonghaulError(
            f"{where} announces an array of shape {tuple(shape)}, over {MAX_EXPANSION:,} times "
            f"the {file_bytes:,} bytes of its file. It is damaged, or was never filled. Get a "
            "whole copy."
        )


def table_bytes(span: Span, where: str) -> bytes:
    if (size := span.length()) > MAX_TEXT_BYTES:
        raise LonghaulError(
            f"{where} has {size:,} bytes, and a table may have {MAX_TEXT_BYTES >> 20} MiB. "
            "Divide it, or save the numbers as .npy."
        )
    return span.head(size)


@contextmanager
def allocating(size: int, where: str) -> Iterator[None]:
    """Guard a read of `size` bytes into memory: enforce the limit, and explain a MemoryError."""
    if size > MAX_BYTES_AT_ONCE:
        raise LonghaulError(
            f"{where} would take {size:,} bytes at once, and the limit is "
            f"{MAX_BYTES_AT_ONCE >> 30} GiB. Save it as a stack of smaller samples, in .npy or "
            "HDF5, and check `sample_axes`."
        )
    try:
        yield
    except MemoryError:
        raise out_of_memory(where) from None


def out_of_memory(where: str) -> LonghaulError:
    return LonghaulError(
        f"{where} takes more memory to read than this process may have. Allow more, or check "
        "whether the file is damaged."
    )
