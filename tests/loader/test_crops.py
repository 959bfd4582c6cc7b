from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

from longhaul.errors import LonghaulError
from longhaul.formats import crops
from longhaul.loader import Crops, Loader, preload
from tests.crops import HEADER, ROWS, expected, write_images


@pytest.fixture
def index(tmp_path):
    return write_images(tmp_path)


def test_a_sample_is_each_folders_crop_less_the_background(index):
    dataset = Crops(index)
    for way in (dataset, preload(dataset)):
        np.testing.assert_equal(list(way), [expected(row) for row in ROWS])
        assert next(iter(Loader(way, 4)))["real"].dtype == np.float32
    other = Crops(index, {"image": index.parent / "real"})
    np.testing.assert_equal(other[-1], {"image": expected(ROWS[-1])["real"]})


@pytest.mark.parametrize("read", [lambda d: d.read(slice(None)), lambda d: preload(d, workers=2)])
def test_each_image_is_opened_once(index, read):
    with patch.object(crops, "open_array", wraps=crops.open_array) as opened:
        read(Crops(index))
    assert list(Counter(call.args[0] for call in opened.mock_calls).values()) == [1] * 6


def test_an_image_that_was_written_again_is_preloaded_again(index):
    before = preload(Crops(index))
    np.savez(index.parent / "real" / "é0.npz", np.zeros((9, 12)))
    assert preload(Crops(index))[0]["real"].max() == -100 != before[0]["real"].max()


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: text.replace(",", "\t").encode("utf-16"),
        lambda text: text.replace(",", ";").replace(".5", ",5").encode("cp1252"),
        lambda text: f"Crops of run 3\n\n{text}\n,,,\n".replace(",", ", ").encode(),
        lambda text: text.replace(HEADER, HEADER.upper()).replace(".npz", "").encode(),
    ],
)
def test_an_index_reads_the_same_however_it_was_saved(index, saved):
    index.write_bytes(saved(index.read_text()))
    np.testing.assert_equal(list(Crops(index)), [expected(row) for row in ROWS])


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("9,é0.npz,8,0,2,3,0", "line 10, reaches outside .*fake/é0.npz, which is 9 × 12"),
        ("9,é0.npz,-1,0,2,3,0", "line 10, has '-1' for x"),
        ("9,é0.npz,0,1.000,2,3,0", "line 10, has '1.000' for y"),
        ('9,é0.npz,0,0,2,3,"1,234"', "line 10, has '1,234' for bkg"),
        ("9,é0.npz,0,0,2,3", "line 10, has '' for bkg"),
        ("9,é0.npz,0,0,2,3,0,5", "more cells than the header"),
        ("9,é0.npz,0,0,3,2,0", "Give all one size"),
        ("9,other.npz,0,0,2,3,0", "line 10, names other.npz, which is not in .*fake"),
    ],
)
def test_a_wrong_row_is_named_by_its_line(index, row, message):
    index.write_text(index.read_text() + row)
    with pytest.raises(LonghaulError, match=message):
        preload(Crops(index))


def test_a_cut_image_and_a_file_that_is_no_index_are_named(index):
    image = index.parent / "real" / "é1.npz"
    image.write_bytes(image.read_bytes()[:-9])
    with pytest.raises(LonghaulError, match=r"real/é1\.npz is not a whole"):
        preload(Crops(index))
    with pytest.raises(LonghaulError, match=r"é1\.npz (has no header|is not a CSV)"):
        Crops(image)
