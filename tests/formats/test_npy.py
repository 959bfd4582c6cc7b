import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from longhaul.errors import LonghaulError
from longhaul.formats.npy import open_npy
from longhaul.formats.spans import Span

NUMBERS = st.sampled_from(["<u2", ">u2", "<f4", ">f8", ">c8", "?"])


@given(arrays.arrays(NUMBERS, arrays.array_shapes(max_dims=4)), st.sampled_from("CF"), st.data())
def test_any_run_of_samples_reads_back_in_any_byte_and_axis_order(values, order, data):
    axes = data.draw(st.integers(1, values.ndim))
    samples = values.reshape(-1, *values.shape[axes:])
    start = data.draw(st.integers(0, len(samples) - 1))
    stop = data.draw(st.integers(start + 1, len(samples)))
    with tempfile.TemporaryDirectory() as folder:
        np.save(Path(folder, "a.npy"), np.asarray(values, order=order))
        array = open_npy(Span(Path(folder, "a.npy")), "a")
        found = array.read(axes, start, stop)
        np.testing.assert_array_equal(array.read_all(), values)
    np.testing.assert_array_equal(found, samples[start:stop])
    assert found.dtype.isnative
    assert found.flags.c_contiguous


@pytest.mark.parametrize(
    ("values", "keep", "message"),
    [
        (np.zeros(100), 500, "is cut off"),
        (np.zeros(100), 20, "is not a NumPy array"),
        (np.zeros(100), 0, "is not a NumPy array"),
        (np.array([{}], object), None, "holds object, not numbers"),
    ],
)
def test_a_file_that_is_no_whole_numeric_array_is_named(tmp_path, values, keep, message):
    path = tmp_path / "a.npy"
    np.save(path, values)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(LonghaulError, match=f"^the scan {message}"):
        open_npy(Span(path), "the scan")
