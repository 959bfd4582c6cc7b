"""The properties of a local file that planning needs, beyond its checksum.

Run as a program, this prints `needs_geometry` for an HDF5 file, so that planning need not import
h5py.
"""

import sys
from pathlib import Path

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.formats.headers import find_heading
from longhaul.formats.signatures import format_of
from longhaul.formats.spans import Span
from longhaul.formats.units import METRES, parse_unit
from longhaul.tables import decoded

HEADING_BYTES = 2**20
# The energy, the distance, and the two sides of the detector's pixel.
WHOLE_GEOMETRY = 4


def needs_geometry(span: Span) -> bool:
    """Return whether the file has lengths, but not the geometry to convert them to pixels."""
    try:
        if format_of(span) == "HDF5":
            return _hdf5_needs_geometry(span)
        head = span.head(HEADING_BYTES)
        # Cut at a line end: a truncated character would defeat the detection of the encoding.
        head = (
            head[: head.rfind(b"\n") + 1] if len(head) == HEADING_BYTES and 0 not in head else head
        )
        return format_of(span) == "text" and bool(
            METRES.keys() & find_heading(decoded(head), "").units
        )
    except LonghaulError:
        return False  # The job will report the error.


def _hdf5_needs_geometry(span: Span) -> bool:
    from longhaul.formats.hdf5_tree import links_in, local_datasets, opened
    from longhaul.formats.scans import read_scan

    with opened(span, "") as root:
        nodes = (root.get(path) for path, _ in local_datasets(root, links_in(root)))
        has_lengths = any(node and parse_unit(node.unit) in METRES for node in nodes)
    scan = read_scan(span, None, "")
    return (
        bool(has_lengths or (scan and scan.unit))
        and len(scan.values if scan else ()) < WHOLE_GEOMETRY
    )


def was_misread(span: Span, *, as_frames: bool) -> bool:
    """Return whether version 4 of the prepare stage may have read this file differently.

    For example, given a single image where frames were expected, it took each row for a frame.
    """
    if (kind := format_of(span)) not in ("TIFF", "PNG"):
        return False
    try:
        return (
            _tiff_was_misread(span, as_frames)
            if kind == "TIFF"
            else as_frames or _png_was_misread(span)
        )
    except Exception:  # Pillow raises many types; the job will report the error
        return True


def _png_was_misread(span: Span) -> bool:
    from PIL import Image

    from longhaul.formats.pictures import LOW_BYTES, is_inverted

    with span.open() as stream, Image.open(stream, formats=("PNG",)) as image:
        if image.tile[0].args in LOW_BYTES or getattr(image, "n_frames", 1) > 1:
            return True
        return image.mode == "P" and is_inverted(np.reshape(image.getpalette() or [], (-1, 3)))


def _tiff_was_misread(span: Span, as_frames: bool) -> bool:
    from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC

    from longhaul.formats.tiff import layout_of, opened_tiff

    with opened_tiff(span, "") as file:
        layout, page = layout_of(file, ""), file.pages.first
        is_grey = page.photometric == PHOTOMETRIC.MINISBLACK and page.samplesperpixel == 1
        alphas = [
            (),
            *[(EXTRASAMPLE.UNASSALPHA,)] * (page.dtype == np.uint8 and not file.is_shaped),
        ]
        is_colour = page.photometric == PHOTOMETRIC.RGB and page.extrasamples in alphas
        return not (
            (is_grey or (is_colour and layout.axes == "YXS"))
            and "C" not in layout.axes
            # Version 4 read only the first image of a stack that has one page of tags, or too small
            # a count in its header.
            and np.prod(layout.shape) == len(file.pages) * page.size == file.series[0].size
            and list(layout.pages) == sorted(layout.pages)
            and page.tags.valueof("Orientation", 1) == 1
            and page.bitspersample not in (2, 4)
            and page.dtype != np.int8
            and page.compression != COMPRESSION.JPEG
            and not (as_frames and len(layout.shape) == 2)
        )


if __name__ == "__main__":
    print(needs_geometry(Span(Path(sys.argv[1]))))
