"""Reads run-length-encoded masks from a CSV, as in Kaggle's Severstal steel defects.

A run is a start and a length. Pixels are numbered from 1, in column-major order.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.tables import decoded, find_table, normalise_name

IMAGE_ID, CLASS_ID, PIXELS, BOTH_IDS = "imageid", "classid", "encodedpixels", "imageidclassid"
# What programs write in the cell when an image has no pixels of a class.
EMPTY_CELLS = {"", "-1", "nan", "na", "n/a", "#n/a", "null", "none"}
MAX_CLASSES = 254


@dataclass(frozen=True, slots=True)
class Runs:
    """The runs in one CSV row. `text` is pairs of integers, separated by spaces."""

    class_id: int
    text: str
    line: int


def read_run_lengths(content: bytes, where: str) -> dict[str, list[Runs]]:
    """Return the runs by image name. An image whose rows are all blank has an empty list."""
    found: dict[str, list[Runs]] = {}
    table = find_table(decoded(content), where, is_runs_header)
    if table is None:
        raise LonghaulError(
            f"{where} has no header like ImageId,ClassId,EncodedPixels. Name a CSV with those "
            "columns."
        )
    hint = "Put spaces between the numbers of EncodedPixels"
    for line, cells in table.records((IMAGE_ID, CLASS_ID, PIXELS, BOTH_IDS), hint):
        at = table.at(line)
        image, class_id = cells.get(IMAGE_ID, ""), cells.get(CLASS_ID, "1")
        if BOTH_IDS in cells:
            image, _, class_id = cells[BOTH_IDS].rpartition("_")
        if not image:
            raise LonghaulError(f"{at} names no image. Fill it in, or remove the line.")
        runs = found.setdefault(image, [])
        if cells[PIXELS].lower() in EMPTY_CELLS:
            continue
        number = re.fullmatch(r"0*([1-9][0-9]{0,2})(?:[.,]0+)?", class_id)
        if not number or int(number[1]) > MAX_CLASSES:
            raise LonghaulError(
                f"{at} has the ClassId {class_id!r}. Give a number from 1 to {MAX_CLASSES}."
            )
        text = " ".join(cells[PIXELS].split())
        if text.count(" ") % 2 == 0 or not re.fullmatch(r"(?:[0-9]{1,15}(?: |$))++", text):
            raise LonghaulError(
                f"{at} has EncodedPixels that end in {text[-30:]!r}. Give pairs of whole numbers: "
                "a start and a length. A spreadsheet may have cut the cell short."
            )
        runs.append(Runs(int(number[1]), text, line))
    return found


def decode_mask(rows: Sequence[Runs], shape: tuple[int, ...], where: str) -> NDArray[np.uint8]:
    """Decode runs into a uint8 (H, W) mask of class ids. Where rows overlap, the later one wins."""
    height, width = shape
    pixels = np.zeros(height * width, np.uint8)
    for row in rows:
        numbers = list(map(int, row.text.split()))
        for start, length in zip(numbers[::2], numbers[1::2], strict=True):
            if start < 1 or start - 1 + length > pixels.size:
                raise LonghaulError(
                    f"{where}, line {row.line}, has the run {start} {length}, but its image of "
                    f"{height}×{width} has the pixels 1 to {pixels.size}. Count from 1, on the "
                    "image at this size."
                )
            pixels[start - 1 : start - 1 + length] = row.class_id
    return np.ascontiguousarray(pixels.reshape(width, height).T)


def is_runs_header(cells: list[str]) -> bool:
    names = set(map(normalise_name, cells))
    return PIXELS in names and bool({IMAGE_ID, BOTH_IDS} & names)
