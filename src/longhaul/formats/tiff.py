"""Reads TIFF images and stacks: the raw stored values, on the axes that the file declares."""

import logging
import math
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC, TIFF, TiffFile, TiffPage

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, require_numbers
from longhaul.formats.limits import allocating, out_of_memory, require_plausible
from longhaul.formats.npy import contiguous_array
from longhaul.formats.spans import Span

# ImageJ's limit for a composite image.
MAX_COMPOSITE_CHANNELS = 8

_reading = threading.local()


def _capture_errors(record: logging.LogRecord) -> bool:
    """Capture tifffile's log. For a truncated stack it only logs, and returns the pages it has."""
    errors = getattr(_reading, "errors", None)
    if errors is not None and record.levelno >= logging.ERROR:
        errors.append(record.getMessage())
    return errors is None


logging.getLogger("tifffile").addFilter(_capture_errors)


@dataclass(frozen=True)
class Layout:
    shape: tuple[int, ...]
    axes: str  # tifffile's letters: C and S are channels; I and Q are undeclared axes
    pages: Sequence[int] = ()  # the pages' indices in the file
    offset: int | None = None  # instead of `pages`, if all the data is contiguous


@dataclass(frozen=True)
class _PagedArray(Array):
    span: Span
    pages: Sequence[int]

    @property
    def read_together(self) -> int:
        """Each read follows the chain of pages from the first, at about a 32nd of their cost."""
        return math.prod(self.shape) // 32

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        size, each = self._sample_size(sample_axes), math.prod(self.shape) // len(self.pages)
        first, skipped = divmod(start * size, each)
        numbers = self.pages[first : -(-stop * size // each)]
        with opened_tiff(self.span, self.label) as file:
            values = _decoded(file, numbers, self.span, self.label).reshape(len(numbers) * each)
        return values[skipped : skipped + (stop - start) * size]


def open_tiff(span: Span, where: str) -> Array:
    with opened_tiff(span, where) as file:
        layout, page = layout_of(file, where), file.pages.first
        array, axes = array_in(file, layout, span, where), layout.axes
        # Unless it is given the axes, tifffile saves a stack of three or four images as colour
        # planes, and any ImageJ or OME stack as channels. Undo that.
        if file.is_shaped and "axes" not in (file.shaped_metadata or [{}])[0]:
            axes = axes.replace("SYX", "QYX")
        is_long = "C" in axes and layout.shape[axes.index("C")] > MAX_COMPOSITE_CHANNELS
        if is_long and page.software == "tifffile.py":
            axes = axes.replace("C", "Q")
    if axes.endswith("S"):
        *stack, rows, columns, samples = range(len(axes))
        array, axes = array.transposed((*stack, samples, rows, columns)), f"{axes[:-3]}SYX"
    channels = tuple(n for n, axis in enumerate(axes) if axis in "CS" and array.shape[n] > 1)
    return replace(array, channel_axes=channels, holds_images=True)


def layout_of(file: TiffFile, where: str) -> Layout:
    """Return the image's shape, axes and pages, ignoring thumbnails and reduced pyramid levels."""
    count = _count_pages(file)
    series = [each for each in file.series if not each.keyframe.is_reduced] or file.series
    first, page = series[0], file.pages.first
    if len(series) == 1 and first.dataoffset is not None and first.size >= count * page.size:
        return Layout(first.shape, first.axes, offset=first.dataoffset)
    pages = [each for each in map(_as_page, file.pages) if page.is_reduced or not each.is_reduced]
    if len({(each.shape, each.dtype) for each in pages}) > 1:
        raise LonghaulError(f"{where} has pages of several sizes or types. Save one stack.")
    numbers = {each.offset: each.index for each in pages}
    declared = [numbers.get(each.offset, -1) if each else -1 for one in series for each in one]
    is_complete = sorted(declared) == list(numbers.values())
    is_complete &= sum(each.size for each in series) == len(pages) * page.size
    if is_complete and len(series) == 1:
        return Layout(first.shape, first.axes, declared)
    if not any("C" in each.axes for each in series):
        # A detector that appends frames one by one creates a series for each.
        return Layout((len(pages), *page.shape), f"I{page.axes}", list(numbers.values()))
    if not is_complete or len({(each.shape, each.axes) for each in series}) > 1:
        raise LonghaulError(
            f"{where} declares channels that its pages do not fit, or that lie in other files. "
            "Save it as one hyperstack."
        )
    return Layout((len(series), *first.shape), f"I{first.axes}", declared)


def _as_page(page: TiffPage | tifffile.TiffFrame) -> TiffPage:
    return page.aspage()


def array_in(file: TiffFile, layout: Layout, span: Span, where: str) -> Array:
    """Return a lazy array of the given layout. It outlives the open file."""
    dtype = np.dtype(file.series[0].dtype).newbyteorder(file.byteorder)
    if layout.offset is not None:
        return contiguous_array(span, layout.offset, layout.shape, dtype, where)
    require_numbers(dtype, where)
    require_plausible(layout.shape, dtype.itemsize, span.length(), where)
    return _PagedArray(layout.shape, dtype, span, layout.pages, label=where)


def _decoded(file: TiffFile, numbers: Sequence[int], span: Span, where: str) -> NDArray[Any]:
    """Decode pages, after checking the sizes of each page and its tiles, which may be larger."""
    pages = [file.pages[number].aspage() for number in numbers]
    for page in pages:
        for shape in (page.shape, page.chunks):
            require_plausible(shape, -(-page.bitspersample // 8), span.length(), where)
    largest = max(max(p.size, math.prod(p.chunks)) * p.bitspersample // 8 for p in pages)
    with allocating(largest, where):
        if _needs_pillow(pages[0], file.byteorder):
            return np.stack(list(_decode_with_pillow(span, pages)))
        return np.stack([page.asarray() for page in pages])


def _needs_pillow(page: TiffPage, byteorder: str) -> bool:
    """Return whether to decode with Pillow: tifffile needs imagecodecs for LZW and others."""
    has_codecs = page.compression in TIFF.DECOMPRESSORS and page.predictor in (1, 2)
    if has_codecs and page.bitspersample not in (2, 4):
        return False
    if page.photometric == PHOTOMETRIC.RGB:
        is_plain = page.extrasamples in ((), (tifffile.EXTRASAMPLE.UNASSALPHA,))
        return is_plain and page.dtype == np.uint8
    if page.samplesperpixel > 1:
        return page.extrasamples == (tifffile.EXTRASAMPLE.UNASSALPHA,) and page.dtype == np.uint8
    exact = (bool, np.uint8, np.uint16, *([np.int16, np.int32, np.float32] * (byteorder == "<")))
    return page.dtype in exact


def _decode_with_pillow(span: Span, pages: Sequence[TiffPage]) -> Iterator[NDArray[Any]]:
    """Yield the pages' raw values, undoing Pillow's rotation and scaling for display."""
    from PIL import Image

    with span.open() as stream, Image.open(stream, formats=("TIFF",)) as image:
        for page in pages:
            image.seek(page.index)
            if math.prod(image.size) * len(image.getbands()) != page.size:
                raise ValueError(f"page {page.index} states two sizes")
            values, orientation = np.atleast_3d(np.asarray(image)), page.tags.valueof("Orientation")
            values = apply_orientation(
                values.transpose(2, 0, 1), {6: 8, 8: 6}.get(orientation, orientation)
            )
            if page.photometric == PHOTOMETRIC.MINISWHITE and image.mode in ("1", "L"):
                values = ~values
            if image.mode == "L" and page.bitspersample < 8:
                values = values // (255 // (2**page.bitspersample - 1))
            values = values.transpose(1, 2, 0) if page.axes.endswith("S") else values
            # Pillow stores True as the byte 255.
            yield values != 0 if image.mode == "1" else values.astype(page.dtype)


def apply_orientation(images: NDArray[Any], orientation: int | None) -> NDArray[Any]:
    """Apply a TIFF or EXIF orientation tag to images of shape (..., H, W)."""
    images = images.swapaxes(-1, -2) if orientation in (5, 6, 7, 8) else images
    down, across = (-1 if orientation in each else 1 for each in ((3, 4, 7, 8), (2, 3, 6, 7)))
    return images[..., ::down, ::across]


def _count_pages(file: TiffFile) -> int:
    """Count the pages, and reject a cycle of page offsets, which tifffile would follow for ever."""
    form, stream = file.tiff, file.filehandle
    offset, seen = file.pages.first.offset, set()
    # Other errors in the chain are left to tifffile.
    with suppress(struct.error):
        while 0 < offset < stream.size:
            if offset in seen:
                raise ValueError("its pages lead round in a circle")
            seen.add(offset)
            stream.seek(offset)
            (tags,) = struct.unpack(form.tagnoformat, stream.read(form.tagnosize))
            stream.seek(min(offset + form.tagnosize + tags * form.tagsize, stream.size))
            (offset,) = struct.unpack(form.offsetformat, stream.read(form.offsetsize))
    return len(seen)


@contextmanager
def opened_tiff(span: Span, where: str) -> Iterator[TiffFile]:
    _reading.errors = errors = list[str]()
    # Given a real file, tifffile would open the files that an OME or Micro-Manager header names.
    with replace(span, size=span.length()).open() as stream:
        try:
            with TiffFile(stream) as file:
                yield file
        except LonghaulError:
            raise
        except MemoryError:
            raise out_of_memory(where) from None
        except Exception as error:  # each of tifffile's codecs has its own exception types
            errors.append(str(error))
        finally:
            _reading.errors = None
    if errors:
        needs_codec = "imagecodecs" in errors[0]
        hint = "Install that, or save it uncompressed" if needs_codec else "Get a whole copy"
        raise LonghaulError(f"{where} cannot be read as a TIFF ({errors[0]}). {hint}.")
