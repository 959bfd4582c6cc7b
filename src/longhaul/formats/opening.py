"""Telling a file's format by its content."""

from typing import Literal

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.columns import open_table
from longhaul.formats.links import HEAD_BYTES, is_hdf5
from longhaul.formats.npy import LoadedArray, open_npy, open_npz
from longhaul.formats.spans import Span
from longhaul.tables import is_text

TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG, JPEG = b"\x89PNG", b"\xff\xd8\xff"
PICTURES = (PNG, JPEG, *TIFF)
# Bytes 124 to 128 of versions 5 and 7.3, in either byte order.
MATLAB = (b"\0\1IM", b"\1\0MI", b"\0\2IM", b"\2\0MI")

Format = Literal["npy", "npz", "TIFF", "PNG", "JPEG", "MATLAB", "HDF5", "text", "unknown"]
_STARTS: dict[bytes | tuple[bytes, ...], Format] = {
    b"\x93NUMPY": "npy",
    b"PK\3\4": "npz",
    TIFF: "TIFF",
    PNG: "PNG",
    JPEG: "JPEG",
}


class LeftToTheJob(Exception):
    """Reading this takes a library that planning does not import."""


def format_of(span: Span) -> Format:
    head = span.head(HEAD_BYTES)
    if kind := next((kind for start, kind in _STARTS.items() if head.startswith(start)), None):
        return kind
    if head.startswith(MATLAB, 124) and 0 not in head[:4]:
        return "MATLAB"
    if is_hdf5(head):
        return "HDF5"
    return "text" if head and is_text(head) else "unknown"


def open_array(
    span: Span, wanted: str | None, where: str, *, planning: bool = False, first: bool = False
) -> Array:
    """`wanted` names the array, in a format that can hold several. Or take an .npz's `first`."""
    kind = format_of(span)
    if kind == "npz":
        return open_npz(span, wanted, where, first=first)
    if kind == "text":
        return open_table(span, wanted, where)
    if kind == "JPEG":
        raise LonghaulError(
            f"{where} is a JPEG, which only the fields image and label take, by `members`. Use "
            "those, or save it as TIFF."
        )
    if planning and kind in ("HDF5", "MATLAB", "TIFF", "PNG"):
        raise LeftToTheJob
    if kind == "HDF5":
        from longhaul.formats.hdf5 import open_hdf5

        return open_hdf5(span, wanted, where)
    if kind == "MATLAB":
        from longhaul.formats.matlab import open_matlab

        return open_matlab(span, wanted, where)
    if kind == "TIFF":
        from longhaul.formats.tiff import open_tiff

        array = open_tiff(span, where)
    else:
        array = _open_png(span, where) if kind == "PNG" else open_npy(span, where)
    if wanted is not None:
        raise LonghaulError(
            f"{where} is a single array, so it has no array {wanted}. Leave `array` out."
        )
    return array


def _open_png(span: Span, where: str) -> Array:
    from longhaul.formats.pictures import read_picture

    colours = read_picture(span, where).colours
    if (colours != colours[0]).any():
        raise LonghaulError(
            f"{where} is a colour image, which only the field image takes, by `members`. Use "
            "that, or save one number for each pixel."
        )
    return LoadedArray(colours.shape[1:], colours.dtype, colours[0])
