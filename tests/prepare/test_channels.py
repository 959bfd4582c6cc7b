"""A stack's samples are the images that its file declares, each with all its channels."""

import numpy as np
import pytest
import tifffile

from longhaul.config.dataset import Recipe
from longhaul.errors import LonghaulError
from longhaul.prepare.samples import Samples
from longhaul.prepare.segmentation import member_samples
from tests.beamline import files_at
from tests.pictures import grey

IMAGES = grey(0, (5, 3, 6, 7))
ZLIB = {"compression": "zlib"}


def fields_of(name, **settings):
    return Recipe.model_validate({"fields": {name: {"file": "scan"} | settings}}).fields


def read(path, name, **settings):
    samples = Samples(fields_of(name, **settings), files_at(path))
    return samples.read(0, samples.count)[name]


def declaring(axes, values=IMAGES, **options):
    return lambda path: tifffile.imwrite(path, values, metadata={"axes": axes}, **options)


def positions_of_a_stage(path):
    with tifffile.TiffWriter(path, ome=True) as file:
        for image in IMAGES:
            file.write(image, photometric="minisblack", metadata={"axes": "CYX"})


GREY = {"photometric": "minisblack"}
WRITERS = {
    "ImageJ": declaring("TCYX", imagej=True),
    "deflated ImageJ": declaring("ZCYX", imagej=True, **ZLIB),
    "OME, by channel": declaring("CZYX", IMAGES.swapaxes(0, 1), ome=True, **GREY, **ZLIB),
    "OME, a series each": positions_of_a_stage,
    "RGB": lambda path: tifffile.imwrite(path, np.moveaxis(IMAGES, 1, -1), photometric="rgb"),
    "planar RGB": lambda path: tifffile.imwrite(
        path, IMAGES, photometric="rgb", planarconfig="separate", metadata=None
    ),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_channel_is_never_a_sample_or_a_slice(tmp_path, kind):
    WRITERS[kind](path := tmp_path / "a.tif")
    for name in ("image", "frames"):
        np.testing.assert_array_equal(read(path, name), IMAGES, strict=True)
    for name in ("label", "intensity"):
        with pytest.raises(LonghaulError, match=f"fields.{name} takes one number .* declares chan"):
            read(path, name)
    with pytest.raises(LonghaulError, match="declares 3 channels"):
        member_samples(fields_of("intensity", members="*"), files_at(path)).shapes()


def test_sample_axes_overrules_what_a_file_declares(tmp_path):
    declaring("CYX", IMAGES[0], imagej=True)(path := tmp_path / "a.tif")
    np.testing.assert_array_equal(read(path, "frames"), IMAGES[:1])
    np.testing.assert_array_equal(read(path, "frames", sample_axes=1), IMAGES[0])


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (3, {"photometric": "rgb", "planarconfig": "separate"}),
        (9, {"imagej": True}),
        (9, {"ome": True}),
    ],
)
def test_a_stack_that_tifffile_calls_channels_unasked_stays_a_stack(tmp_path, count, options):
    tifffile.imwrite(tmp_path / "a.tif", frames := grey(0, (count, 6, 7)), **options)
    np.testing.assert_array_equal(read(tmp_path / "a.tif", "frames"), frames)


@pytest.mark.parametrize("save", [tifffile.imwrite, np.save])
def test_one_frame_is_not_cut_into_rows(tmp_path, save):
    save(tmp_path / "a.npy", IMAGES[0, 0])
    np.testing.assert_array_equal(read(tmp_path / "a.npy", "frames"), IMAGES[0, :1])
