"""Reads an image or a mask from a file of its own."""

import io
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import MAX_CHANNELS_LAST
from longhaul.formats.limits import MAX_BYTES_AT_ONCE, allocating, require_plausible
from longhaul.formats.signatures import format_of
from longhaul.formats.spans import Span
from longhaul.formats.tiff import Layout, apply_orientation, array_in, layout_of, opened_tiff

# Pillow's default limit is below the size of a stitched micrograph.
Image.MAX_IMAGE_PIXELS = MAX_BYTES_AT_ONCE
WHITE = 255
# JPEG blurs the edges of a black and white mask, but rarely by more grey levels than this.
JPEG_TOLERANCE = 56
MAX_JPEG_GREY_FRACTION = 0.05
# For these 16-bit PNG modes Pillow keeps only the high byte. Decoding again in the mapped mode
# gives the low byte.
LOW_BYTES = {"RGB;16B": "RGB;16L", "RGBA;16B": "RGBA;16L", "LA;16B": "RGBA"}
# These colour spaces are neither plain bands nor RGB, so Pillow is used to convert them.
_COLOUR_SPACES = (PHOTOMETRIC.SEPARATED, PHOTOMETRIC.YCBCR, PHOTOMETRIC.CIELAB)


@dataclass(frozen=True)
class Picture:
    colours: NDArray[Any]  # (channels, H, W)
    # (H, W) palette indices, unless the palette is all grey
    indices: NDArray[np.uint8] | None = None
    is_opaque: bool = True
    is_lossy: bool = False
    if_alpha: "Picture | None" = None  # the same image if its last band is read as alpha


def read_picture(span: Span, where: str) -> Picture:
    if (kind := format_of(span)) == "TIFF":
        with opened_tiff(span, where) as file:
            layout, page = layout_of(file, where), file.pages.first
            _require_one_image(layout, where)
            if page.photometric not in _COLOUR_SPACES or page.bitspersample != 8:
                return _from_tiff(file, layout, span, where)
    try:
        with span.open() as stream, allocating(span.length(), where):
            content = stream.read()
        # Decoding alone does not verify a PNG's checksums.
        _opened(content, kind).verify()
        image = _opened(content, kind)
        # Cameras may append preview frames to a JPEG.
        if kind not in ("JPEG", "TIFF") and (frames := getattr(image, "n_frames", 1)) > 1:
            raise LonghaulError(f"{where} is an animation of {frames} frames. Save each by itself.")
        pixel_bytes = 1 if image.mode == "L" else 4
        require_plausible(image.size[::-1], pixel_bytes, span.length(), where)
        with allocating(math.prod(image.size) * pixel_bytes, where):
            return _from_pillow(image, content)
    except LonghaulError:
        raise
    except Exception as error:  # each of Pillow's decoders has its own exception types
        cause = "" if isinstance(error, UnidentifiedImageError) else f" ({error})"
        raise LonghaulError(f"{where} is a damaged image{cause}. Get a whole copy.") from None


def _opened(content: bytes, kind: str) -> ImageFile.ImageFile:
    return Image.open(io.BytesIO(content), formats=("PPM" if kind == "Netpbm" else kind,))


def _from_pillow(image: ImageFile.ImageFile, content: bytes) -> Picture:
    codec, _, offset, stored_as = image.tile[0] if image.tile else (None, None, 0, None)
    is_lossy = image.format in ("JPEG", "MPO") or image.info.get("compression") == "jpeg"
    is_lossy |= image.format == "WEBP" and b"VP8 " in content[:4096]
    if codec == "ppm" and isinstance(stored_as, tuple):
        # Pillow would rescale these values to the full range of their dtype.
        shape = (image.height, image.width, len(image.getbands()))
        dtype = np.dtype("u1" if stored_as[-1] <= WHITE else ">u2")
        values = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
        return Picture(values.transpose(2, 0, 1).astype(dtype.newbyteorder("=")))
    ImageOps.exif_transpose(image, in_place=True)
    if image.format == "PNG" and stored_as in LOW_BYTES:
        again = _opened(content, "PNG")
        again.tile = [each._replace(args=LOW_BYTES[stored_as]) for each in again.tile]
        ImageOps.exif_transpose(again, in_place=True)
        high, low = (np.asarray(each).transpose(2, 0, 1) for each in (image, again))
        if stored_as == "LA;16B":
            high, low = low[::2], low[1::2]
        bands = high.astype(np.uint16) << 8 | low
        return Picture(bands) if len(bands) == 3 else _without_alpha(bands, len(bands) - 1)
    if image.mode == "L" or image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        dtype = np.dtype(np.uint16) if image.format == "PPM" and image.mode == "I" else values.dtype
        return Picture(values[None].astype(dtype.newbyteorder("=")), is_lossy=is_lossy)
    *colours, alpha = np.moveaxis(np.asarray(image.convert("RGBA")), -1, 0)
    is_opaque = bool(alpha.min() == alpha.max())
    if image.mode == "P":
        palette = np.reshape(image.getpalette() or [], (-1, 3))
        return _with_palette(np.asarray(image), palette, np.stack(colours), is_opaque=is_opaque)
    return Picture(
        np.stack(colours[: 1 if image.mode in ("1", "LA") else 3]), None, is_opaque, is_lossy
    )


def _with_palette(
    indices: NDArray[Any], palette: NDArray[Any], colours: NDArray[Any], *, is_opaque: bool = True
) -> Picture:
    if is_inverted(palette):
        return Picture(indices[None], None, is_opaque)
    if not np.ptp(palette, 1).any():
        return Picture(colours[:1], None, is_opaque)
    return Picture(colours, indices, is_opaque)


def is_inverted(palette: NDArray[Any]) -> bool:
    """Return whether this is the inverted look-up table that Fiji uses to show masks."""
    return len(palette) == WHITE + 1 and bool((np.arange(WHITE, -1, -1) == palette.T).all())


def _without_alpha(bands: NDArray[Any], place: int) -> Picture:
    return Picture(np.delete(bands, place, 0), None, bool(bands[place].min() == bands[place].max()))


def _has_channels_last(layout: Layout) -> bool:
    """Return whether this looks like an (H, W, C) array that was saved without axis metadata."""
    return layout.axes == "QYX" and layout.shape[-1] <= MAX_CHANNELS_LAST < layout.shape[0]


def _require_one_image(layout: Layout, where: str) -> None:
    sides = zip(layout.axes, layout.shape, strict=True)
    count = math.prod(side for axis, side in sides if axis not in "CSYX")
    if count > 1 and not _has_channels_last(layout):
        raise LonghaulError(
            f"{where} is a stack of {count} images. Name it with `member` in place of `members`; "
            "or, if its pages are channels, save it as a hyperstack that says so."
        )


def _from_tiff(file: TiffFile, layout: Layout, span: Span, where: str) -> Picture:
    page, values = file.pages.first, array_in(file, layout, span, where).read_all()
    if not values.size or values.dtype.kind == "c":
        raise LonghaulError(f"{where} is {values.dtype} {values.shape}. Save one real image.")
    if layout.axes.endswith("S") or _has_channels_last(layout):
        values = np.moveaxis(values, -1, -3)
    bands = apply_orientation(
        values.reshape(-1, *values.shape[-2:]), page.tags.valueof("Orientation")
    )
    # In ImageJ, a palette only affects how the values are displayed.
    if page.photometric == PHOTOMETRIC.PALETTE and not file.is_imagej and page.bitspersample <= 8:
        palette, indices = np.asarray(page.colormap).T, bands[0].astype(np.uint8)
        palette = (palette >> 8 * bool(palette.max() > WHITE)).astype(np.uint8)
        return _with_palette(indices, palette, palette.T[:, indices])
    if bands.dtype == bool:
        bands = bands * np.uint8(WHITE)
    extras = enumerate(page.extrasamples, page.samplesperpixel - len(page.extrasamples))
    alpha = next((n for n, kind in extras if kind != EXTRASAMPLE.UNSPECIFIED), None)
    if alpha is not None and len(bands) == page.samplesperpixel:
        picture = _without_alpha(bands, alpha)
        # tifffile labels the fourth band of any array as alpha.
        is_array = file.is_shaped and page.photometric == PHOTOMETRIC.RGB
        return picture if picture.is_opaque or not is_array else Picture(bands, if_alpha=picture)
    return Picture(bands, is_lossy=page.compression == COMPRESSION.JPEG)


def as_mask(picture: Picture, where: str) -> NDArray[np.uint8]:
    """Return uint8 (H, W) palette indices or grey levels. White is 255 at any bit depth."""
    picture = picture.if_alpha or picture
    if picture.indices is not None:
        return picture.indices
    mask = picture.colours[0]
    is_coloured = (picture.colours != mask).any()
    if is_coloured and picture.is_lossy:
        is_coloured = np.ptp(picture.colours, axis=0).max() > JPEG_TOLERANCE
    if is_coloured or not (picture.is_opaque or mask.min() < mask.max()):
        raise LonghaulError(
            f"{where} marks its classes by colour or transparency. Save it in grey, or with a "
            "palette."
        )
    if picture.is_lossy:
        drift = np.minimum(mask, WHITE - mask)
        is_faint = 0 < mask.max() <= WHITE // 2
        if is_faint or (drift > JPEG_TOLERANCE).mean() > MAX_JPEG_GREY_FRACTION:
            raise LonghaulError(
                f"{where} is not black and white, and its compression has blurred its "
                "classes. Save the masks as PNG."
            )
        mask = np.where(mask > WHITE // 2, WHITE, 0)
    if mask.dtype == np.uint16 and np.isin(mask, (0, 2**16 - 1)).all():
        mask = mask >> 8
    classes = mask.clip(0, WHITE).astype(np.uint8) if mask.dtype != bool else mask.view(np.uint8)
    if (wrong := mask[classes != mask]).size:
        raise LonghaulError(f"{where} holds {wrong[0]}. Give masks whole numbers from 0 to 255.")
    return np.asarray(classes)
