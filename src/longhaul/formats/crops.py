"""Reads a CSV index of crops, as LS4GAN's toytools writes it or a spreadsheet re-saves it."""

import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.limits import MAX_BYTES_AT_ONCE, table_bytes
from longhaul.formats.opening import open_array
from longhaul.formats.spans import Span
from longhaul.tables import (
    SEPARATORS,
    SPACES,
    as_number,
    decoded,
    find_table,
    has_decimal_commas,
    is_ambiguous,
    normalise_name,
    read_number,
)

REQUIRED_COLUMNS = ("image", "x", "y", "width", "height", "bkg")
# The extensions that the index may omit from an image's name.
EXTENSIONS = ("", ".npz", ".npy", ".tif", ".tiff", ".h5")


class Crop(NamedTuple):
    """`x` and `width` run along the image's first axis."""

    image: str
    x: int
    y: int
    width: int
    height: int
    background: float
    line: int


def read_crops(span: Span, where: str) -> list[Crop]:
    """Return the crops in file order. All must have the same size."""
    try:
        crops = list(_crops(decoded(table_bytes(span, where)), where))
    except OSError as error:
        raise LonghaulError(f"{where} cannot be read ({error.strerror}). Check the path.") from None
    if not crops:
        raise LonghaulError(f"{where} names no crop. Put one on each line below the header.")
    if crops[0].width * crops[0].height * np.dtype(np.float32).itemsize > MAX_BYTES_AT_ONCE:
        raise LonghaulError(
            f"{where}, line {crops[0].line}, is a crop of over {MAX_BYTES_AT_ONCE >> 30} GiB. "
            "Correct its width and height."
        )
    for crop in crops:
        if (crop.width, crop.height) != (crops[0].width, crops[0].height):
            raise LonghaulError(
                f"{where}, line {crop.line}, is {crop.width} × {crop.height}, but the first crop "
                f"is {crops[0].width} × {crops[0].height}. Give all one size."
            )
    return crops


class Cropper:
    """Cuts crops from images. Each thread caches its last image of each field."""

    def __init__(self, index: str) -> None:
        """`index` is the CSV's name, for error messages."""
        self._index, self._last = index, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cropper, (self._index,)

    def cut(
        self, field: str, crop: Crop, span: Span, where: str, array: str | None = None
    ) -> NDArray[np.float32]:
        """Return the crop minus its background, as float32 (width, height)."""
        cache = vars(self._last)
        if field not in cache or cache[field][0] != span:
            cache[field] = span, _image(span, array, where)
        image = cache[field][1]
        values = image[crop.x : crop.x + crop.width, crop.y : crop.y + crop.height]
        if values.shape != (crop.width, crop.height):
            raise LonghaulError(
                f"{self._index}, line {crop.line}, reaches outside {where}, which is "
                f"{image.shape[0]} × {image.shape[1]}. x and width run along its first axis."
            )
        return np.asarray(values.astype(np.float64) - crop.background, np.float32)


def _image(span: Span, array: str | None, where: str) -> NDArray[Any]:
    try:
        image = open_array(span, array, where, first=True).read_all()
    except OSError as error:
        raise LonghaulError(f"{where} cannot be read ({error.strerror}). Restore it.") from None
    if image.ndim != 2 or image.dtype.kind == "c":
        raise LonghaulError(
            f"{where} is {image.dtype} of shape {image.shape}. Crops need a real image of two axes."
        )
    return image


def is_index_header(cells: list[str]) -> bool:
    return set(REQUIRED_COLUMNS) <= set(map(normalise_name, cells))


def _crops(text: str, where: str) -> Iterator[Crop]:
    table = find_table(text, where, is_index_header, (*SEPARATORS, SPACES))
    if table is None:
        raise LonghaulError(
            f"{where} has no header with the columns {', '.join(REQUIRED_COLUMNS)}. Save it as "
            "CSV, with those. A bkg of 0 subtracts nothing."
        )
    rows = list(table.records(REQUIRED_COLUMNS))
    commas = has_decimal_commas(row["bkg"] for _, row in rows)
    for line, row in rows:
        at = table.at(line)
        if not row["image"]:
            raise LonghaulError(f"{at} names no image. Name one, or remove the line.")
        x, y, width, height = (_pixels(row[name], name, at) for name in REQUIRED_COLUMNS[1:5])
        background = read_number(row["bkg"], "bkg", at, decimal_commas=commas)
        yield Crop(row["image"], x, y, width, height, background, line)


def _pixels(cell: str, column: str, at: str) -> int:
    value, minimum = as_number(cell), int(column in ("width", "height"))
    if value is None or not value.is_integer() or value < minimum or is_ambiguous(cell):
        raise LonghaulError(
            f"{at} has {cell!r} for {column}. Give a whole number of pixels, {minimum} or more, "
            "in digits alone."
        )
    return int(value)
