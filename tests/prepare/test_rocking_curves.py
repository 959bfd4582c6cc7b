"""One image an angle, read as volumes."""

import numpy as np
import pytest
import tifffile

from longhaul.errors import LonghaulError
from longhaul.fetch.lists.reading import expand_range
from longhaul.formats.members import Files, members_of
from longhaul.prepare.fields import ArrayField, MembersField
from longhaul.prepare.samples import Samples
from longhaul.prepare.segmentation import member_samples
from longhaul.store.listings import Listing


def files_of(folder, images):
    for name, image in images.items():
        (folder / name).parent.mkdir(exist_ok=True)
        tifffile.imwrite(folder / name, image, photometric="minisblack")
    listing = Listing(folder, {name: (name, None) for name in images})
    return Files("d", {"f": members_of(listing)})


def curves(folder, names, **others):
    """The frames hold 1, 2, 3 and so on."""
    frames = {name: np.full((2, 3), n, "u2") for n, name in enumerate(names.split(), 1)}
    files = files_of(folder, frames | others)
    samples = member_samples({"intensity": MembersField(file="f", members="*")}, files)
    return [samples.read(row)["intensity"][0, :, 0, 0].tolist() for row in samples.rows]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("a_8.tif a_9.TIF a_10.tif notes.txt", [[1, 2, 3]]),
        ("a_01.tif a_02.tif a_04.tif a_05.tif", [[1, 2, 0, 3, 4]]),
        ("a_0.tif a_5.tif a_10.tif", [[1, 2, 3]]),
        ("th_-0.05.tif th_0.tif th_0.05.tif th_0.1.tif", [[1, 2, 3, 4]]),
        ("a_9_1200.tif a_10_1207.tif a_11_1219.tif", [[1, 2, 3]]),
        ("S9_1.tif S9_2.tif S10_1.tif S10_2.tif", [[1, 2], [3, 4]]),
        ("a/1.tif a/2.tif b/1.tif b/2.tif b/3.tif", [[1, 2], [3, 4, 5]]),
    ],
)
def test_each_series_is_a_volume_with_every_angle_in_its_place(tmp_path, names, expected):
    assert curves(tmp_path, names) == expected


@pytest.mark.parametrize(
    ("names", "others", "message"),
    [
        ("a1.tif a2.tif dark.tif", {}, r"dark.tif\) belongs to no series"),
        ("a1.tif a2.tif a3.tif a900.tif", {}, "span 900 frames, of which only 4"),
        ("a1.tif a2.tif", {"a3.tif": np.ones((3, 3), "u2")}, r"a3.tif\) holds uint16 of shape"),
    ],
)
def test_a_file_that_is_no_frame_of_the_curve_is_named(tmp_path, names, others, message):
    with pytest.raises(LonghaulError, match=message):
        curves(tmp_path, names, **others)


def test_in_a_stack_of_pages_what_is_masked_or_nan_is_missing_and_not_zero(tmp_path):
    pages, mask = np.ones((5, 2, 3), "f4"), np.zeros((2, 3), "u1")
    pages[2, 0, 0], mask[1, 2] = np.nan, 1
    files = files_of(tmp_path, {"scan.tif": pages, "mask.tif": mask})
    field = ArrayField(file="f", member="scan.tif", mask={"file": "f", "member": "mask.tif"})
    pages[:, 1, 2] = np.nan
    np.testing.assert_array_equal(
        Samples({"intensity": field}, files).read(0, 1)["intensity"][0], pages
    )


def test_a_range_in_an_address_keeps_its_digits_and_must_rise():
    def names(text):
        return [
            each.url.removeprefix("http://localhost/")
            for each in expand_range(f"http://localhost/{text}", "")
        ]

    assert names("a_{008..010}.tif") == ["a_008.tif", "a_009.tif", "a_010.tif"]
    assert names("{9..10}") == ["9", "10"]
    for text in ("{3..1}", "{1..2}/{1..2}", "{0..999999999}"):
        with pytest.raises(LonghaulError, match="needs one range"):
            names(text)
