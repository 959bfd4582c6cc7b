"""Opens an array in a file of any supported format."""

from dataclasses import replace

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.columns import open_table
from longhaul.formats.npy import LoadedArray, open_npy, open_npz
from longhaul.formats.signatures import PICTURES
from longhaul.formats.signatures import format_of as format_of
from longhaul.formats.spans import Span


class DeferredToJob(Exception):
    """Raised in planning for a file that needs a library that only jobs import."""


def open_array(
    span: Span, wanted: str | None, where: str, *, planning: bool = False, first: bool = False
) -> Array:
    """Open an array lazily. `wanted` names it, in formats that can hold several.

    With `first`, an .npz gives its first array if none is named.
    """
    return replace(_open(span, wanted, where, planning, first), label=where)


def _open(span: Span, wanted: str | None, where: str, planning: bool, first: bool) -> Array:
    kind = format_of(span)
    if kind == "npz":
        return open_npz(span, wanted, where, first=first)
    if planning and kind in ("text", "HDF5", "MATLAB", *PICTURES):
        raise DeferredToJob
    if kind == "text":
        return open_table(span, wanted, where)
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
        array = _open_picture(span, where) if kind in PICTURES else open_npy(span, where)
    if wanted is not None:
        raise LonghaulError(
            f"{where} is a single array, so it has no array {wanted}. Leave `array` out."
        )
    return array


def _open_picture(span: Span, where: str) -> Array:
    from longhaul.formats.pictures import read_picture

    picture = read_picture(span, where)
    if picture.is_lossy:
        raise LonghaulError(
            f"{where} is a JPEG or the like, which only the fields image and label take, by "
            "`members`. Use those, or save it as TIFF."
        )
    is_grey = (picture.colours == picture.colours[0]).all()
    values, channels = (picture.colours[0], ()) if is_grey else (picture.colours, (0,))
    return LoadedArray(values.shape, values.dtype, values, holds_images=True, channel_axes=channels)
