"""The simulator, refinement, alignment and the scores."""

from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.fft import fftn, ifftn, ifftshift
from scipy import ndimage

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.models.autophasenn import refinement, scoring, solving
from longhaul.models.autophasenn.inference import infer
from longhaul.models.autophasenn.network import build
from longhaul.models.autophasenn.refinement import random_start
from longhaul.models.autophasenn.scoring import iterations_to_converge
from longhaul.models.autophasenn.settings import AutoPhaseNNSettings, CrystalInference, Refinement
from longhaul.models.autophasenn.simulation import SimulatedCrystals
from longhaul.models.request import Request
from longhaul.models.resumable_batches import ResumableBatches
from longhaul.preemption import Paused, Preemption
from longhaul.prepare.origin import Origin
from longhaul.shards import Dataset, write_manifest, write_shard
from tests import volumes
from tests.crystals import aligned_errors, batch_of, refine, textbook
from tests.preemptions import StopAt, in_attempts
from tests.simulated_gpu import GPU, simulated_gpu

crystals = partial(SimulatedCrystals, name="crystals", size=16)
quick = settings(max_examples=15, deadline=None, derandomize=True)


def sample(number):
    magnitude, truth = volumes.noisy(crystals().volume(number), 32)
    return magnitude.astype(np.float32), truth.astype(np.complex64)


@quick
@given(seed=st.integers(0, 2**64), size=st.sampled_from([16, 21, 32]), width=st.floats(0.2, 1))
def test_a_simulated_crystal_is_one_solid_piece_in_the_middle_of_its_box(seed, size, width):
    volume = crystals(seed=seed, size=size, diameter=(width, width)).volume(3)
    amplitude = np.abs(ifftn(ifftshift(volume)))
    assert (volume.dtype, volume.shape) == (np.complex64, (size,) * 3)
    assert 0.9 < amplitude.max() < 1.001
    assert ndimage.label(amplitude > 0.1)[1] == 1
    assert np.allclose(ndimage.center_of_mass(amplitude), (size - 1) / 2, atol=0.06 * size)
    assert amplitude.sum() - amplitude[1:-1, 1:-1, 1:-1].sum() < 0.1


def test_phase_rad_bounds_the_strain():
    def spread(phase_rad, number):
        crystal = ifftn(ifftshift(crystals(phase_rad=phase_rad).volume(number)))
        return np.angle(crystal[np.abs(crystal) > 1e-3]).std()

    assert 0.3 < max(spread(0.5, number) for number in range(10)) <= 0.5
    assert spread(0, 0) < 1e-4


def test_a_stopped_simulation_carries_on_and_more_crystals_keep_the_first(tmp_path):
    def write(name, count, preemption):
        batches = ResumableBatches(tmp_path / name / "work", "", preemption, lambda: None)
        return crystals(count=count).write(tmp_path / name, lambda: None, batches)

    with pytest.raises(Paused):
        write("more", 20, StopAt(2))
    kept, purged, *others = sorted((tmp_path / "more").glob("*.npy"))
    assert len(others) == 6
    inode = kept.stat().st_ino
    purged.write_bytes(b"")
    more, fewer = write("more", 20, Preemption()), write("fewer", 12, Preemption())
    assert kept.stat().st_ino == inode
    assert [(p.name, p.read_bytes()) for p in more[:12]] == [
        (p.name, p.read_bytes()) for p in fewer
    ]
    assert len({path.read_bytes() for path in more}) == 20


@quick
@given(
    number=st.integers(0, 99),
    shift=st.tuples(*[st.floats(-6, 6)] * 3),
    turn=st.floats(-3, 3),
    twin=st.booleans(),
)
def test_alignment_removes_a_shift_a_phase_and_the_twin(number, shift, turn, twin):
    _, truth = sample(number)
    moved = ifftn(ndimage.fourier_shift(fftn(truth), shift)) * np.exp(1j * turn)
    found = aligned_errors(np.flip(moved).conj() if twin else moved, truth)
    assert found["object_error"] < 1e-4
    assert found["phase_error_rad"] < 0.01


def test_alignment_hides_no_real_difference():
    truth = volumes.padded(volumes.crystal(0, 16), 32)
    dimmed = aligned_errors(0.8 * truth, truth)
    assert list(dimmed.values()) == pytest.approx([0.04, 0.04, 0], abs=1e-4)
    flat = aligned_errors(np.abs(truth), truth)
    assert flat["amplitude_error"] < 0.02 < 0.1 < min(flat["object_error"], flat["phase_error_rad"])


@quick
@given(st.integers(0, 99), st.sampled_from([0, 1, 3]), st.floats(0.5, 2), st.floats(0, 0.2))
def test_refinement_follows_the_textbook_iterations(number, shrink_every, blur_px, missing):
    magnitude, _ = sample(number)
    start = volumes.cropped(sample(number + 1)[1], (16,) * 3)
    valid = np.random.default_rng(number).random(magnitude.shape) >= missing
    schedule = Refinement(
        er=2, hio=3, cycles=2, beta=0.7, shrink_every=shrink_every, blur_px=blur_px
    )
    expected, chi2 = textbook(start.astype(complex), magnitude, schedule, valid)
    found, history = refine(start, magnitude, schedule, valid if missing else None)
    assert history[1:] == pytest.approx(chi2, rel=1e-3)
    assert np.allclose(found, expected, atol=1e-3)


def solved(starts, magnitudes, valid, truths):
    """Everything that is computed from a batch."""
    schedule = Refinement(er=1, hio=2, cycles=2, average=2, shrink_every=2)
    crystals, history = refinement.refine(starts, magnitudes, schedule, valid)
    return [
        crystals,
        history,
        scoring.misfit(history[:, -1], magnitudes, valid),
        scoring.best_gain(truths.abs(), magnitudes),
        scoring.peak_offset_px(magnitudes),
        scoring.overhang(magnitudes),
        *scoring.errors(scoring.aligned(crystals, truths), truths).values(),
    ]


@pytest.fixture
def batch(fields):
    magnitudes, truths = (torch.tensor(fields[name][:3]) for name in ("magnitude", "object"))
    valid = torch.from_numpy(np.random.default_rng(0).random(magnitudes.shape) > 0.1)
    return truths.roll(1, 0)[:, 8:24, 8:24, 8:24], magnitudes, valid, truths


def test_a_volume_is_solved_alike_alone_and_beside_others_in_other_units(batch):
    units = torch.tensor([2.0**40, 1, 2.0**-40]).view(3, 1, 1, 1)
    starts, magnitudes, valid, truths = batch
    together = solved(starts * units, magnitudes * units, valid, truths * units)
    together[0] /= units
    for n in range(3):
        alone = solved(*(each[n : n + 1] for each in batch))
        for ours, theirs in zip(alone, together, strict=True):
            torch.testing.assert_close(ours[0], theirs[n], rtol=1e-4, atol=1e-5)


def test_refining_and_scoring_stay_on_the_gpu_and_never_wait_for_it(batch):
    with simulated_gpu() as gpu:
        torch.set_deterministic_debug_mode("error")
        on_gpu = [each.to(GPU) for each in batch]
        gpu.waits.clear()
        assert all(each.is_cuda and len(each) == 3 for each in solved(*on_gpu))
    assert gpu.waits == []


def test_restarts_end_alike_however_many_run_at_once(monkeypatch):
    magnitude, _ = sample(0)
    first = batch_of(random_start(magnitude, np.random.default_rng(0)))
    monkeypatch.setattr(refinement, "SEARCH_HIO", 3)
    given, found = (first, 9, batch_of(magnitude), Refinement(cycles=0, starts=4), None), []
    for size in (1, 2, 8):
        monkeypatch.setattr(refinement, "CPU_BATCH_VOXELS", size * magnitude.size)
        found.append(refinement.best_of_starts(*given))
    assert found[0][1] < 1
    torch.testing.assert_close(found[1:], found[:1] * 2, rtol=1e-3, atol=1e-3)


def test_shrink_wrap_finds_most_crystals_from_a_random_start():
    def error(number, shrink_every):
        magnitude, truth = sample(number)
        start = random_start(magnitude, np.random.default_rng(number))
        found, _ = refine(start, magnitude, Refinement(shrink_every=shrink_every))
        return aligned_errors(found, truth)["object_error"]

    wrapped, loose = (np.median([error(n, every) for n in range(7)]) for every in (5, 0))
    assert wrapped < 0.1 < loose


def test_refine_may_be_a_switch():
    assert CrystalInference(refine=True) == CrystalInference(refine={})
    assert CrystalInference(refine=False) == CrystalInference(refine={"volumes": 0})


def test_the_race_counts_to_the_first_time_that_the_goal_is_met():
    random = np.array([[9, 5, 1.05, 7, 1], [9, 9, 9, 9, 2]])
    ours = np.array([[3, 1.1, 8, 8, 8], [3, 3, 3, 3, 3]])
    assert list(iterations_to_converge(ours, random).values()) == [
        (1 + 5) / 2,
        (2 + 4) / 2,
        1,
        1,
        1,
    ]


def inferred(folder, fields, preemption=None, device="cpu", **settings):
    if not (folder / "samples").exists():
        shard = write_shard(folder / "samples" / "0.h5", [fields], samples=len(fields["magnitude"]))
        write_manifest(folder / "samples", [shard])
    torch.manual_seed(0)
    model = AutoPhaseNNSettings(name="autophasenn", size=32, width=1, design="compact")
    origin = Origin(grid=(len(fields["magnitude"]),))
    request = Request(
        experiment="e",
        dataset="d",
        settings=CrystalInference(batch_size=2, **settings),
        network=build(model, {}).eval().to(device),
        device=torch.device(device),
        trained_on=origin,
        samples=Dataset(folder / "samples"),
        origin=origin,
        splits=None,
        tasks={},
        folder=folder,
        batches=ResumableBatches(folder / "work", "", preemption or Preemption(), lambda: None),
        guard=lambda: None,
    )
    paths = infer(request)
    return durable.read_json(folder / "metrics.json"), [path.read_bytes() for path in paths]


@patch.object(refinement, "CPU_BATCH_VOXELS", 2 * 32**3)
def refined(*arguments):
    schedule = {"er": 3, "hio": 4, "cycles": 1, "volumes": 5, "random_start": True}
    return inferred(*arguments, refine=schedule)


@pytest.fixture(scope="module")
def fields():
    magnitudes, objects = zip(*map(sample, range(5)), strict=True)
    return {"magnitude": np.stack(magnitudes), "object": np.stack(objects)}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, fields):
    return refined(tmp_path_factory.mktemp("unbroken"), fields)


def test_an_inference_that_is_stopped_again_and_again_gives_the_same_files(
    tmp_path, fields, unbroken
):
    resumed, paces = in_attempts(partial(refined, tmp_path, fields), [3] * 8)
    assert len(paces) > 7
    assert resumed == unbroken


@patch("longhaul.models.autophasenn.inference.draw_slices", lambda path, *_: path.touch())
@patch.object(refinement, "SEARCH_HIO", 3)
@pytest.mark.parametrize("known", ["object", "valid"])
def test_a_gpu_solves_the_volumes_at_once_and_agrees_with_the_cpu(tmp_path, fields, known):
    valid = np.random.default_rng(0).random(fields["magnitude"].shape) > 0.1
    given = {name: (fields | {"valid": valid})[name][:2] for name in ("magnitude", known)}
    schedule = {"er": 1, "hio": 2, "cycles": 1, "starts": 3, "random_start": True}
    settings = {"refine": schedule, "max_misfit": 9, "max_difference": 9}
    with patch.object(refinement, "CPU_BATCH_VOXELS", 1):
        expected, _ = inferred(tmp_path / "cpu", given, **settings)
    with simulated_gpu(), patch.object(solving, "refine", wraps=solving.refine) as refining:
        torch.set_deterministic_debug_mode("error")
        found, _ = inferred(tmp_path / "gpu", given, device=GPU, **settings)
        assert [(x.args[0].is_cuda, len(x.args[0])) for x in refining.mock_calls] == [(True, 2)] * 2
    for name in ("chi2", "constant_chi2", "refined", "random_start"):
        assert found[name] == (expected[name] and pytest.approx(expected[name], rel=1e-3))


def test_no_constant_does_better_than_the_two_that_are_reported(unbroken, fields):
    metrics, _ = unbroken
    rows = fields["magnitude"].reshape(5, -1).astype(float)
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    residuals = np.linalg.lstsq(1 / lengths, rows / lengths)[1]
    assert metrics["constant_chi2"] == pytest.approx(residuals.sum() / 5)
    leading = np.linalg.svd(rows / lengths, compute_uv=False)[0]
    assert metrics["scaled_constant_chi2"] == pytest.approx(1 - leading**2 / 5, rel=1e-4)


@patch("longhaul.models.autophasenn.inference._draw", lambda path, *_: path.touch())
def test_a_peak_in_the_corner_and_too_few_voxels_a_fringe_are_named_as_causes(tmp_path, fields):
    magnitudes = fields["magnitude"][:3].copy()
    magnitudes[1] = ifftshift(magnitudes[1])
    magnitudes[2] = volumes.padded(np.abs(crystals(diameter=(0.7, 0.7)).volume(0)), 32)
    counts = {"magnitude": 100 * np.random.default_rng(0).poisson(magnitudes)}
    with pytest.raises(
        LonghaulError, match=r"sample 1 does not fit.*2 more.*far from.*not refined"
    ):
        inferred(tmp_path, counts, refine=False)
    corner, wide = inferred(tmp_path, counts, refine=False, max_misfit=9)[0]["warnings"]
    assert "in 1 of 3 volumes the crystal seems wider than half the box" in wide
    assert "in 1 of 3 volumes the Bragg peak is far from the middle" in corner


@patch("longhaul.models.autophasenn.inference._draw", lambda path, *_: path.touch())
def test_mere_noise_is_no_crystal_though_one_voxel_fits_it(tmp_path):
    noise = np.sqrt(np.random.default_rng(0).poisson(50, (1, 32, 32, 32)))
    with pytest.raises(LonghaulError, match="does not fit its magnitudes"):
        inferred(tmp_path, {"magnitude": noise}, refine={"starts": 1})


@patch("longhaul.models.autophasenn.inference._draw", lambda path, *_: path.touch())
def test_a_good_fit_that_no_other_start_finds_is_refused(tmp_path, fields):
    # So few voxels are fitted by many crystals.
    valid = np.random.default_rng(0).random((1, 32, 32, 32)) < 0.03
    few = {"magnitude": fields["magnitude"][:1], "valid": valid}
    with pytest.raises(LonghaulError, match=r"no other start found it.*infer.max_difference"):
        inferred(tmp_path, few, refine={"starts": 2})
    metrics, _ = inferred(tmp_path, few, refine={"starts": 2}, max_difference=9)
    assert metrics["misfit"] < 0.03 < 0.15 < metrics["difference"]


@patch("longhaul.models.autophasenn.inference._draw", lambda path, *_: path.touch())
def test_every_measured_volume_is_refined_whatever_its_units(tmp_path, fields):
    magnitudes = fields["magnitude"][:1] * np.float32([1e3, 1e6]).reshape(2, 1, 1, 1)
    metrics, _ = inferred(tmp_path, {"magnitude": magnitudes}, refine={"volumes": 1, "cycles": 1})
    assert (metrics["refined"]["volumes"], metrics["warnings"]) == (2, [])
    assert metrics["misfit"] < 0.02 < metrics["chi2"] < 0.5


@pytest.mark.parametrize("spoil", [np.zeros_like, np.negative, ifftshift])
def test_volumes_that_can_teach_nothing_are_refused_before_training(tmp_path, fields, spoil):
    magnitudes = np.stack([fields["magnitude"][0], spoil(fields["magnitude"][1])])
    write_manifest(tmp_path, [write_shard(tmp_path / "0.h5", [{"magnitude": magnitudes}], 2)])
    model = build(AutoPhaseNNSettings(name="autophasenn", size=32, width=1), {})
    with pytest.raises(LonghaulError, match="cannot learn from sample 1,"):
        model.calibrate(Dataset(tmp_path))


@pytest.mark.parametrize(("field", "factor"), [("magnitude", 0), ("magnitude", -1), ("object", 0)])
def test_an_empty_or_negative_volume_is_refused_by_its_number(tmp_path, fields, field, factor):
    spoilt = fields[field].copy()
    spoilt[3] *= factor
    with pytest.raises(LonghaulError, match=f"datasets.d: the {field} of sample 3 is"):
        inferred(tmp_path, fields | {field: spoilt})
