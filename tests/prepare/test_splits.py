import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.models.ptychonn.steps import Reconstruct
from longhaul.prepare.segmentation import member_names
from longhaul.prepare.splits import (
    GroupSplit,
    KFoldSplit,
    Population,
    RandomSplit,
    RangeSplit,
    RegionSplit,
    split_masks,
)
from tests import scans
from tests.pictures import folder_project, write_pairs
from tests.planned import Planned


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
        (KFoldSplit(by="kfold", folds=13), "12 samples cannot make 13 folds"),
        (KFoldSplit(by="kfold", val=0.99), "too few to leave any for training"),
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


@given(st.lists(st.integers(0, 30), min_size=7).filter(lambda ids: len(set(ids)) > 5), st.data())
def test_each_group_is_in_one_split_and_is_tested_in_one_fold(ids, data):
    groups, seed = np.array(ids, np.uint64), data.draw(st.integers(0, 2**63 - 1))
    count = data.draw(st.integers(2, 5))
    population = Population((len(ids),), len(ids), groups=groups)
    folds = [
        KFoldSplit(by="kfold", folds=count, fold=n, group="g", seed=seed) for n in range(count)
    ]
    splits = [*folds, GroupSplit(by="group", group="g", seed=seed)]
    found = [split_masks("d", split, population) for split in splits]
    for masks in found:
        assert masks.keys() == {"train", "val", "test"}
        assert (np.sum(list(masks.values()), axis=0) == 1).all()
        assert sum(len(set(groups[mask])) for mask in masks.values()) == len(set(ids))
    assert (np.sum([masks["test"] for masks in found[:-1]], axis=0) == 1).all()
    assert np.ptp([len(set(groups[masks["test"]])) for masks in found[:-1]]) <= 1


@pytest.fixture
def patients(tmp_path):
    """Three images of each of five patients, whose names are the hundreds."""
    write_pairs(tmp_path / "data", [100 * patient + n for patient in range(1, 6) for n in range(3)])
    return folder_project(
        tmp_path, split={"by": "kfold", "group": "member", "pattern": r"(\d)\d\d\."}
    )


def test_a_sweep_over_folds_prepares_once_and_keeps_each_patient_together(patients):
    over, tested, stages = {"experiments.e.matrix": {"dataset.split.fold": [0, 1, 2, 3, 4]}}, [], []
    for fold in range(5):
        splits = patients.samples(f"e-fold_{fold}", over)
        stages += [receipt.stage for receipt in patients.ran]
        names = {n: member_names(each.read(slice(None))) for n, each in splits.items()}
        held = {n: {name[-7] for name in each} for n, each in names.items()}
        assert {n: len(each) for n, each in held.items()} == {"train": 3, "val": 1, "test": 1}
        assert len(set.union(*held.values())) == 5
        tested += names["test"]
    assert (len(set(tested)), stages.count("prepare")) == (15, 1)


@pytest.mark.parametrize(
    ("split", "message"),
    [
        ({"group": "patient"}, "group is patient, and the fields are image, label, member"),
        ({"group": "image"}, "image holds numbers"),
        ({"pattern": "10"}, r"pattern does not match 'image/200\.png'"),
        ({"pattern": "("}, "pattern is not a regular expression"),
        ({"pattern": "png"}, "1 groups cannot make 5 folds"),
        ({"group": None}, "no field to match it in"),
        ({"fold": 5}, "Set fold to one of 0 to 4"),
    ],
)
def test_groups_that_cannot_be_found_get_a_clear_error(patients, split, message):
    with pytest.raises(LonghaulError, match=message):
        patients.samples("e", {"datasets.d.split": split})


def test_a_fold_of_a_scan_stays_out_of_its_reconstruction_and_groups_are_refused(tmp_path):
    (path := tmp_path / "scan.npz").write_bytes(scans.npz(scans.members()))
    project = Planned(tmp_path, scans.miniature({"path": str(path)}))
    over = {"datasets.star.prepare": scans.steps(rows=(0, 1))[:3]}
    splits = project.samples("star", over | {"datasets.star.split": {"by": "kfold", "fold": 2}})
    assert [splits[name]["labelled"].mean() for name in ("train", "val", "test")] == [1, 1, 0]
    with pytest.raises(LonghaulError, match="cannot hold frames out of a reconstruct step"):
        project.samples(
            "star", over | {"datasets.star.split": {"by": "group", "group": "positions"}}
        )
