import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.models.ptychonn.steps import Reconstruct
from longhaul.prepare.splits import Population, RandomSplit, RangeSplit, RegionSplit, split_masks


def test_ranges_count_samples_and_boxes_count_scan_points():
    split = RangeSplit(by="range", train=[0, 3], val=[3, 5], test=[[2, 4], [1, 3]])
    masks = split_masks("d", split, Population((4, 3), 13))
    found = {name: np.flatnonzero(mask).tolist() for name, mask in masks.items()}
    assert found == {"train": [0, 1, 2, 12], "val": [3, 4], "test": [7, 8, 10, 11]}


@pytest.mark.parametrize(
    ("split", "message"),
    [
        (RangeSplit(by="range", train=[0, 6], test=[5, 9]), "train and test both hold sample 5"),
        (RangeSplit(by="range", train=[0, 13]), "train reaches outside the 4×3 samples"),
        (RandomSplit(by="random", val=1e-9), "leaves val empty"),
        (RegionSplit(by="region", test=0.5), "needs the field positions"),
    ],
)
def test_a_split_that_cannot_be_made_says_why(split, message):
    with pytest.raises(LonghaulError, match=rf"^datasets\.d\.split.*{message}"):
        split_masks("d", split, Population((4, 3), 12))


@given(st.integers(1, 9), st.integers(0, 20), st.floats(0.1, 7), st.floats(-500, 500))
def test_a_region_split_keeps_its_gap_and_agrees_with_the_reconstruction(tenths, gap, step, start):
    # Eleven lines, so that one lies exactly on the boundary.
    positions = np.indices((11, 3)).reshape(2, -1).T * step + start
    split = RegionSplit(by="region", test=tenths / 10, gap_px=gap)
    masks = split.masks(Population((33,), 33, positions))
    seen = masks["train"] | masks["val"]
    assert np.sum(list(masks.values()), axis=0).max() == 1
    assert seen.sum() == 3 * (10 - tenths)
    assert (positions[masks["test"], 0] - positions[seen, 0].max() > gap).all()
    reconstruct = Reconstruct(probe={"file": "a"}, rows=(0, (10 - tenths) / 10))
    np.testing.assert_array_equal(reconstruct.chooses(positions), seen)


def test_synthetic_samples_only_ever_train_and_only_from_the_training_region():
    rows = np.r_[np.arange(11.0), 1, 5.5, 9]
    population = Population((11,), 14, np.column_stack([rows, rows]))
    masks = RegionSplit(by="region", test=0.4, val=0.25).masks(population)
    assert {name: mask[11:].tolist() for name, mask in masks.items()} == {
        "train": [True, False, False],
        "val": [False] * 3,
        "test": [False] * 3,
    }


@given(st.integers(0, 2**63 - 1), st.integers(1, 300))
def test_adding_samples_moves_none_in_a_random_split(seed, count):
    split = RandomSplit(by="random", val=0.2, test=0.3, seed=seed)
    few, many = (split.masks(Population((n,), n)) for n in (count, 5000))
    assert (np.sum(list(many.values()), axis=0) == 1).all()
    for name, share in {"train": 0.5, "val": 0.2, "test": 0.3}.items():
        np.testing.assert_array_equal(few[name], many[name][:count])
        assert many[name].mean() == pytest.approx(share, abs=0.04)
