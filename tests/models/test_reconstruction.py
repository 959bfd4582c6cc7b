import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import fft, ndimage

from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.ambiguities import aligned, normalised
from longhaul.models.ptychonn.canvas import Canvas, Stitcher
from longhaul.models.ptychonn.reconstruction import Reconstruction
from longhaul.models.ptychonn.simulation import measure
from longhaul.prepare.images import Threshold
from longhaul.prepare.step import UnfitError
from tests import scans


def reconstruct(frames, positions, probe, passes=30):
    magnitudes = pie.magnitudes_of(frames)
    *_, last = pie.refine(pie.first_guess(magnitudes, positions, probe), magnitudes, passes, 0)
    return normalised(last)


def phase_correlation(found, image, positions):
    truth = found.canvas.take(image, Canvas((0, 0), image.shape))
    region = found.canvas.covered(positions, (8, 8))
    fitted = aligned(found.image, truth, region)
    return np.corrcoef(np.angle(fitted[region]), np.angle(truth[region]))[0, 1]


def test_a_known_object_comes_back_from_a_wrong_probe_but_not_from_swapped_axes():
    scan = scans.simulated(grid=(14, 14), step_px=4)
    guess = np.abs(scan["probe"]) ** 0.5 * np.exp(1j * np.angle(scan["probe"]))
    found = reconstruct(scan["frames"], scan["positions"], guess)
    assert found.errors[-1] < found.errors[0] / 20
    assert phase_correlation(found, scan["object"], scan["positions"]) > 0.98
    swapped = reconstruct(scan["frames"], scan["positions"][:, ::-1], guess)
    assert phase_correlation(swapped, scan["object"], scan["positions"]) < 0.8


def test_a_measured_object_and_probe_come_back_at_their_own_positions(real_data):
    run = np.load(real_data / "ptychography" / "Run1084_recon3_postPC.npz")
    image, probe = run["objectGuess"], run["probeGuess"]
    probe = probe * np.sqrt(1e7 / np.sum(np.abs(probe) ** 2))
    positions = np.column_stack([run["ycoords"], run["xcoords"]]).astype(float)
    random = np.random.default_rng(0)
    windows = Canvas((0, 0), image.shape).windows(positions, probe.shape)
    frames = np.array([measure(image[window], probe, random) for window in windows])
    assert phase_correlation(reconstruct(frames, positions, probe, 8), image, positions) > 0.95


def test_normalising_changes_no_frame():
    scan = scans.simulated()
    canvas = Canvas.around(scan["positions"], (32, 32))
    rows, columns = np.indices(canvas.shape)
    image = canvas.take(scan["object"], Canvas((0, 0), scan["object"].shape))
    skewed = 7 * image * np.exp(1j * (0.3 * rows - 0.2 * columns + 2))
    before = Reconstruction(skewed, scan["probe"], scan["positions"], np.zeros(0))
    after, window = normalised(before), canvas.windows(scan["positions"], (32, 32))[50]
    fields = [np.abs(fft.fft2(each.image[window] * each.probe)) for each in (before, after)]
    np.testing.assert_allclose(*fields, atol=1e-4 * fields[0].max())
    inside = after.image[canvas.covered(scan["positions"], (8, 8))]
    assert np.abs(inside).max() == pytest.approx(1, abs=0.01)
    assert np.abs(np.angle(inside)).max() < 1.5


def test_a_reconstruction_resumes_to_the_same_bits(tmp_path):
    scan = scans.simulated()
    magnitudes = pie.magnitudes_of(scan["frames"])
    start = pie.first_guess(magnitudes, scan["positions"], scan["probe"])
    states = list(pie.refine(start, magnitudes, 5, 0))
    states[2].save(tmp_path / "state.npz", lambda: None)
    *_, resumed = pie.refine(Reconstruction.load(tmp_path / "state.npz"), magnitudes, 5, 0)
    np.testing.assert_equal(vars(resumed), vars(states[-1]))


def test_a_masked_detector_pixel_is_refused_until_a_threshold_clears_it():
    frames = scans.simulated()["frames"].astype("uint32")
    frames[:, 3, 5] = 2**32 - 1
    with pytest.raises(UnfitError, match=r"4\.29497e\+09 in every frame"):
        pie.check_frames(pie.magnitudes_of(frames))
    cleared = Threshold(above=1e9).apply(frames)
    assert not cleared[:, 3, 5].any()
    pie.check_frames(pie.magnitudes_of(cleared))


def test_frames_with_the_beam_in_the_corner_are_refused():
    pie.check_frames(pie.magnitudes_of(scans.simulated()["frames"]))
    with pytest.raises(UnfitError, match="Add an fftshift"):
        pie.check_frames(pie.magnitudes_of(scans.members()["data"]))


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


@given(st.lists(st.tuples(*[st.floats(-20, 20)] * 2), min_size=1, max_size=30), st.integers(1, 8))
def test_patches_cut_at_any_positions_stitch_back_to_the_image(places, size):
    positions, whole = np.array(places), Canvas((-30, -30), (60, 60))
    image = np.random.default_rng(0).random(whole.shape).astype("float32")
    canvas = Canvas.around(positions, (size, size))
    stitcher = Stitcher(canvas, (size, size))
    stitcher.add(np.array([image[w] for w in whole.windows(positions, (8, 8))]), positions)
    covered = canvas.covered(positions, (size, size))
    np.testing.assert_array_equal(
        stitcher.image(), np.where(covered, canvas.take(image, whole), np.nan)
    )
