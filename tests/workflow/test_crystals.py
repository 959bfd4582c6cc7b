"""AutoPhaseNN in miniature: from nothing to the report, with measured volumes and fine-tuning."""

import csv

import h5py
import numpy as np
import pytest
import tifffile
import torch
import yaml

from longhaul.errors import LonghaulError
from longhaul.models.autophasenn.simulation import SimulatedCrystals
from longhaul.registry import stage_version
from longhaul.shards import Dataset
from longhaul.trained import load_model
from tests import volumes
from tests.planned import Planned
from tests.project import REPOSITORY, Project
from tests.workflow.test_stage_versions import weighted

# (stage, version) → figures of the miniature's output. Add a row for a new version.
FIGURES = {
    ("simulate", 1): [2.46904, -0.596272],
    ("train", 2): [0.183771, 0.166],
    ("infer", 2): [0.199847, 0.104941, 0.325816, 0.00860393],
}
# Version of infer → the χ² with which refinement ends.
REFINED = {2: 0.00314264}


def miniature(scan):
    """The shipped experiment at half the side, and a second that starts from it."""
    config = yaml.safe_load((REPOSITORY / "config" / "config.yaml").read_text())
    data, experiment = config["datasets"]["autophasenn"], config["experiments"]["autophasenn"]
    data["files"]["crystals"]["simulate"] |= {"count": 48, "size": 16}
    data |= {
        "prepare": [{"upsample": {"size": 32, "noise": "none"}}],
        "split": {"by": "random", "val": 0.2},
    }
    experiment["model"] |= {"size": 32, "width": 2}
    experiment["train"] |= {"epochs": 3}
    refine = {"volumes": 2, "cycles": 1, "random_start": True}
    experiment["infer"] = {"refine": refine, "datasets": ["measured"]}
    measured = {
        "files": {"scan": {"path": str(scan)}},
        "fields": {"intensity": {"file": "scan"}},
        "prepare": [{"centre": {"size": 32}}],
        "split": {"by": "random", "val": 0, "test": 0},
    }
    train = {"init_from": "autophasenn", "epochs": 40, "lr": 2e-3, "schedule": "constant"}
    tuned = {"dataset": "measured", "model": experiment["model"], "train": train}
    return {
        "datasets": {"autophasenn": data, "measured": measured},
        "experiments": {"autophasenn": experiment, "tuned": tuned},
    }


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("crystals"))
    unseen = SimulatedCrystals(name="crystals", size=16, seed=1).volume(0)
    # Counts in other units, off the middle of a larger detector.
    counts = np.pad(30 * volumes.noisy(unseen, 32)[0] ** 2, [(0, 3), (9, 2), (1, 6)])
    tifffile.imwrite(project.folder / "scan.tif", counts.astype(np.uint32))
    planned = Planned(project.folder, miniature(project.folder / "scan.tif"))
    plan = planned.plan()
    planned._run(plan, plan.report())
    return project


def test_the_held_out_crystals_are_predicted_and_scored_as_the_files_say(project):
    test, metrics = (
        Dataset(project.task("shard", "autophasenn"), "test"),
        project.metrics("autophasenn"),
    )
    measured = test.read(slice(None))["magnitude"]
    with h5py.File(project.results / "autophasenn" / "predictions.h5") as file:
        assert file["index"][:].tolist() == test.indices.tolist()
        for group, scores in ((file, metrics), (file["refined"], metrics["refined"])):
            crystals = group["amplitude"][:] * np.exp(1j * group["phase"][:])
            assert not group["phase"][:][crystals == 0].any()
            found = [np.abs(np.fft.fftshift(np.fft.fftn(volumes.padded(c, 32)))) for c in crystals]
            chi2 = [
                ((f - m) ** 2).sum() / (m**2).sum() for f, m in zip(found, measured, strict=False)
            ]
            assert group["chi2"][:] == pytest.approx(chi2, rel=1e-3)
            assert (scores["chi2"], scores["volumes"]) == pytest.approx(
                (np.mean(chi2), len(chi2)), 1e-3
            )
    assert (metrics["split"], metrics["volumes"], metrics["warnings"]) == ("test", len(test), [])
    assert metrics["refined"]["chi2"] < metrics["chi2"] / 3


def test_a_measured_volume_in_other_units_is_predicted_and_refined(project):
    metrics = project.metrics("autophasenn/measured")
    assert metrics["refined"]["chi2"] < 0.02 < metrics["chi2"] < 0.3
    assert (metrics["constant_chi2"], metrics["warnings"]) == (None, [])
    assert "object_error" not in metrics


def test_fine_tuning_fits_the_measured_volume_better_and_keeps_the_input_scaling(project):
    tuned = project.metrics("tuned")
    assert tuned["chi2"] < 0.7 * project.metrics("autophasenn/measured")["chi2"]
    assert "the scores are on train" in tuned["warnings"][0]
    models = [load_model(project.results / name / "model.pt") for name in ("autophasenn", "tuned")]
    assert torch.equal(*(model.weights["root_mean"] for model in models))


def test_the_report_shows_each_result_with_its_figure(project):
    page = project.result("report.html").decode()
    assert page.count("data:image/png;base64,iVBOR") == 3
    assert "autophasenn on measured" in page
    assert "<dt>iterations.ratio</dt>" in page


def test_a_script_gets_the_same_crystals_from_the_model_file(project):
    model = load_model(project.results / "autophasenn" / "model.pt")
    test = Dataset(project.task("shard", "autophasenn"), "test").read(slice(None))["magnitude"]
    amplitude, _ = model.predict(test)
    with h5py.File(project.results / "autophasenn" / "predictions.h5") as file:
        gained = amplitude * file["gain"][:][:, None, None, None]
        assert np.allclose(gained, file["amplitude"], atol=1e-4)
    with pytest.raises(LonghaulError, match="samples of 32×32×32, and these are 32×32×32\\."):
        model.predict(test[0])


def test_each_stage_still_gives_the_output_of_its_version(project):
    last = np.load(project.task("simulate") / "files" / "crystal_000047.npy")
    history = list(csv.DictReader(project.result("autophasenn/history.csv").decode().splitlines()))
    metrics = project.metrics("autophasenn")
    with h5py.File(project.results / "autophasenn" / "predictions.h5") as file:
        refining = file["refined/chi2_by_iteration"][:].mean(axis=0)
    figures = {
        "simulate": [weighted(np.abs(last)), weighted(np.angle(last) * np.abs(last))],
        "train": [float(history[-1][name]) for name in ("train_loss", "val_loss")],
        "infer": [
            *(metrics[name] for name in ("chi2", "constant_chi2", "object_error")),
            refining[15],
        ],
    }
    for stage, found in figures.items():
        # Loose enough for another processor's rounding.
        assert found == pytest.approx(
            FIGURES[stage, stage_version(stage, "autophasenn")], rel=5e-3
        ), stage
    # Hybrid input-output amplifies rounding: instruction sets differ by 2e-5 at iteration 15, and
    # by 1e-2 at the end.
    assert metrics["refined"]["chi2"] == pytest.approx(
        REFINED[stage_version("infer", "autophasenn")], rel=5e-2
    )
