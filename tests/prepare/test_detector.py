"""Missing pixels, blank frames and stray positions, from a scan's file to its samples."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.prepare.detector import Detector
from longhaul.prepare.images import Bin, Crop, FftShift, Resize, Threshold
from longhaul.shards import Dataset
from tests import microscope
from tests.microscope import OVERFLOW
from tests.planned import Planned

CLEAN = microscope.scan()


def missing_in(frames):
    cleared, valid = Detector.measured(frames, None, None).screened(frames)
    np.testing.assert_array_equal(cleared, np.where(valid, frames, 0))
    return ~valid


@given(st.integers(0, 99), st.sampled_from([3e2, 1e4, 1e6, 1e8]), st.sampled_from(["u4", "f4"]))
def test_a_sound_scan_loses_nothing_at_any_dose(seed, photons, dtype):
    means = CLEAN["frames"][:40] * photons / 1e6
    frames = np.random.default_rng(seed).poisson(means).astype(dtype)
    # A count can be just what a narrower detector writes for an overflow.
    assert not (missing_in(frames) & ~np.isin(frames, (65534, 65535))).any()


ONE_PIXEL, EVERY_FRAME = np.s_[100, 14, 17], np.s_[:, 14, 17]
GAP, CROSS = np.s_[:, :, 11:14], np.add.outer(np.arange(32) == 19, np.arange(32) == 12)


@pytest.mark.parametrize(
    ("dtype", "where", "value"),
    [
        ("u4", ONE_PIXEL, OVERFLOW),
        ("u4", ONE_PIXEL, OVERFLOW - 1),
        ("u2", ONE_PIXEL, 65535),
        ("i2", ONE_PIXEL, 32767),
        ("f4", ONE_PIXEL, OVERFLOW),
        ("f8", ONE_PIXEL, 65535),
        ("i4", ONE_PIXEL, -2),
        ("f4", ONE_PIXEL, np.nan),
        ("f4", ONE_PIXEL, np.inf),
        ("u4", EVERY_FRAME, 9000),
        ("u4", EVERY_FRAME, 0),
        ("u4", GAP, OVERFLOW),
        ("u4", GAP, 0),
        ("i4", GAP, -1),
        ("f4", GAP, np.nan),
        ("u4", np.s_[:, CROSS], 0),
        ("u4", np.s_[:, 13:19, 13:19], 0),
        ("u4", np.s_[30:], 0),
        ("u4", np.s_[200:], OVERFLOW),
        ("f4", np.s_[7], np.nan),
        ("u4", np.s_[7], 1),
    ],
)
def test_what_a_detector_writes_for_no_measurement_is_missing(dtype, where, value):
    frames, expected = CLEAN["frames"].astype(dtype), np.zeros(CLEAN["frames"].shape, bool)
    frames[where], expected[where] = value, True
    np.testing.assert_array_equal(missing_in(frames), expected)


def test_a_hot_pixel_that_flickers_is_missing_and_hides_no_blank_frame():
    frames = CLEAN["frames"].copy()
    frames[-9:] = 0
    frames[:, 2, 3] = np.random.default_rng(0).poisson(3e5, len(frames))
    missing = missing_in(frames)
    assert missing[:, 2, 3].all()
    assert missing[-9:].all()
    assert missing[:-9].sum() == len(frames) - 9


def test_counts_that_are_cut_off_at_any_level_are_missing():
    frames = CLEAN["frames"].clip(max=4095)
    assert (frames == 4095).any()
    np.testing.assert_array_equal(missing_in(frames), frames == 4095)


def test_noise_about_a_subtracted_background_is_no_marker():
    noise = np.random.default_rng(0).normal(0, 2, CLEAN["frames"].shape).round()
    assert not missing_in((CLEAN["frames"] + noise).astype("i4")).any()


STEPS = [
    FftShift(),
    Crop(size=20),
    Bin(factor=2),
    Bin(factor=8),
    Resize(size=20),
    Threshold(below=3),
]


@given(st.sampled_from(STEPS), st.lists(st.tuples(*[st.integers(0, 31)] * 2), max_size=12))
def test_a_step_leaves_no_valid_pixel_darkened_by_a_missing_one(step, places):
    flat, valid = np.full((2, 32, 32), 50, "f4"), np.ones((2, 32, 32), bool)
    for place in places:
        valid[1][place] = False
    frames, after = step.apply_to_frames(flat * valid, valid)
    assert after[0].all()
    assert after[1].mean() > 0.8
    np.testing.assert_allclose(frames, step.apply(flat) * after, rtol=1e-5)


def shards(folder, arrays, prepare=(), **more):
    data = microscope.dataset(folder / "d.npz", arrays, list(prepare), **more)
    project = Planned(folder, {"datasets": {"d": data}})
    facts = {receipt.stage: receipt.facts for receipt in project.run("shard", "d")}
    return next(project.store.glob("shard/*")), facts


def test_missing_pixels_follow_the_steps_and_blank_frames_are_in_no_split(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text("def turned(frame):\n    return frame.T\n")
    arrays = CLEAN | {
        "frames": CLEAN["frames"].copy(),
        "mask": np.tile(np.arange(32) == 4, (32, 1)),
    }
    arrays["frames"][ONE_PIXEL], arrays["frames"][5] = 10**6, 0
    steps = [{"threshold": {"above": 1e5}}, "mine.py:turned", {"bin": {"factor": 2}}]
    folder, facts = shards(tmp_path, arrays, steps, split={"by": "random"})
    expected = np.ones((256, 16, 16), bool)
    expected[:, 2], expected[100, 8, 7], expected[5] = False, False, False
    np.testing.assert_array_equal(Dataset(folder).read(slice(None))["valid_pixels"], expected)
    assert (facts["prepare"]["missing_pixels"], facts["prepare"]["blank_frames"]) == (255 * 32, 1)
    in_a_split = np.concatenate(
        [Dataset(folder, name).indices for name in ("train", "val", "test")]
    )
    assert sorted(in_a_split) == [n for n in range(256) if n != 5]


@pytest.mark.parametrize("place", [(40, 1e7), (-9000, -9000), (40, 400), (np.nan, 40)])
def test_a_stray_position_is_named(tmp_path, place):
    positions = CLEAN["positions"].copy()
    positions[77] = place
    with pytest.raises(LonghaulError, match=r"position of frame 77, .* nowhere near"):
        shards(tmp_path, CLEAN | {"positions": positions})


@pytest.mark.parametrize(("fill", "written"), [(0, 200), (0, 80), (np.nan, 200), (0, 255)])
def test_the_positions_that_an_aborted_scan_never_wrote_move_nothing(tmp_path, fill, written):
    frames, positions = CLEAN["frames"].copy(), CLEAN["positions"] + 50_000
    frames[written:], positions[written:] = 0, fill
    arrays, split = {"frames": frames, "positions": positions}, {"by": "region", "test": 0.3}
    _, aborted = shards(tmp_path, arrays, split=split)
    _, short = shards(
        tmp_path, {name: each[:written] for name, each in arrays.items()}, split=split
    )
    assert aborted["shard"]["splits"] == short["shard"]["splits"]
    assert aborted["prepare"]["blank_frames"] == 256 - written


@pytest.mark.parametrize(("offset", "written"), [(0, 254), (0, 200), (50_000, 200)])
def test_frames_whose_positions_were_never_written_are_named(tmp_path, offset, written):
    positions = CLEAN["positions"] + offset
    positions[written:] = 0
    with pytest.raises(LonghaulError, match=rf"from that of frame {written}, .* never written"):
        shards(tmp_path, CLEAN | {"positions": positions})


@pytest.mark.parametrize("exposures", [1, 2])
def test_a_scan_may_end_at_the_origin(tmp_path, exposures):
    arrays = {name: CLEAN[name].repeat(exposures, 0) for name in ("frames", "positions")}
    positions = arrays["positions"] - arrays["positions"][-1]
    folder, _ = shards(tmp_path, arrays | {"positions": positions})
    np.testing.assert_array_equal(Dataset(folder).read(slice(None))["positions"], positions)


def test_a_scan_of_two_regions_has_no_stray(tmp_path):
    positions = CLEAN["positions"] + 900 * (np.arange(256) > 220)[:, np.newaxis]
    folder, _ = shards(tmp_path, CLEAN | {"positions": positions})
    np.testing.assert_array_equal(Dataset(folder).read(slice(None))["positions"], positions)


def test_a_step_that_divides_by_a_frames_sum_leaves_its_few_counts_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shares.py").write_text("def of(frame):\n    return frame / frame.sum()\n")
    arrays = microscope.scan(photons=1e3) | {"mask": CROSS}
    folder, _ = shards(tmp_path, arrays, ["shares.py:of"])
    assert (Dataset(folder).read(slice(None))["valid_pixels"] == ~CROSS).all()


def test_what_each_frames_own_mask_covers_makes_no_frame_look_blank(tmp_path):
    arrays = microscope.scan(photons=1e4)
    zingers = np.random.default_rng(0).random(arrays["frames"].shape) < 0.002
    arrays["frames"][zingers] = 10**6
    _, facts = shards(tmp_path, arrays | {"mask": zingers})
    assert (facts["prepare"]["blank_frames"], facts["prepare"]["missing_pixels"]) == (
        0,
        zingers.sum(),
    )
