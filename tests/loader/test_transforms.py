import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.loader.transforms import (
    Brightness,
    CropOrPad,
    Draws,
    FlipAndTurn,
    Labels,
    Normalise,
    Tile,
    apply_transforms,
)

sides = st.tuples(st.integers(1, 7), st.integers(1, 7))


def pairs(count, shape=(4, 4)):
    image = np.random.default_rng(0).integers(0, 256, (count, 2, *shape), np.uint8)
    return {"image": image, "label": image[:, 0] % 3}


def draws(count, epoch=0, seed=0):
    return Draws(seed, epoch, np.arange(count))


def copies(image, count):
    images = np.repeat(image[np.newaxis], count, 0)
    return {"image": images[:, np.newaxis], "label": images}


def test_the_draws_never_change():
    assert Draws(1, 2, np.array([0, 1, 2**40])).integers("a", 1000).tolist() == [95, 428, 510]


@given(shape=sides, target=sides, rows=st.lists(st.integers(0, 5), max_size=6))
def test_a_sample_does_not_depend_on_its_batch(shape, target, rows):
    steps = [
        Tile(target),
        CropOrPad(target, random=True),
        FlipAndTurn(),
        Normalise("standard_score"),
        Brightness(),
        Labels("multilabel_bce", 3),
    ]
    batch, rows = pairs(6, shape), np.array(rows, int)
    whole = apply_transforms(batch, steps, draws(6))
    part = apply_transforms({name: v[rows] for name, v in batch.items()}, steps, Draws(0, 0, rows))
    np.testing.assert_equal(part, {name: values[rows] for name, values in whole.items()})
    np.testing.assert_equal(batch, pairs(6, shape))
    assert whole["label"].shape == (6, 3, *target)


@pytest.mark.parametrize(
    ("transform", "shape", "outcomes"),
    [
        (FlipAndTurn(), (3, 3), 8),
        (FlipAndTurn(), (2, 3), 4),
        (CropOrPad((2, 5), random=True), (4, 6), 3 * 2),
    ],
)
def test_image_and_label_move_together_in_every_way(transform, shape, outcomes):
    batch = copies(np.arange(np.prod(shape)).reshape(shape), 800)
    moved = transform(batch, draws(800))
    np.testing.assert_equal(moved["image"][:, 0], moved["label"])
    counts = np.unique(moved["label"], axis=0, return_counts=True)[1]
    assert counts == pytest.approx([800 / outcomes] * outcomes, rel=0.3)
    for other in (draws(800, epoch=1), draws(800, seed=1)):
        assert (transform(batch, other)["label"] != moved["label"]).any()


def test_the_three_normalisations():
    batch = {"image": np.array([[[0, 51, 255]], [[7, 7, 7]]], np.uint8)}
    expected = {
        "zero_centered": [[-1, -0.6, 1], [7 / 127.5 - 1] * 3],
        "zero_one": [[0, 0.2, 1], [7 / 255] * 3],
        "standard_score": [np.array([-102, -51, 153]) / 18207**0.5, [0, 0, 0]],
    }
    for method, values in expected.items():
        image = Normalise(method)(batch)["image"]
        assert image.dtype == np.float32
        np.testing.assert_allclose(image[:, 0], values, rtol=1e-6)


def test_brightness_lifts_some_images_whole_and_no_label():
    lifted = Brightness(0.5, probability=0.25)(copies(np.zeros((2, 2), int), 800), draws(800))
    assert {tuple(image.ravel()) for image in lifted["image"]} == {(0,) * 4, (0.5,) * 4}
    assert lifted["image"].mean() == pytest.approx(0.125, rel=0.2)
    assert not lifted["label"].any()


def test_one_side_is_cropped_while_the_other_is_padded():
    fitted = CropOrPad((4, 2))(copies(np.array([[1, 2, 3, 4, 5]]), 1))
    assert fitted["label"].tolist() == [[[0, 0], [2, 3], [0, 0], [0, 0]]]


def test_tiling_repeats_and_never_crops():
    tiled = Tile((3, 2))(copies(np.array([[1, 2, 3], [4, 5, 6]]), 1))
    assert tiled["label"].tolist() == [[[1, 2, 3], [4, 5, 6], [1, 2, 3]]]


@pytest.mark.parametrize("given", [[[[0, 1]]], [[[[0.0, 1.0]]]], [[[False, True]]]])
@pytest.mark.parametrize(
    ("labels", "dtype", "expected"),
    [
        (Labels("bce"), "float32", [[[[0, 1]]]]),
        (Labels("multilabel_bce", 3), "float32", [[[[1, 0]], [[0, 1]], [[0, 0]]]]),
        (Labels("ssce"), "int64", [[[0, 1]]]),
        (Labels("ssce_dice", 4), "int64", [[[0, 1]]]),
    ],
)
def test_each_loss_gets_its_form_of_label(given, labels, dtype, expected):
    label = labels({"label": np.array(given)})["label"]
    assert (label.dtype, label.tolist()) == (dtype, expected)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (lambda: Normalise("zero_centred"), "zero_centered, zero_one"),
        (lambda: Labels("bce", 3), "bce takes 2"),
        (lambda: Labels("bce")({"label": np.full((1, 2, 2), 255)}), "holds 255"),
        (lambda: Labels("bce")({"label": np.full((1, 2, 2), 0.5)}), "holds 0.5"),
        (lambda: Labels("ssce")({"label": np.ones((1, 3, 2, 2))}), "one class index"),
        (lambda: CropOrPad((8, 8, 1)), "without channels"),
        (lambda: CropOrPad((2, 2))(pairs(1) | {"label": np.ones((1, 3, 3))}), "same last two"),
        (lambda: Tile((2, 2), fields=["mask"])(pairs(1)), "no field 'mask'"),
        (lambda: Tile((2, 2), fields="image")(pairs(1)), "a list of names"),
        (lambda: Normalise("zero_one")({"image": np.ones((1, 2), complex)}), "real numbers"),
    ],
)
def test_a_wrong_use_is_refused(wrong, message):
    with pytest.raises(LonghaulError, match=message):
        wrong()
