"""Phase is an angle: in the loss, in stitching and in the scores."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longhaul.models.ptychonn.angles import unwrapped, wrapped
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.loss import phase_error
from longhaul.models.ptychonn.scoring import scores
from longhaul.models.ptychonn.stitching import Picture, Stitcher
from longhaul.models.ptychonn.tiled_stitching import TiledStitcher

WHOLE = Canvas((-30, -30), (60, 60))
ROWS, COLUMNS = np.indices(WHOLE.shape) - 30
BOWL = 8 * np.exp(-(ROWS**2 + COLUMNS**2) / 300)
GRID = 1.0 * np.indices((12, 12)).reshape(2, -1).T * 4 - 22
ANGLES = st.floats(-7, 7)


def stitched(phase, positions, size, offsets=0):
    stitcher = Stitcher(Canvas.around(positions, (size, size)), (size, size))
    patches = np.array([phase[window] for window in WHOLE.windows(positions, (8, 8))])
    stitcher.add(np.abs(patches), wrapped(patches + offsets), positions)
    truth = stitcher.canvas.take(phase, WHOLE)
    return stitcher, np.where(stitcher.canvas.covered(positions, (size, size)), truth, np.nan)


@given(
    st.lists(st.tuples(*[st.floats(-20, 20)] * 2), min_size=1, max_size=30),
    st.integers(1, 8),
    ANGLES,
)
def test_patches_cut_at_any_positions_stitch_back_to_the_image(places, size, constant):
    phase = np.random.default_rng(0).random(WHOLE.shape) + constant
    stitcher, truth = stitched(phase, np.array(places), size)
    for picture in (stitcher.averaged(), stitcher.integrated(keeps_ramp=True)):
        np.testing.assert_allclose(picture.amplitude, np.abs(truth), atol=1e-5)
        np.testing.assert_allclose(wrapped(picture.phase - truth), 0 * truth, atol=1e-4)
        assert np.nanmax(picture.phase) - np.nanmin(picture.phase) < 1


@given(st.integers(0, 99), st.booleans())
def test_many_radians_come_back_from_patches_whose_mean_phases_are_lost(seed, keeps_ramp):
    offsets = np.random.default_rng(seed).uniform(-np.pi, np.pi, (len(GRID), 1, 1))
    stitcher, truth = stitched(BOWL + 0.1 * ROWS, GRID, 8, offsets)
    picture = stitcher.integrated(keeps_ramp=keeps_ramp)
    assert np.std(picture.phase - truth) < 1e-3


def test_a_flat_sample_loses_the_ramp_of_a_beam_that_has_drifted():
    flat = 0.3 * np.sin(ROWS) * np.cos(COLUMNS)
    stitcher, truth = stitched(flat, GRID, 8, 0.08 * np.arange(-4, 4))
    for keeps_ramp, is_flat in ((False, True), (True, False)):
        picture = stitcher.integrated(keeps_ramp=keeps_ramp)
        assert (np.std(picture.phase - truth) < 0.2) == is_flat


@given(ANGLES)
def test_unwrapping_gives_the_phase_back_around_a_hole(constant):
    phase = np.where(np.hypot(ROWS - 9, COLUMNS) < 4, np.nan, BOWL + constant)
    apart = unwrapped(np.exp(1j * phase)) - phase
    assert np.nanstd(apart) < 1e-5
    assert abs(wrapped(np.nanmean(apart))) < 1e-5


@given(ANGLES, st.booleans())
def test_the_loss_and_the_scores_do_not_depend_on_where_the_phase_wraps(constant, relative):
    true, noise = np.random.default_rng(0).normal(0, 0.3, (2, 3, 8, 8))

    def figures(turn):
        pair = [wrapped(each + turn) for each in (true + noise / 3, true)]
        pictures = (Picture.of(np.exp(1j * each[0]), np.ones((8, 8), bool)) for each in pair)
        found = scores(*pictures, np.ones((8, 8), bool))
        return found | {"loss": phase_error(*map(torch.tensor, pair), relative=relative).item()}

    assert figures(constant) == pytest.approx(figures(0), rel=1e-4)
    assert 0.9 < figures(0)["phase_correlation"] < 0.99


GROUPS = st.lists(st.tuples(st.integers(0, 5), st.integers(1, 300), st.booleans()), max_size=6)


@given(GROUPS, st.sampled_from([(4, 6), (300, 41)]), st.integers(1, 300))
def test_tiles_have_the_sums_of_one_canvas(groups, size, step):
    random, tiled, kept, states = np.random.default_rng(0), TiledStitcher(size), [], []
    for count, reach, is_undone in ((1, 9, False), *groups):
        group = *random.random((2, count, *size), "f4"), random.uniform(-reach, reach, (count, 2))
        with tiled.undone() if is_undone else nullcontext():
            tiled.add(*group)
        kept += [group] * (not is_undone)
        states.append((len(kept), tiled.state()))
    for count, state in states:
        amplitude, phase, positions = map(np.concatenate, zip(*kept[:count], strict=True))
        whole = Stitcher(Canvas.around(positions, size), size)
        whole.add(amplitude, phase, positions)
        restored = TiledStitcher.restored(size, state)
        assert restored.canvas == whole.canvas
        np.testing.assert_array_equal(restored.on(whole.canvas).sums, whole.sums)
    totals = whole.sums[0, ::step, ::step]
    expected = totals.real / np.where(totals.imag, totals.imag, np.nan)
    np.testing.assert_array_equal(tiled.thumbnail(step).amplitude, expected)


def test_a_state_shares_the_tiles_that_have_not_changed_since():
    tiled, patches = TiledStitcher((4, 4)), np.ones((2, 3, 4, 4), "f4")
    tiled.add(*patches, np.array([[9, 9], [9, 9000], [9000, 9]]))
    before = tiled.state()
    tiled.add(*patches, np.full((3, 2), 9))
    assert [name for name, each in tiled.state().items() if each is before[name]] == [
        "tile_1",
        "tile_2",
    ]
