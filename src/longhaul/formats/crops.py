"""A CSV index of crops, as LS4GAN's toytools writes it and as spreadsheets save it again."""

import codecs
import csv
import io
import math
import re
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.opening import open_array
from longhaul.formats.spans import Span

NEEDED = ("image", "x", "y", "width", "height", "bkg")
# The index may leave these off the name of an image.
ENDINGS = ("", ".npz", ".npy", ".tif", ".tiff", ".h5")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\x1a"))
_GROUPED = re.compile(r"-?[1-9][0-9]{0,2}[.,][0-9]{3}")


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
    """The rows in their order. All have one size."""
    try:
        crops = list(_crops(_decoded(span.head(span.length())), where))
    except OSError as error:
        raise LonghaulError(f"{where} cannot be read ({error.strerror}). Check the path.") from None
    except csv.Error as error:
        raise LonghaulError(f"{where} is not a CSV file ({error}). Save it as one.") from None
    if not crops:
        raise LonghaulError(f"{where} names no crop. Put one on each line below the header.")
    for crop in crops:
        if (crop.width, crop.height) != (crops[0].width, crops[0].height):
            raise LonghaulError(
                f"{where}, line {crop.line}, is {crop.width} × {crop.height}, but the first crop "
                f"is {crops[0].width} × {crops[0].height}. Give all one size."
            )
    return crops


class Cutter:
    """Cuts crops. It keeps each thread's last image of each field, so as to open that once."""

    def __init__(self, index: str) -> None:
        """`index` names the CSV in an error."""
        self._index, self._last = index, threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cutter, (self._index,)

    def cut(
        self, field: str, crop: Crop, span: Span, where: str, array: str | None = None
    ) -> NDArray[np.float32]:
        """The crop less its background, of shape (width, height)."""
        kept = vars(self._last)
        if field not in kept or kept[field][0] != span:
            kept[field] = span, _image(span, array, where)
        image = kept[field][1]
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


def _decoded(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", "replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", "replace")


def _crops(text: str, where: str) -> Iterator[Crop]:
    for delimiter in ",;\t|":
        rows = _rows(text.translate(_INVISIBLE), delimiter)
        # A title may stand above the header.
        headers = ([cell.lower().lstrip("# ") for cell in cells] for _, cells in rows)
        if header := next((cells for cells in headers if set(NEEDED) <= set(cells)), None):
            break
    else:
        raise LonghaulError(
            f"{where} has no header with the columns {', '.join(NEEDED)}. Save it as CSV, with "
            "those. A bkg of 0 subtracts nothing."
        )
    if twice := [name for name in NEEDED if header.count(name) > 1]:
        raise LonghaulError(f"{where} has two columns {twice[0]}. Keep one.")
    for line, cells in rows:
        is_header_again = [cell.lower() for cell in cells] == header
        is_comment = "".join(cells).startswith("#") and len(cells) < len(header)
        if not any(cells) or is_comment or is_header_again:
            continue
        place = f"{where}, line {line},"
        if any(cells[len(header) :]):
            raise LonghaulError(f"{place} has more cells than the header. Quote or remove them.")
        row = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
        if not row["image"]:
            raise LonghaulError(f"{place} names no image. Name one, or remove the line.")
        x, y, width, height = (_pixels(row[name], name, place) for name in NEEDED[1:5])
        background = _number(row["bkg"], "bkg", place)
        yield Crop(row["image"], x, y, width, height, background, line)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, None), delimiter=delimiter, skipinitialspace=True)
    return ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)


def _pixels(cell: str, column: str, place: str) -> int:
    value, least = _number(cell, column, place), int(column in ("width", "height"))
    if not value.is_integer() or value < least or _GROUPED.fullmatch(cell):
        raise LonghaulError(
            f"{place} has {cell!r} for {column}. Give a whole number of pixels, {least} or more, "
            "in digits alone."
        )
    return int(value)


def _number(cell: str, column: str, place: str) -> float:
    # 1,234 may be a fraction or over a thousand.
    is_unclear = "," in cell and _GROUPED.fullmatch(cell)
    try:
        value = math.nan if is_unclear else float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise LonghaulError(
            f"{place} has {cell!r} for {column}. Give a number, with a point before any decimals "
            "and no separator of thousands."
        )
    return value
