"""TIFF images and stacks."""

import logging
import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.npy import plain_array
from longhaul.formats.spans import Span

_reading = threading.local()


def _note_errors(record: logging.LogRecord) -> bool:
    """Of a cut-off stack, tifffile only logs an error, and gives the pages that are left."""
    faults = getattr(_reading, "faults", None)
    if faults is not None and record.levelno >= logging.ERROR:
        faults.append(record.getMessage())
    return faults is None


logging.getLogger("tifffile").addFilter(_note_errors)


@dataclass(frozen=True)
class _PagedArray(Array):
    span: Span
    page_size: int
    where: str

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        size = self._sample_size(sample_axes)
        first, skipped = divmod(start * size, self.page_size)
        with opened_tiff(self.span, self.where) as file:
            numbers = range(first, math.ceil(stop * size / self.page_size))
            if _is_for_pillow(file):
                pages = np.stack(list(_by_pillow(self.span, numbers)))
            else:
                pages = np.stack([file.pages[number].asarray() for number in numbers])
        return pages.reshape(-1)[skipped : skipped + (stop - start) * size]


def _is_for_pillow(file: tifffile.TiffFile) -> bool:
    """tifffile needs a further package for LZW. Pillow reads these types exactly."""
    page = file.pages.first
    is_lacking = page.compression not in tifffile.TIFF.DECOMPRESSORS
    exact = (np.uint8, np.uint16, *([np.int32, np.float32] if file.byteorder == "<" else []))
    is_plain = page.photometric == tifffile.PHOTOMETRIC.MINISBLACK and page.samplesperpixel == 1
    is_upright = page.tags.valueof("Orientation", 1) == 1 and page.bitspersample % 8 == 0
    return is_lacking and is_plain and is_upright and page.dtype in exact


def _by_pillow(span: Span, numbers: range) -> Iterator[NDArray[Any]]:
    from PIL import Image

    with span.open() as stream, Image.open(stream, formats=("TIFF",)) as image:
        for number in numbers:
            image.seek(number)
            yield np.asarray(image)


def open_tiff(span: Span, where: str) -> Array:
    with opened_tiff(span, where) as file:
        series, page = file.series[0], file.pages.first
        if page.axes.endswith("S"):
            raise LonghaulError(f"{where} is a colour image. Save one number for each pixel.")
        shape, dtype = tuple(series.shape), np.dtype(series.dtype).newbyteorder(file.byteorder)
        if len(file.series) == 1 and series.dataoffset is not None:
            return plain_array(span, series.dataoffset, shape, dtype, where)
        if len({(each.shape, each.dtype) for each in file.pages}) > 1:
            raise LonghaulError(f"{where} has pages of several sizes or types. Save one stack.")
        # A detector that appends its frames one by one makes a series of each.
        if math.prod(shape) != len(file.pages) * page.size:
            shape = (len(file.pages), *page.shape)
        return _PagedArray(shape, dtype, span, page.size, where)


@contextmanager
def opened_tiff(span: Span, where: str) -> Iterator[tifffile.TiffFile]:
    _reading.faults = faults = list[str]()
    with span.open() as stream:
        try:
            with tifffile.TiffFile(stream) as file:
                yield file
        except LonghaulError:
            raise
        except Exception as error:  # each of its codecs has errors of its own
            faults.append(str(error))
        finally:
            _reading.faults = None
    if faults:
        needs_codec = "imagecodecs" in faults[0]
        cure = "Install that, or save it uncompressed" if needs_codec else "Get a whole copy"
        raise LonghaulError(f"{where} cannot be read as a TIFF ({faults[0]}). {cure}.")
