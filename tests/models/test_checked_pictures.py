"""Every picture is held to its own frames: right, or refused with the cause."""

import json
from dataclasses import replace

import h5py
import numpy as np
import pytest
import tifffile

from benchmarks.methods import Inferred, Scan, compared
from longhaul.errors import LonghaulError
from longhaul.models.ptychonn import pie, refinement
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.report.frc import ring_correlation
from longhaul.shards import Dataset
from longhaul.trained import load_model
from tests import microscope
from tests.microscope import OBJECT, OVERFLOW, POINTS, PROBE, agreement, beam, blobs, dataset, scan
from tests.planned import Planned
from tests.undrawn import drawn, undrawn  # noqa: F401

TRAINED = {
    "model": {"name": "ptychonn", "width": 8},
    "train": {"epochs": 5, "batch_size": 32, "lr": 4e-3, "schedule": "one_cycle"},
}
REGION = {"by": "region", "test": 0.4}
GIVEN = {"patches": {"image": OBJECT, "size": 16}}
TOMORROW = scan(seed=1)


def project_of(folder, data, **experiment):
    experiments = {"e": {"dataset": "d", **TRAINED, **experiment}}
    return Planned(folder, {"datasets": {"d": data}, "experiments": experiments})


def results(project, place="."):
    folder = project.folder / "results" / "e" / place
    return folder, json.loads((folder / "metrics.json").read_text())


def further(project, arrays, **infer):
    name = f"scan{len(list(project.folder.glob('scan*.npz')))}"
    over = {f"datasets.{name}": dataset(project.folder / f"{name}.npz", arrays)}
    plan = project.plan(over | {"experiments.e.infer": infer | {"datasets": [name]}})
    tasks = plan.experiments["e"]
    project._run(plan, plan.publisher.publish(tasks.results, *[[tasks.infer(name)]] * 2))
    return results(project, name)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Its detector has a hot column, and its positions are stated with the axes swapped."""
    folder, arrays = tmp_path_factory.mktemp("checked"), scan()
    arrays["frames"][:, :, 3], arrays["frames"][9], arrays["frames"][20, 15, 15] = 9000, 0, OVERFLOW
    arrays["positions"] = arrays["positions"][:, ::-1]
    steps = [{"reconstruct": {"probe": PROBE, "passes": 12}}, {"patches": {"size": 16}}]
    steps += [{"synthesise": {"count": 2000}}]
    project = project_of(folder, dataset(folder / "d.npz", arrays, steps, split=REGION))
    project.run("infer", "e")
    own, project.metrics = results(project)
    project.arrays, project.files = arrays, {path.name: path.read_bytes() for path in own.iterdir()}
    (folder / "own").mkdir()
    for name, content in project.files.items():
        (folder / "own" / name).write_bytes(content)
    return project


def swapped(arrays):
    return arrays | {"positions": arrays["positions"][:, ::-1]}


def test_the_better_picture_is_shown_and_the_scores_stay_the_networks(project):
    metrics, own = project.metrics, project.folder / "own"
    assert metrics["image"] == "refined"
    assert metrics["misfit"]["refined"] < 0.02 < metrics["misfit"]["network"] < 0.5
    assert 0.8 < metrics["phase_correlation"] < metrics["refined"]["phase_correlation"]
    assert (metrics["blank_frames"], metrics["missing_pixels"]) == (1, 255 * 32 + 1)
    assert "(column, row)" in metrics["warnings"][0]
    with h5py.File(own / "predictions.h5") as file:
        np.testing.assert_array_equal(tifffile.imread(own / "phase.tif"), file["refined/phase"])
        scored = file["stitched/held_out"][:]
        pair = (file[f"{group}/phase"][:][scored] for group in ("stitched", "reference"))
        assert np.corrcoef(*pair)[0, 1] == pytest.approx(metrics["phase_correlation"])
        for group, found in (("stitched", metrics), ("refined", metrics["refined"])):
            rings = ring_correlation(file[f"{group}/phase"][:], file["reference/phase"][:], scored)
            assert found["phase_resolution_px"] == (rings and rings.resolution_px)
    assert agreement(*microscope.picture(own, "refined", project.arrays["object"]))[0] < 0.08
    assert (
        project.files["labels.png"] == (project.folder / "results/d.labels/labels.png").read_bytes()
    )


def test_no_scored_pixel_lies_in_the_window_of_a_frame_that_trained(project):
    (shards,) = project.store.glob("shard/*")
    learnt = [Dataset(shards, name).read(slice(None))["positions"] for name in ("train", "val")]
    with h5py.File(project.folder / "own" / "predictions.h5") as file:
        scored = np.argwhere(file["stitched/held_out"][:]) + file.attrs["origin_px"]
    assert len(scored) == project.metrics["pixels"] > 500
    assert np.abs(scored[:, np.newaxis] - np.concatenate(learnt)).max(axis=2).min() >= 16.5


def test_predict_gives_what_the_workflow_does_whatever_the_missing_pixels_hold(project):
    model, frames = load_model(project.folder / "own" / "model.pt"), project.arrays["frames"]
    with h5py.File(project.folder / "own" / "predictions.h5") as file:
        expected = file["phase"][:]
    assert np.isnan(expected).any(axis=(1, 2)).nonzero()[0].tolist() == [9]
    other = frames.astype("f4")
    other[:, :, 3], other[20, 15, 15] = 77, np.nan
    for each in (frames, other, other / 5):
        np.testing.assert_allclose(model.predict(each)[1], expected, atol=1e-4)


def test_a_dimmer_scan_with_a_new_gap_comes_out_right(project):
    arrays = swapped(scan(seed=1, photons=2e5))
    arrays["frames"][:, 20:22] = OVERFLOW
    folder, metrics = further(project, arrays)
    assert metrics["flux_ratio"] == pytest.approx(0.2, rel=0.1)
    assert agreement(*microscope.picture(folder, "stitched", arrays["object"]))[1] > 0.6
    assert agreement(*microscope.picture(folder, "refined", arrays["object"]))[0] < 0.08
    assert np.nanmean(tifffile.imread(folder / "amplitude.tif")) == pytest.approx(0.85, abs=0.1)


@pytest.mark.usefixtures("drawn")
def test_a_stronger_specimen_gets_its_whole_phase_or_is_refused(project):
    arrays = swapped(scan(blobs(2, radians=2.8)))
    folder, metrics = further(project, arrays)
    assert metrics["image"] == "refined"
    assert agreement(*microscope.picture(folder, "refined", arrays["object"]))[0] < 0.2
    with pytest.raises(LonghaulError, match=r"has not learnt such a sample.*infer\.refine"):
        further(project, arrays, refine=False)


def imaged(project, photons, every=1):
    """A scan of an object that the model has not seen, at every so many positions on each axis."""
    arrays = scan(seed=1, photons=photons)
    chosen = np.arange(POINTS**2).reshape(POINTS, POINTS)[::every, ::every].ravel()
    frames, positions = (arrays[name][chosen] for name in ("frames", "positions"))
    truth = np.angle(arrays["object"])
    new = Scan(frames, 1.0 * positions, arrays["probe"], truth, Canvas((0, 0), truth.shape))
    return new, Inferred.of(project, "e", replace(new, positions=new.positions[:, ::-1]))


@pytest.mark.parametrize(("photons", "every"), [(1e4, 1), (1e3, 1), (100, 1), (1e6, 3)])
def test_the_default_is_as_true_as_the_best_method_at_any_dose_and_overlap(project, photons, every):
    new, inferred = imaged(project, photons, every)
    passes = inferred.metrics["misfit"]["passes"] + refinement.PATIENCE
    found = compared(new, inferred, passes=passes)
    assert found["default"] > max(found.values()) - 0.01, found


def test_a_refinement_that_fits_the_noise_is_not_kept(project, monkeypatch):
    """Only frames that it did not use can show that."""
    monkeypatch.setattr(refinement.Schedule, "steps", lambda *_: pie.Steps(image=2))
    monkeypatch.setattr(refinement, "SMOOTHING_PX2", 0)
    _, inferred = imaged(project, 300)
    assert inferred.metrics["image"] == "network"
    np.testing.assert_array_equal(inferred.phase, inferred.network.phase)


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        (swapped(scan(seed=1, probe=beam(-1))), "other side of focus"),
        (TOMORROW, "`axes`"),
        (swapped(TOMORROW | {"positions": 1.5 * TOMORROW["positions"]}), "geometry"),
    ],
    ids=["focus", "axes", "geometry"],
)
def test_a_picture_that_does_not_explain_its_frames_is_refused_and_left_to_look_at(
    project, arrays, cause
):
    with pytest.raises(
        LonghaulError, match=rf"{cause}.*Look at \S+rejected\.png.*max_misfit"
    ) as caught:
        further(project, arrays)
    picture = str(caught.value).split("Look at ")[1].partition(". To")[0]
    assert [path.name for path in project.folder.glob(picture.removeprefix(f"{project.folder}/"))]


def test_whoever_has_looked_can_accept_it(project):
    _, metrics = further(project, swapped(scan(seed=1, probe=beam(-1))), max_misfit=9, refine=False)
    assert metrics["misfit"]["network"] > 0.8
    assert (metrics["image"], metrics["misfit"]["refined"]) == ("network", None)


@pytest.mark.parametrize(
    "image", [blobs() * 3 * np.exp(3j), microscope.hills()], ids=["3 rad", "8 rad"]
)
def test_given_labels_of_any_phase_and_no_probe_are_learnt_and_checked(tmp_path, image):
    steps = [GIVEN, {"synthesise": {"count": 1500}}]
    project = project_of(tmp_path, dataset(tmp_path / "d.npz", scan(image), steps, split=REGION))
    project.run("infer", "e")
    folder, metrics = results(project)
    assert metrics["reference"] == "labels"
    assert metrics["phase_correlation"] > 0.8
    assert metrics["phase_mse"] < metrics["phase_variance"] / 2
    assert agreement(*microscope.picture(folder, "refined", image))[0] < 0.15


@pytest.mark.parametrize("model", ["ptychonn", "mine.py:Net"])
def test_a_random_split_of_overlapping_frames_gives_no_score(tmp_path, monkeypatch, model):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Linear):\n"
        "    def __init__(self): super().__init__(16, 16)\n"
        "    def forward(self, frames): return super().forward(frames[:, ::2, ::2]) + 0j\n"
    )
    data = dataset(tmp_path / "d.npz", scan(), [GIVEN], split={"by": "random", "test": 0.2})
    project = project_of(tmp_path, data, model=model, train={"epochs": 1})
    project.run("infer", "e")
    _, metrics = results(project)
    assert metrics["phase_correlation" if model == "ptychonn" else "correlation"] is None
    assert "split by region" in metrics["warnings"][0]


def test_a_model_learns_from_a_probe_before_its_scan_exists(tmp_path):
    np.save(tmp_path / "probe.npy", beam())
    data = dataset(
        tmp_path / "d.npz", {}, [{"synthesise": {"probe": {"file": "p"}, "count": 3000}}]
    )
    data["files"]["p"] = {"path": str(tmp_path / "probe.npy")}
    (tmp_path / "d.npz").unlink()
    project = project_of(tmp_path, data)
    assert [receipt.stage for receipt in project.run("train", "e")] == ["prepare", "shard", "train"]
    np.savez(tmp_path / "d.npz", **TOMORROW)
    assert "train" not in [receipt.stage for receipt in project.run("infer", "e")]
    folder, _ = results(project)
    phase, truth = microscope.picture(folder, "stitched", TOMORROW["object"])
    assert np.corrcoef(phase, np.angle(truth))[0, 1] > 0.8
    assert agreement(*microscope.picture(folder, "refined", TOMORROW["object"]))[0] < 0.1


def test_two_scans_of_different_flux_train_one_model(tmp_path):
    project = project_of(
        tmp_path, dataset(tmp_path / "d.npz", scan(), [GIVEN], split=REGION), dataset=["d", "b"]
    )
    dim = scan(seed=1, photons=1e5)
    over = {"datasets.b": dataset(tmp_path / "b.npz", dim, [GIVEN], split=REGION)}
    project.run("infer", "e", over | {"experiments.e.train.epochs": 20})
    for place in (".", "b"):
        _, metrics = results(project, place)
        assert metrics["phase_correlation"] > 0.7
        assert metrics["amplitude_mse"] < 0.01


def test_given_labels_are_checked_in_their_own_pixels_though_the_frames_are_cropped(tmp_path):
    arrays, steps = scan(), [{"crop": {"size": 24}}, {"patches": {"image": OBJECT, "size": 12}}]
    project = project_of(tmp_path, dataset(tmp_path / "d.npz", arrays, steps, split=REGION))
    project.run("infer", "e", {"experiments.e.train.epochs": 30})
    folder, metrics = results(project)
    assert metrics["far_from_training"]["beyond_px"] == 16
    assert agreement(*microscope.picture(folder, "refined", arrays["object"]))[0] < 0.1


def test_of_a_reconstruction_nothing_but_its_probe_and_gaps_reaches_random_objects(tmp_path):
    steps = [{"reconstruct": {"probe": PROBE, "passes": 4, "max_misfit": 1}}]
    steps += [{"synthesise": {"probe": "reconstructed", "count": 100, "photons": [1e3, 1e6]}}]
    arrays = scan() | {"mask": np.tile(np.arange(32) == 12, (32, 1))}
    samples = project_of(tmp_path, dataset(tmp_path / "d.npz", arrays, steps)).samples("e")
    assert sum(map(len, samples.values())) == 100
    train = samples["train"].read(slice(None))
    assert train["synthetic"].all()
    assert (train["valid_pixels"] == ~arrays["mask"]).all()
    # At one flux, but with the noise of each one's own.
    assert np.ptp(np.log10(train["frames"].sum((1, 2)))) < 0.5
    assert np.ptp((train["frames"] > 0).mean((1, 2))) > 0.3


FROM_PROBE = {"synthesise": {"probe": PROBE, "count": 9}}


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([FROM_PROBE], "its whole scan is held out. Remove split"),
        ([GIVEN, FROM_PROBE, {"synthesise": {"probe": OBJECT, "count": 9}}], "names two probes"),
        ([GIVEN, {"synthesise": {"count": 9, "size": 8}}], "which the labels decide"),
        ([{"synthesise": {"count": 9}}], "or give it a probe"),
        (
            [{"numpy:flip": {"field": "positions"}}, "reconstruct", {"patches": {"size": 8}}],
            "Use the field's axes and unit",
        ),
    ],
)
def test_steps_that_cannot_work_together_are_refused_with_the_cure(tmp_path, steps, message):
    with pytest.raises(LonghaulError, match=message):
        project_of(tmp_path, dataset(tmp_path / "d.npz", {}, steps, split=REGION)).plan()
