"""Masks as run lengths in a CSV, as in Kaggle's Severstal steel defects.

A run is a start and a length. Pixels are counted from 1, down the columns.
"""

import codecs
import csv
import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError

IMAGE_ID, CLASS_ID, PIXELS, BOTH_IDS = "imageid", "classid", "encodedpixels", "imageidclassid"
# What programs write in the cell of an image that has no pixel of a class.
NOTHING = {"", "-1", "nan", "na", "n/a", "#n/a", "null", "none"}
LINES_BEFORE_HEADER = 20
MOST_CLASSES = 254


@dataclass(frozen=True, slots=True)
class Runs:
    """One row's. `text` is an even number of whole numbers."""

    class_id: int
    text: str
    line: int


def read_run_lengths(content: bytes, where: str) -> dict[str, list[Runs]]:
    """By image, as the file names it. One whose rows are all blank has no runs."""
    found: dict[str, list[Runs]] = {}
    for line, cells in _rows(_decoded(content), where):
        at = f"{where}, line {line}"
        image, class_id = cells.get(IMAGE_ID, ""), cells.get(CLASS_ID, "1")
        if BOTH_IDS in cells:
            image, _, class_id = cells[BOTH_IDS].rpartition("_")
        if not image:
            raise LonghaulError(f"{at} names no image. Fill it in, or remove the line.")
        runs = found.setdefault(image, [])
        if cells[PIXELS].lower() in NOTHING:
            continue
        number = re.fullmatch(r"0*([1-9][0-9]{0,2})(?:[.,]0+)?", class_id)
        if not number or int(number[1]) > MOST_CLASSES:
            raise LonghaulError(
                f"{at} has the ClassId {class_id!r}. Give a number from 1 to {MOST_CLASSES}."
            )
        text = " ".join(cells[PIXELS].split())
        if text.count(" ") % 2 == 0 or not re.fullmatch(r"(?:[0-9]{1,15}(?: |$))++", text):
            raise LonghaulError(
                f"{at} has EncodedPixels that end in {text[-30:]!r}. Give pairs of whole numbers: "
                "a start and a length. A spreadsheet may have cut the cell short."
            )
        runs.append(Runs(int(number[1]), text, line))
    return found


def painted(rows: Sequence[Runs], shape: tuple[int, ...], where: str) -> NDArray[np.uint8]:
    """A mask (H, W) of class ids. Where rows overlap, the later one counts."""
    height, width = shape
    pixels = np.zeros(height * width, np.uint8)
    for row in rows:
        numbers = list(map(int, row.text.split()))
        for start, length in zip(numbers[::2], numbers[1::2], strict=True):
            if start < 1 or start - 1 + length > pixels.size:
                raise LonghaulError(
                    f"{where}, line {row.line} has the run {start} {length}, but its image of "
                    f"{height}×{width} has the pixels 1 to {pixels.size}. Count from 1, on the "
                    "image at this size."
                )
            pixels[start - 1 : start - 1 + length] = row.class_id
    return np.ascontiguousarray(pixels.reshape(width, height).T)


def _decoded(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")


def _rows(text: str, where: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row that holds something, with its line's number and its cells by column."""
    stream = io.StringIO(text, newline=None)
    skipped, delimiter, header = _header(stream, where)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells, line = [cell.strip() for cell in row], skipped + reader.line_num
            if not any(cells) or cells[0].startswith("#") or _names(cells) == header:
                continue
            if any(cells[len(header) :]):
                raise LonghaulError(
                    f"{where}, line {line} has more cells than the header. Put spaces between "
                    "the numbers of EncodedPixels."
                )
            yield line, dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    except csv.Error as error:
        line = skipped + reader.line_num
        raise LonghaulError(f"{where}, line {line} is not CSV ({error}). Correct it.") from None


def _header(stream: io.StringIO, where: str) -> tuple[int, str, list[str]]:
    """Read up to the header. Gives its line's number, the delimiter, and the columns."""
    for number in range(1, LINES_BEFORE_HEADER + 1):
        line = stream.readline()
        for delimiter in ",;\t|":
            header = _names(line.split(delimiter))
            if PIXELS in header and {IMAGE_ID, BOTH_IDS} & set(header):
                if any(header.count(name) > 1 for name in (IMAGE_ID, CLASS_ID, PIXELS, BOTH_IDS)):
                    raise LonghaulError(f"{where} has two columns of one name. Remove one.")
                return number, delimiter, header
    raise LonghaulError(
        f"{where} has no header like ImageId,ClassId,EncodedPixels. Name a CSV with those columns."
    )


def _names(cells: Sequence[str]) -> list[str]:
    return [re.sub("[^a-z]", "", cell.lower()) for cell in cells]
