"""Telling a file's format by its content."""

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.npy import open_npy, open_npz
from longhaul.formats.spans import Span

TIFF = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
PNG, JPEG = b"\x89PNG", b"\xff\xd8\xff"
PICTURES = (PNG, JPEG, *TIFF)
HDF5 = b"\x89HDF\r\n\x1a\n"
# MATLAB puts a text of its own before the HDF5 file.
HDF5_OFFSETS = (0, 512)


class LeftToTheJob(Exception):
    """Reading this takes a library that planning does not import."""


def open_array(
    span: Span, wanted: str | None, where: str, *, planning: bool = False, first: bool = False
) -> Array:
    """`wanted` names the array, in a format that can hold several. Or take an .npz's `first`."""
    head = span.head(HDF5_OFFSETS[-1] + len(HDF5))
    is_hdf5 = any(head.startswith(HDF5, offset) for offset in HDF5_OFFSETS)
    if head.startswith(b"PK\3\4"):
        return open_npz(span, wanted, where, first=first)
    if head.startswith((PNG, JPEG)):
        raise LonghaulError(
            f"{where} is a PNG or JPEG, which only the fields image and label take, by `members`. "
            "Use those, or save it as TIFF."
        )
    if planning and (is_hdf5 or head.startswith(TIFF)):
        raise LeftToTheJob
    if is_hdf5:
        from longhaul.formats.hdf5 import open_hdf5

        return open_hdf5(span, wanted, where)
    if head.startswith(TIFF):
        from longhaul.formats.tiff import open_tiff

        array = open_tiff(span, where)
    else:
        array = open_npy(span, where)
    if wanted is not None:
        raise LonghaulError(
            f"{where} is a single array, so it has no array {wanted}. Leave `array` out."
        )
    return array
