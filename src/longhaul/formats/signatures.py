"""Detects a file's format from its content."""

import re
from typing import Literal

from longhaul.formats.spans import Span
from longhaul.tables import is_text

HDF5 = b"\x89HDF\r\n\x1a\n"
# Bytes 124 to 128 of a version 5 or 7.3 file, in either byte order.
MATLAB = (b"\0\1IM", b"\1\0MI", b"\0\2IM", b"\2\0MI")
# A version 4 file starts with a variable's header: type, rows, columns, complex flag and name.
MATLAB_4 = re.compile(
    rb"(?s)([\0-\x34]\0{3}.{8}[\x00\x01]\0{3}.\0{3}|\0\0[\x03\x04].{9}\0{3}[\x00\x01]\0{3}.)[A-Za-z]\w*\0"
)
HEAD_BYTES = 4096 + len(HDF5)
SMALLEST_USER_BLOCK = 512

Format = Literal[
    "npy", "npz", "TIFF", "PNG", "JPEG", "GIF", "BMP", "WebP", "Netpbm", "MATLAB", "HDF5", "text",
    "unknown",
]  # fmt: skip
PICTURES: dict[Format, bytes] = {
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "PNG": rb"\x89PNG",
    "JPEG": rb"\xff\xd8\xff",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{12}[\x0c-\x7c]\0{3}",
    "WebP": rb"RIFF.{4}WEBP",
    "Netpbm": rb"P[456]\s++(#[^\n]*+\s++)*+\d++\s++\d++\s",
}
_STARTS: dict[Format, bytes] = {"npy": rb"\x93NUMPY", "npz": rb"PK\x03\x04", **PICTURES}


def format_of(span: Span) -> Format:
    head = span.head(HEAD_BYTES)
    if kind := _by_start(head):
        return kind
    if (head.startswith(MATLAB, 124) and 0 not in head[:4]) or MATLAB_4.match(head):
        return "MATLAB"
    if _superblock_at(span, head) is not None:
        return "HDF5"
    return "text" if head and is_text(head) else "unknown"


def is_hdf5(span: Span) -> bool:
    """Return whether the file is HDF5, which includes MATLAB 7.3."""
    head = span.head(HEAD_BYTES)
    return not _by_start(head) and _superblock_at(span, head) is not None


def hdf5_writer(span: Span) -> Literal["swmr", "exclusive"] | None:
    """Return how a writer has an HDF5 file open, or had when it died. This takes no lock."""
    at = _superblock_at(span, span.head(HEAD_BYTES))
    superblock = b"" if at is None else span.head(21, at)
    if len(superblock) < 21:
        return None
    # The file consistency flags, whose place depends on the superblock's version.
    flags = superblock[20 if superblock[8] < 2 else 11]
    return "swmr" if flags & 4 else "exclusive" if flags & 1 else None


def _by_start(head: bytes) -> Format | None:
    return next((kind for kind, start in _STARTS.items() if re.match(start, head, re.S)), None)


def _superblock_at(span: Span, head: bytes) -> int | None:
    """Look for HDF5's signature at 0, and after a user block, whose size is any power of two."""
    powers = range(SMALLEST_USER_BLOCK.bit_length() - 1, span.length().bit_length())
    for at in (0, *(2**power for power in powers)):
        if head.startswith(HDF5, at) or (at >= HEAD_BYTES and span.head(len(HDF5), at) == HDF5):
            return at
    return None
