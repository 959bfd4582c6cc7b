import numpy as np
import pytest
import tifffile
from PIL import Image

from longhaul.errors import LonghaulError
from longhaul.formats.pictures import as_mask, read_picture
from longhaul.formats.spans import Span
from tests.pictures import grey, save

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


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
@pytest.mark.parametrize("kept", [0.02, 0.3, 0.9])
def test_a_cut_off_image_is_refused_by_name(tmp_path, name, kept):
    path = save(tmp_path / name, grey(0, (64, 64)))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(LonghaulError, match=f"{name} .*Get a whole copy"):
        read(path)


def test_a_stack_is_not_taken_for_its_first_page(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.stack([GREY] * 5))
    with pytest.raises(LonghaulError, match="a stack of 5 pages"):
        read(tmp_path / "a.tif")
