import numpy as np
import pytest
import tifffile
from PIL import Image

from longhaul.errors import LonghaulError
from longhaul.formats.pictures import as_mask, read_picture
from longhaul.formats.spans import Span
from tests.pictures import deep_png, grey, save

GREY, RGB = grey(0), grey(1, (12, 20, 3))
DEEP, DEEP_RGB = GREY.astype(np.uint16) * 201, RGB.astype(np.uint16) * 201
CLASSES = GREY % 3
DISC = np.hypot(*(np.indices((40, 48)) - 20)) < 13
WHITE_DISC = DISC.astype(np.uint8) * 255
COLOURS = np.array([[0, 0, 0], [128, 0, 0], [0, 128, 0]], np.uint8)


def with_palette(indices, colours):
    image = Image.fromarray(indices)
    image.putpalette(np.ravel(colours).tolist())
    return image


def read(path):
    return read_picture(Span(path), path.name)


@pytest.mark.parametrize("kind", ["png", "tif", "lzw.tif"])
@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        (GREY, GREY),
        (DEEP, DEEP),
        (RGB, RGB),
        (np.dstack([RGB, GREY]), RGB),
        (np.dstack([GREY, GREY // 2]), GREY),
        (with_palette(CLASSES, COLOURS), COLOURS[CLASSES]),
        (DISC, WHITE_DISC),
    ],
    ids=["grey", "16-bit", "rgb", "rgba", "grey-alpha", "palette", "1-bit"],
)
def test_an_image_reads_as_it_is_shown_with_channels_first(tmp_path, kind, saved, expected):
    options = {"compression": "tiff_lzw"} if "lzw" in kind else {}
    found = read(save(tmp_path / f"a.{kind}", saved, **options)).colours
    np.testing.assert_array_equal(found, np.moveaxis(np.atleast_3d(expected), -1, 0), strict=True)


@pytest.mark.parametrize("planar", [False, True])
def test_a_deep_colour_tiff_keeps_all_its_bits(tmp_path, planar):
    first = np.moveaxis(DEEP_RGB, -1, 0)
    layout = {"planarconfig": "separate" if planar else "contig", "byteorder": ">"}
    tifffile.imwrite(tmp_path / "a.tif", first if planar else DEEP_RGB, photometric="rgb", **layout)
    np.testing.assert_array_equal(read(tmp_path / "a.tif").colours, first, strict=True)


def test_a_photograph_is_turned_as_its_camera_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    (found,) = read(save(tmp_path / "a.jpg", GREY, exif=exif, quality=100)).colours
    assert np.abs(found.astype(int) - np.rot90(GREY, -1)).max() <= 2


@pytest.mark.parametrize(
    ("name", "saved", "expected"),
    [
        ("a.png", CLASSES, CLASSES),
        ("a.png", CLASSES.astype(np.uint16), CLASSES),
        ("a.tif", CLASSES.astype(np.float32), CLASSES),
        ("a.png", with_palette(CLASSES, COLOURS), CLASSES),
        ("a.tif", with_palette(CLASSES, COLOURS), CLASSES),
        ("a.png", DISC, WHITE_DISC),
        ("a.png", DISC.astype(np.uint16) * 65535, WHITE_DISC),
        ("a.png", np.dstack([WHITE_DISC] * 3), WHITE_DISC),
        ("a.png", with_palette((~DISC).astype(np.uint8), [[255] * 3, [0] * 3]), WHITE_DISC),
        ("a.gif", CLASSES * 127, CLASSES * 127),
        ("a.gif", DISC, WHITE_DISC),
        ("a.gif", with_palette(CLASSES, COLOURS), CLASSES),
        ("a.bmp", CLASSES, CLASSES),
        ("a.pbm", DISC, WHITE_DISC),
        ("a.webp", WHITE_DISC, WHITE_DISC),
        ("a.jpg", WHITE_DISC, WHITE_DISC),
        ("a.jpg", np.dstack([WHITE_DISC] * 3), WHITE_DISC),
    ],
)
def test_a_mask_gives_the_same_values_however_it_was_saved(tmp_path, name, saved, expected):
    found = as_mask(read(save(tmp_path / name, saved)), name)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    ("name", "saved", "complaint"),
    [
        ("a.png", COLOURS[CLASSES], "by colour"),
        ("a.png", np.dstack([WHITE_DISC * 0, WHITE_DISC]), "transparency"),
        ("a.jpg", DISC.astype(np.uint8) * 2, "not black and white"),
        ("a.jpg", GREY, "not black and white"),
        ("a.png", CLASSES.astype(np.uint16) * 300, "holds [36]00"),
        ("a.tif", DISC.astype(np.float32) / 2, "holds 0.5"),
    ],
)
def test_a_mask_whose_classes_would_be_guessed_is_refused(tmp_path, name, saved, complaint):
    with pytest.raises(LonghaulError, match=f"{name} .*{complaint}"):
        as_mask(read(save(tmp_path / name, saved)), name)


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif", "a.gif", "a.bmp", "a.pgm"])
@pytest.mark.parametrize("kept", [0.02, 0.3, 0.9])
def test_a_cut_off_image_is_refused_by_name(tmp_path, name, kept):
    path = save(tmp_path / name, grey(0, (64, 64)))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(LonghaulError, match=f"{name} .*Get a whole copy"):
        read(path)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"imagej": True, "metadata": {"axes": "ZYX"}},
        {"imagej": True, "metadata": {"axes": "TYX"}, "truncate": True},
        {"ome": True, "metadata": {"axes": "TYX"}},
    ],
)
def test_a_stack_is_not_taken_for_its_first_page(tmp_path, options):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GREY] * 5), **options)
    with pytest.raises(LonghaulError, match="a stack of 5 images"):
        read(tmp_path / "a.tif")


@pytest.mark.parametrize("name", ["a.gif", "a.png"])
def test_an_animation_is_not_taken_for_its_first_frame(tmp_path, name):
    path = save(tmp_path / name, GREY, save_all=True, append_images=[Image.fromarray(~GREY)])
    with pytest.raises(LonghaulError, match="an animation of 2 frames"):
        read(path)


BANDS = grey(2, (6, 12, 20))
GREY_BANDS = {"photometric": "minisblack", "planarconfig": "contig"}


@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("dtype", ["u1", "i1", ">u2", "f4"])
@pytest.mark.parametrize(
    ("count", "is_last", "options"),
    [
        (2, True, GREY_BANDS),
        (6, True, GREY_BANDS | {"tile": (16, 16)}),
        (5, False, {"photometric": "minisblack", "planarconfig": "separate"}),
        (4, True, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (4, False, {"photometric": "rgb", "planarconfig": "separate"}),
        (2, False, {"ome": True, "metadata": {"axes": "CYX"}}),
        (2, True, {}),
        (4, True, {"photometric": "rgb"}),
    ],
)
def test_every_band_of_a_tiff_is_kept(tmp_path, count, is_last, options, dtype, compression):
    bands = BANDS[:count].astype(dtype)
    stored = np.moveaxis(bands, 0, -1) if is_last else bands
    tifffile.imwrite(tmp_path / "a.tif", stored, compression=compression, **options)
    np.testing.assert_array_equal(read(tmp_path / "a.tif").colours, bands)


def test_only_the_sample_that_is_alpha_is_dropped(tmp_path):
    options = {"photometric": "rgb", "extrasamples": ["unassalpha", "unspecified"]}
    tifffile.imwrite(tmp_path / "a.tif", np.moveaxis(BANDS[:5], 0, -1), metadata=None, **options)
    np.testing.assert_array_equal(read(tmp_path / "a.tif").colours, BANDS[[0, 1, 2, 4]])


def test_a_pyramid_or_a_thumbnail_is_no_further_image(tmp_path):
    for subifds in (0, 1):
        with tifffile.TiffWriter(tmp_path / "a.tif") as file:
            file.write(GREY, subifds=subifds or None, metadata=None)
            file.write(GREY[::2, ::2], subfiletype=1, metadata=None)
        np.testing.assert_array_equal(read(tmp_path / "a.tif").colours, [GREY])


INVERTED = np.repeat(np.arange(255, -1, -1, dtype=np.uint8)[:, None], 3, 1)
GREEN = np.outer([0, 257, 0], np.arange(256)).astype(np.uint16)
# Pillow inverts the values as it saves a TIFF in which 0 is white.
WHITE_IS_ZERO = {"tiffinfo": {262: 0}}
LOOK_UP_TABLES = {
    "white.tif": lambda p: tifffile.imwrite(p, WHITE_DISC, photometric="miniswhite"),
    "bits.tif": lambda p: tifffile.imwrite(p, DISC),
    "lzw.tif": lambda p: save(p, ~WHITE_DISC, compression="tiff_lzw", **WHITE_IS_ZERO),
    "fax.tif": lambda p: save(p, ~DISC, compression="group4", **WHITE_IS_ZERO),
    "green.tif": lambda p: tifffile.imwrite(p, WHITE_DISC, imagej=True, colormap=GREEN),
    "palette.tif": lambda p: save(p, with_palette(WHITE_DISC, INVERTED)),
    "palette.png": lambda p: save(p, with_palette(WHITE_DISC, INVERTED)),
    "palette.bmp": lambda p: save(p, with_palette(WHITE_DISC, INVERTED)),
    "palette.gif": lambda p: save(p, with_palette(WHITE_DISC, INVERTED), optimize=False),
}


@pytest.mark.parametrize("name", LOOK_UP_TABLES)
def test_a_look_up_table_changes_no_value(tmp_path, name):
    LOOK_UP_TABLES[name](tmp_path / name)
    picture = read(tmp_path / name)
    np.testing.assert_array_equal(picture.colours, WHITE_DISC[None], strict=True)
    np.testing.assert_array_equal(as_mask(picture, name), WHITE_DISC, strict=True)


@pytest.mark.parametrize(("count", "kept"), [(2, 1), (3, 3), (4, 3)])
def test_a_deep_colour_png_keeps_all_its_bits(tmp_path, count, kept):
    bands = BANDS[:count].astype(np.uint16) * 201
    (tmp_path / "a.png").write_bytes(deep_png(bands))
    np.testing.assert_array_equal(read(tmp_path / "a.png").colours, bands[:kept], strict=True)


@pytest.mark.parametrize(("values", "top"), [(CLASSES, 2), (DEEP >> 4, 4095), (DEEP, 65535)])
def test_a_netpbm_image_is_not_stretched(tmp_path, values, top):
    stored = values.astype(values.dtype.newbyteorder(">")).tobytes()
    (tmp_path / "a.pgm").write_bytes(b"P5\n# mine\n20 12\n%d\n" % top + stored)
    np.testing.assert_array_equal(read(tmp_path / "a.pgm").colours, values[None], strict=True)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_an_image_and_its_mask_are_turned_alike_in_any_format(tmp_path, orientation):
    exif, tag = Image.Exif(), [(274, "H", 1, orientation, True)]
    exif[274] = orientation
    expected = read(save(tmp_path / "a.png", GREY, exif=exif)).colours
    tifffile.imwrite(tmp_path / "deep.tif", GREY.astype(np.uint16), extratags=tag)
    save(tmp_path / "lzw.tif", GREY, compression="tiff_lzw", tiffinfo={274: orientation})
    for name in ("deep.tif", "lzw.tif"):
        np.testing.assert_array_equal(read(tmp_path / name).colours, expected)
