"""Labels from scans as they come: right, or refused with the cause."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft, ndimage

from benchmarks.real_scans import measured_star
from longhaul.errors import LonghaulError
from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.ambiguities import aligned, normalised
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.diffraction import Frames, magnitudes_of
from longhaul.models.ptychonn.misfit import misfit
from longhaul.models.ptychonn.orientations import ORIENTATIONS, as_stated, oriented
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.models.ptychonn.simulation import measure
from longhaul.shards import Dataset
from tests import microscope
from tests.microscope import OBJECT, OVERFLOW, PROBE, against_truth, beam, reconstructed, scan
from tests.planned import Planned
from tests.undrawn import drawn, undrawn  # noqa: F401

CLEAN = scan()
# A poor fit is otherwise diagnosed, by many more trials.
ANY_FIT = {"max_misfit": 1}


def assert_right(found, arrays, error_rad=0.04, contrast=0.97):
    error, kept = against_truth(found, arrays)
    assert error < error_rad
    assert contrast < kept < 1.03


@pytest.mark.usefixtures("drawn")
def test_a_gap_a_saturated_beam_an_overflow_and_an_abort_cost_under_three_percent(tmp_path):
    frames, mask = CLEAN["frames"].clip(max=9000), np.tile(abs(np.arange(32) - 12) < 2, (32, 1))
    frames[:, mask], frames[100, 14, 17], frames[230:] = 0, OVERFLOW, 0
    found, facts = reconstructed(tmp_path, CLEAN | {"frames": frames, "mask": mask})
    assert_right(found, CLEAN)
    assert facts["frames"] == 230
    np.testing.assert_array_equal(found.valid, ~mask)
    np.testing.assert_array_equal(found.positions, CLEAN["positions"][:230])


@pytest.mark.parametrize("focus", [1, -0.5])
def test_with_no_probe_one_is_found_on_either_side_of_focus(tmp_path, focus):
    arrays = scan(probe=beam(focus))
    assert_right(reconstructed(tmp_path, arrays, probe=None)[0], arrays)


def test_a_given_probe_that_is_no_use_is_replaced(tmp_path):
    assert_right(reconstructed(tmp_path, CLEAN | {"probe": np.ones((32, 32))})[0], CLEAN)


@pytest.mark.parametrize("given_modes", [2, 1])
def test_two_modes_are_taken_or_fitted(tmp_path, given_modes):
    arrays = scan(probe=beam(modes=2))
    step = {"modes": 2, "passes": 24} if given_modes == 1 else {}
    found, facts = reconstructed(
        tmp_path, arrays | {"probe": arrays["probe"][:given_modes]}, **step
    )
    assert_right(found, arrays)
    shares, true = (np.sum(np.abs(each) ** 2, (1, 2)) for each in (found.probe, arrays["probe"]))
    np.testing.assert_allclose(shares / shares.sum(), true, atol=0.03 if given_modes == 2 else 0.25)
    single = reconstructed(tmp_path, arrays, modes=1, max_misfit=1)[1]
    assert facts["error"] < 0.9 * single["error"]


def test_fractions_of_a_pixel_are_used(tmp_path):
    arrays = scan(fractional=True)
    _, exact = reconstructed(tmp_path, arrays, refine_positions=False)
    rounded = arrays | {"positions": arrays["positions"].round()}
    _, rough = reconstructed(tmp_path, rounded, refine_positions=False, **ANY_FIT)
    assert exact["error"] < rough["error"] / 2


def test_positions_that_are_two_pixels_off_cost_under_five_percent(tmp_path):
    wrong = CLEAN["positions"] + np.random.default_rng(0).normal(0, 2, (256, 2))
    found, facts = reconstructed(tmp_path, CLEAN | {"positions": wrong}, passes=40)
    assert_right(found, CLEAN, error_rad=0.08, contrast=0.95)
    assert np.median(np.abs(found.positions - CLEAN["positions"])) < 0.35
    assert facts["positions_moved_px"] == pytest.approx(2, abs=0.3)


def test_an_object_of_eight_radians_comes_back_whole(tmp_path):
    arrays = scan(microscope.hills())
    found, _ = reconstructed(tmp_path, arrays, passes=40)
    truth = found.canvas.take(arrays["object"], Canvas((0, 0), arrays["object"].shape))
    region = found.canvas.covered(found.positions, (8, 8))
    assert microscope.agreement(np.angle(found.image[region]), truth[region])[0] < 0.1


@given(st.sampled_from(ORIENTATIONS))
def test_an_orientation_can_be_undone(orientation):
    there = oriented(CLEAN["positions"], orientation)
    np.testing.assert_array_equal(as_stated(there, orientation), CLEAN["positions"])


@pytest.mark.parametrize(
    ("orientation", "said"), [((2, 1), "(column, row)"), ((-2, 1), "(-column, row)")]
)
def test_wrong_axes_are_corrected_and_said(tmp_path, caplog, orientation, said):
    stated = as_stated(CLEAN["positions"], orientation)
    found, facts = reconstructed(tmp_path, CLEAN | {"positions": stated})
    assert_right(found, CLEAN)
    assert facts["positions_taken_as"] == said
    assert said in caplog.text


@pytest.mark.parametrize(
    ("changes", "step", "words"),
    [
        ({"positions": -CLEAN["positions"]}, {}, "other side of focus .* `axes`"),
        ({"probe": beam(-1)}, {}, "other side of focus .* `axes`"),
        (
            {"positions": CLEAN["positions"][:, ::-1]},
            {"probe": None},
            r"`axes` to give \(column, row\) or \(-column, -row\)",
        ),
        ({"frames": np.fft.ifftshift(CLEAN["frames"], (1, 2))}, {}, "Add an fftshift"),
        ({"frames": 0 * CLEAN["frames"]}, {}, "hold no counts"),
    ],
)
def test_what_the_frames_cannot_decide_is_refused(tmp_path, changes, step, words):
    with pytest.raises(LonghaulError, match=words):
        reconstructed(tmp_path, CLEAN | changes, **step)


def near_field(light):
    waves = microscope.patches(CLEAN["object"], CLEAN["positions"], 32) * light
    squares = np.add.outer(fft.fftfreq(32) ** 2, fft.fftfreq(32) ** 2)
    intensity = np.abs(fft.ifft2(fft.fft2(waves) * np.exp(-8j * np.pi * squares))) ** 2
    return {"frames": np.random.default_rng(0).poisson(1e6 * intensity)}


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        (near_field(np.abs(beam()[0])), {"probe": None}),
        (near_field(1 / 32) | {"probe": np.ones((32, 32))}, {}),
        ({"positions": 1.5 * CLEAN["positions"]}, {"max_misfit": 0.2}),
        ({"positions": 0.7 * CLEAN["positions"]}, {}),
        ({"frames": np.random.default_rng(0).permutation(CLEAN["frames"])}, {}),
    ],
    ids=["near field", "near field, evenly lit", "too far apart", "too close", "out of order"],
)
def test_what_does_not_explain_its_frames_leaves_a_picture_and_no_labels(tmp_path, changes, step):
    with pytest.raises(
        LonghaulError, match=r"geometry.*Look at \S+rejected\.png.*max_misfit"
    ) as caught:
        reconstructed(tmp_path, CLEAN | changes, **step)
    (picture,) = tmp_path.rglob("*.png")
    assert str(picture) in str(caught.value)
    assert not list(tmp_path.rglob(FILE))


@pytest.mark.parametrize("side", [3, 4])
def test_a_few_frames_are_not_believed_for_fitting_themselves(tmp_path, side):
    some = np.arange(256).reshape(16, 16)[::4, ::4][:side, :side].ravel()
    arrays = {
        "frames": CLEAN["frames"][some[::-1]],
        "positions": CLEAN["positions"][np.roll(some, 3)],
    }
    with pytest.raises(LonghaulError, match="12 frames" if side == 3 else "not explain|axes"):
        reconstructed(tmp_path, CLEAN | arrays)


def test_a_dim_scan_has_the_same_misfit_in_a_detectors_own_units(tmp_path):
    dim = scan(photons=5e3)
    scaled = dim | {"frames": 20 * dim["frames"]}
    _, first = reconstructed(tmp_path, dim, passes=6, **ANY_FIT)
    _, second = reconstructed(tmp_path, scaled, passes=6, **ANY_FIT)
    assert first["misfit"] == pytest.approx(second["misfit"], abs=0.01)


def test_a_dim_and_smooth_sample_is_not_taken_for_a_wrong_geometry(tmp_path):
    arrays = scan(microscope.hills(), photons=1e4)
    assert_right(reconstructed(tmp_path, arrays, passes=40)[0], arrays, error_rad=0.1, contrast=0.9)


def test_whoever_has_looked_can_accept_it(tmp_path):
    arrays = CLEAN | {"positions": 1.5 * CLEAN["positions"]}
    assert 0.01 < reconstructed(tmp_path, arrays, max_misfit=0.9)[1]["misfit"] < 0.9


@pytest.mark.usefixtures("drawn")
def test_labels_that_are_given_stay_as_they_are_and_must_fit(tmp_path):
    found, facts = reconstructed(tmp_path, CLEAN, image=OBJECT, probe=None, passes=6)
    truth = found.canvas.take(CLEAN["object"], Canvas((0, 0), CLEAN["object"].shape))
    np.testing.assert_array_equal(found.image, truth.astype("c8"))
    assert facts["misfit"] < 0.01
    with pytest.raises(LonghaulError, match="the labels do not explain the frames"):
        reconstructed(tmp_path, CLEAN | {"object": microscope.blobs(1)}, image=OBJECT, passes=6)


@pytest.mark.parametrize(
    "split",
    [
        {"by": "region", "test": 0.3, "axis": "columns"},
        {"by": "random", "test": 0.2},
        {"by": "range", "train": [0, 150], "test": [180, 256]},
    ],
    ids=lambda split: split["by"],
)
def test_held_out_frames_never_help_to_make_labels(tmp_path, split):
    steps = [{"reconstruct": {"probe": PROBE, "passes": 6} | ANY_FIT}, {"patches": {"size": 8}}]
    swapped = CLEAN | {"positions": CLEAN["positions"][:, ::-1]}
    data = microscope.dataset(tmp_path / "d.npz", swapped, steps, split=split)
    (project := Planned(tmp_path, {"datasets": {"d": data}})).run("shard", "d")
    (folder,) = project.store.glob("shard/*")
    learnt = [Dataset(folder, name).indices for name in Dataset(folder).splits if name != "test"]
    found = Reconstruction.load(tmp_path / "results" / "d.labels" / FILE)
    assert found.frames.tolist() == sorted(np.concatenate(learnt))
    test = Dataset(folder, "test").read(slice(None))
    assert not test["labelled"].any()
    np.testing.assert_array_equal(test["positions"], test["stated_positions"][:, ::-1])


@given(st.sampled_from([1e3, 1e4, 1e6]), st.sampled_from([0, 0.5, 1, -1]), st.integers(0, 9))
def test_the_misfit_is_the_unexplained_share_at_any_dose(photons, share, seed):
    """Of a weak object, whose frames vary in proportion to it."""
    weak = 0.25 * np.log(CLEAN["object"])
    true, modelled = (
        np.abs(fft.fft2(microscope.patches(np.exp(k * weak), CLEAN["positions"], 32) * beam())) ** 2
        * (10 * photons / 32**2)
        for k in (1, share)
    )
    measured = np.random.default_rng(seed).poisson(true)
    found = misfit([tuple(torch.tensor(np.sqrt(each)).float() for each in (measured, modelled))])
    assert found == pytest.approx((1 - share) ** 2, rel=0.2, abs=0.1)


def test_a_measured_object_and_probe_come_back_at_their_own_positions(tmp_path, real_data):
    run = np.load(real_data / "ptychography" / "Run1084_recon3_postPC.npz")
    image, probe = run["objectGuess"], run["probeGuess"]
    probe = probe * np.sqrt(1e7 / np.sum(np.abs(probe) ** 2))
    positions = np.column_stack([run["ycoords"], run["xcoords"]])[::2].astype(float).round()
    random = np.random.default_rng(0)
    frames = [measure(patch, probe, random) for patch in microscope.patches(image, positions, 64)]
    arrays = {"frames": np.array(frames), "positions": positions, "probe": probe, "object": image}
    assert against_truth(reconstructed(tmp_path, arrays, passes=8)[0], arrays)[1] > 0.9


def test_on_the_measured_star_ours_with_no_probe_agrees_with_cdtools(tmp_path, real_data):
    """On a part of it, with the frames' dark rims cut off. `make bench` has the whole."""
    star = measured_star()
    near = np.hypot(*(star["positions"] - (60, 0)).T) < 85
    frames = star["frames"][near, 32:-32, 32:-32]
    arrays = {"frames": frames, "positions": 0.5 * star["positions"][near]}
    ours, facts = reconstructed(tmp_path, arrays, probe=None)
    theirs, _ = reconstructed(tmp_path, arrays | {"probe": ours.probe}, engine="cdtools", passes=12)
    region = ours.canvas.covered(ours.positions, (12, 12))
    fitted = aligned(ours.canvas.take(theirs.image, theirs.canvas), ours.image, region)
    assert np.corrcoef(np.angle(fitted[region]), np.angle(ours.image[region]))[0, 1] > 0.95
    assert facts["misfit"] < 0.2


def test_normalising_changes_no_frame(tmp_path):
    found, _ = reconstructed(tmp_path, CLEAN, passes=4, **ANY_FIT)
    rows, columns = np.indices(found.image.shape)
    before = replace(found, image=7 * found.image * np.exp(1j * (0.3 * rows - 0.2 * columns + 2)))
    after = normalised(before, before.probe, is_given=True)
    window = found.canvas.windows(found.positions, (32, 32))[50]
    fields = [np.abs(fft.fft2(each.image[window] * each.probe)) for each in (before, after)]
    np.testing.assert_allclose(*fields, atol=1e-4 * fields[0].max())
    inside = after.image[found.canvas.covered(found.positions, (8, 8))]
    assert np.percentile(np.abs(inside), 99.9) == pytest.approx(1, abs=0.01)
    assert np.abs(np.angle(inside)).max() < 1.5


def test_a_solver_resumes_from_any_estimate_to_the_same_bits():
    frames = Frames.held(magnitudes_of(CLEAN["frames"], None), torch.device("cpu"))
    wrong = CLEAN["positions"] + np.random.default_rng(0).normal(0, 1, (256, 2))
    start = resumed = pie.Estimate.clear(wrong, 1e3 * CLEAN["probe"])
    unbroken = pie.Solver(start, frames)
    for number in range(10):
        unbroken.run_pass(pie.scheduled(number, 10), 0)
        (solver := pie.Solver(resumed, frames)).run_pass(pie.scheduled(number, 10), 0)
        resumed = solver.estimate()
    np.testing.assert_equal(vars(resumed), vars(unbroken.estimate()))
    assert (resumed.positions != wrong).any()


@given(st.tuples(*[st.floats(-4, 4)] * 2), st.tuples(*[st.floats(-0.2, 0.2)] * 2), st.floats(-3, 3))
def test_a_fit_on_one_region_removes_shift_scale_phase_and_ramp_on_the_rest(shift, slope, phase):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(128, 96)), 2, mode="wrap")
    truth = np.exp(3j * noise)
    rows, columns = np.indices(truth.shape)
    moved = fft.ifft2(ndimage.fourier_shift(fft.fft2(truth), shift))
    moved *= 0.3 * np.exp(1j * (phase + slope[0] * rows + slope[1] * columns))
    region = np.zeros(truth.shape, bool)
    region[12:76, 12:-12] = True
    assert np.abs(aligned(moved, truth, region) - truth)[76:-12, 12:-12].mean() < 0.03
