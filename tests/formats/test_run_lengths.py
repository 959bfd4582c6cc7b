import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from longhaul.errors import LonghaulError
from longhaul.formats.run_lengths import decode_mask, read_run_lengths
from tests.pictures import encoded

HEADER = "ImageId,ClassId,EncodedPixels\n"
PLAIN = HEADER + "é.jpg,1,1 3\né.jpg,4,6 1\n"


def mask(content, shape=(2, 3)):
    content = content.encode() if isinstance(content, str) else content
    return decode_mask(read_run_lengths(content, "t.csv")["é.jpg"], shape, "t.csv")


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.replace("\n", "\r\n").encode("utf-8-sig"),
        PLAIN.replace(",", "\t").encode("utf-16"),
        ("sep=;\n" + PLAIN.replace(",", ";") + ";;\n").encode("cp1252"),
        'Encoded Pixels,note,image_id,class_id\n"1  3 ","a, b",é.jpg,1.0\n6 1,,é.jpg,4\n',
        "ImageId_ClassId,EncodedPixels\né.jpg_1,1 3\né.jpg_2,\né.jpg_3,NaN\né.jpg_4,6 1\n",
    ],
)
def test_pixels_count_from_one_down_the_columns_however_the_table_was_saved(content):
    assert mask(content).tolist() == [[1, 1, 0], [1, 0, 4]]


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2), elements=st.integers(0, 3)))
def test_any_mask_comes_back(classes):
    rows = "".join(f"é.jpg,{n},{encoded(classes == n)}\n" for n in (1, 2, 3))
    np.testing.assert_array_equal(mask(HEADER + rows, classes.shape), classes)


def test_a_cell_may_be_longer_than_the_csv_module_allows():
    text = " ".join(f"{start} 1" for start in range(1, 60_000, 2))
    assert mask(f"{HEADER}é.jpg,1,{text}", (200, 300)).sum() == 30_000


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ("é.jpg,1,0 2", "the run 0 2.*Count from 1"),
        ("é.jpg,1,6 2", "the run 6 2.*pixels 1 to 6"),
        ("é.jpg,1,1 2 5", "pairs of whole numbers"),
        ("é.jpg,1,1 -2", "pairs of whole numbers"),
        ("é.jpg,1,1,2", "more cells than the header"),
        ("é.jpg,0,1 2", "ClassId '0'"),
        ("é.jpg,,1 2", "ClassId ''"),
        (",1,1 2", "names no image"),
        ('é.jpg,1,"1 2', "is not CSV"),
    ],
)
def test_a_bad_row_is_refused_by_its_line(row, complaint):
    with pytest.raises(LonghaulError, match=f"t.csv, line 4, .*{complaint}"):
        mask(PLAIN + row)
