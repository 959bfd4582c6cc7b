import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import resize

from longhaul.prepare.images import Bin, Cast, Crop, FftShift, Resize, Threshold
from longhaul.prepare.step import UnfitError

SIZES = st.tuples(st.integers(2, 90), st.integers(2, 90))


@given(SIZES, SIZES, st.sampled_from(["uint16", "float32", "float64"]))
def test_resize_equals_scikit_image(before, after, dtype):
    frames = np.random.default_rng(0).uniform(1, 1000, (2, *before)).astype(dtype)
    expected = [resize(f, after, preserve_range=True, anti_aliasing=True) for f in frames * 1.0]
    np.testing.assert_allclose(Resize(size=after).apply(frames), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "step",
    [
        Crop(margin=3),
        Crop(size=(5, 8), centre=(9, 4)),
        Bin(factor=(2, 3)),
        Resize(size=(17, 9)),
        FftShift(),
        Threshold(below=40),
        Cast(dtype="uint8"),
    ],
    ids=lambda step: step.step,
)
def test_a_step_foretells_its_shape_and_gives_the_same_bits_in_any_batch(step):
    frames = np.random.default_rng(1).uniform(0, 99, (7, 40, 36)).astype("float32")
    together = step.apply(frames)
    assert together.shape[1:] == step.shape_after(frames.shape[1:])
    alone = np.concatenate([step.apply(frame[None].copy()) for frame in frames])
    np.testing.assert_array_equal(together, alone)


@given(SIZES, st.data())
def test_fftshift_and_crop_keep_the_zero_frequency_at_the_centre(shape, data):
    frame = np.zeros((1, *shape))
    frame[0, 0, 0] = 1
    size = tuple(data.draw(st.integers(1, n)) for n in shape)
    assert Crop(size=size).apply(FftShift().apply(frame))[0, size[0] // 2, size[1] // 2] == 1


def test_bin_sums_counts_without_overflow():
    frames = np.array([[[60000, 60000, 1, 2], [60000, 60000, 3, 4]]], "uint16")
    assert Bin(factor=2).apply(frames).tolist() == [[[240000, 10]]]


def test_threshold_and_cast_give_the_plain_values():
    values = np.array([-1, 2.6, 3, 3.4])
    assert Threshold(below=3).apply(values).tolist() == [0, 0, 3, 3.4]
    assert Cast(dtype="int8").apply(values).tolist() == [-1, 3, 3, 3]


@pytest.mark.parametrize(
    ("step", "value", "message"),
    [
        (Crop(size=9), 1, "does not fit in frames of 8×8"),
        (Crop(margin=4), 1, "does not fit"),
        (Bin(factor=3), 1, "8×8 do not divide by 3×3"),
        (Cast(dtype="uint8"), 256, "256, which uint8 cannot"),
        (Cast(dtype="uint8"), -1, "-1, which uint8 cannot"),
        (Cast(dtype="float16"), 1e5, "which float16 cannot"),
        (Cast(dtype="float32"), 1j, "are complex"),
    ],
)
def test_a_step_refuses_what_it_would_spoil(step, value, message):
    with pytest.raises(UnfitError, match=message):
        step.apply(np.full((1, 8, 8), value))
