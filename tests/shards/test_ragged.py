import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from scipy import sparse

from longhaul.errors import LonghaulError
from longhaul.shards import Field, write

SIZES = st.integers(0, 4)
MATRICES = arrays.arrays("i2", st.tuples(SIZES, SIZES), elements=st.integers(0, 2))


def batch_of(folder, samples, kind=None, dtype="i2"):
    dataset = write(folder, samples, fields={"x": Field(dtype, (None, None), kind)})
    return dataset.read(slice(None))["x"]


@given(st.lists(MATRICES, min_size=1, max_size=5), st.sampled_from([None, (None, 6), (4, 5)]))
def test_every_form_of_a_batch_is_what_numpy_or_scipy_makes(tmp_path_factory, samples, shape):
    largest = np.max([sample.shape for sample in samples], axis=0)
    target = [size or most for size, most in zip(shape or (None, None), largest, strict=True)]
    pads = [[(0, n) for n in np.subtract(target, sample.shape)] for sample in samples]
    expected = np.stack(
        [np.pad(*pair, constant_values=-1) for pair in zip(samples, pads, strict=True)]
    )
    for kind in (None, "sparse"):
        batch = batch_of(tmp_path_factory.mktemp("ragged"), samples, kind)
        padded, mask = batch.padded(shape, fill=-1)
        np.testing.assert_array_equal(padded, expected, strict=True)
        np.testing.assert_array_equal(mask, expected >= 0, strict=True)
    rows = expected.clip(0).reshape(len(samples), np.prod(target))
    np.testing.assert_array_equal(batch.tocsr(shape).toarray(), rows)
    np.testing.assert_array_equal(batch.coordinates(), np.nonzero(expected > 0))
    diagonal = sparse.block_diag([sparse.coo_array(sample) for sample in samples])
    np.testing.assert_array_equal(batch.block_diagonal().toarray(), diagonal.toarray())
    np.testing.assert_equal([matrix.toarray() for matrix in batch], samples)


@pytest.mark.parametrize("axis", [0, 1])
def test_samples_join_along_the_axis_that_varies(tmp_path, axis):
    samples = [np.moveaxis(np.arange(2 * n).reshape(n, 2), 0, axis) for n in (3, 0, 1)]
    batch = batch_of(tmp_path, samples)
    joined, owners = batch.concatenated(axis)
    np.testing.assert_array_equal(joined, np.concatenate(samples, axis))
    assert owners.tolist() == [0, 0, 0, 2]
    with pytest.raises(LonghaulError, match="differ on other axes"):
        batch.concatenated(1 - axis)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shape": (2, None)}, r"Sample 1 .* \(3, 1\)"),
        ({"shape": (9,)}, "each axis"),
        ({"shape": 9}, "each axis"),
        ({"fill": np.nan}, "fill holds nan"),
    ],
)
def test_padding_neither_crops_nor_casts(tmp_path, options, message):
    with pytest.raises(LonghaulError, match=message):
        batch_of(tmp_path, [np.ones((1, 1)), np.ones((3, 1))]).padded(**options)


def test_half_precision_reaches_scipy_as_single(tmp_path):
    batch = batch_of(tmp_path, [np.eye(2) / 4], "sparse", "f2")
    assert batch.tocsr().toarray().tolist() == [[0.25, 0, 0, 0.25]]
