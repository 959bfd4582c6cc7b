"""docs/tutorial.md without Snakemake, and the slips that its reader may make."""

import json

import h5py
import numpy as np
import pytest
import yaml

from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.models.ptychonn.scoring import reference_image
from longhaul.shards import Dataset
from tests import tutorial
from tests.maintenance.site import Site

POINT = "mine-width_4"


@pytest.fixture
def site(study):
    study.write({"model.py": tutorial.MODEL, "config/config.yaml": tutorial.DATASET})
    site = Site(study.folder)
    site.edit(yaml.safe_load(tutorial.EXPERIMENT))
    tutorial.write_scan(site.folder / "data" / "scan.cxi", points=8)
    return site


def test_inspect_prints_the_pages_dataset(site):
    assert tutorial.DATASET in site.says("inspect", "data/scan.cxi")


def metrics_with(site, rows, *later):
    steps = yaml.safe_load(tutorial.DATASET)["datasets"]["scan"]["prepare"]
    steps[0]["reconstruct"] |= {"passes": 10, "rows": rows}
    site.edit({"datasets.scan.prepare": [*steps, *later], "datasets.scan.split.val": 0.3})
    site.edit({"experiments.mine.train.epochs": 1})
    site.make(f"infer_{POINT}")
    return json.loads(site.result(f"{POINT}/metrics.json"))


def test_held_out_frames_are_scored_against_the_reference_and_not_their_blank_labels(site):
    metrics = metrics_with(site, [0, 0.75])
    assert (metrics["split"], metrics["warnings"]) == ("test", [])
    with h5py.File(site.results / POINT / "predictions.h5") as file:
        index, found = file["index"][:], file["output"][:]
    positions = Dataset(site.task("prepare")).read(slice(None), ["positions"])["positions"][index]
    whole, part = (
        Reconstruction.load(site.task("reconstruct", name) / FILE)
        for name in ("scan.whole", "scan")
    )
    image = reference_image(whole, part, (16, 16))
    truth = np.stack([image[window] for window in whole.canvas.windows(positions, (32, 32))])
    unseen = ~whole.canvas.covered(part.positions, (33, 33))
    unseen = np.stack([unseen[window] for window in whole.canvas.windows(positions, (32, 32))])
    assert 0 < unseen.mean() < 1
    assert metrics["mse"] == pytest.approx(np.mean(abs(found - truth)[unseen] ** 2), rel=1e-4)


def test_labels_that_a_step_has_changed_are_scored_where_they_are_known(site):
    metrics = metrics_with(site, [0, 0.75], {"numpy:conj": {"field": "labels"}})
    assert metrics["split"] == "val"
    assert "no labels for its held-out frames" in metrics["warnings"][0]


def test_why_says_that_conditions_are_to_be_checked(site):
    assert f"success {POINT}.last.run\n  its conditions are to be checked" in site.says("why")


@pytest.mark.parametrize(
    ("written", "slip", "cure"),
    [
        ("model.py:Net", "model.py: Net", "line 15 has a space in model.py: Net. Remove it."),
        ("model.py:Net", "Net", "Name one of your own as file.py:name."),
        ("lr: 1.0e-2", "lr: [0.1, 0.2]", "list them under the experiment's matrix."),
        ("model.params.width", "lr", "matrix.lr is not a setting. Did you mean train.lr?"),
        ("    matrix:", "    gpus: 1\n    matrix:", "Did you mean resources.gpus?"),
        (
            "experiments:",
            "datasets:",
            "datasets is given twice, and the first would be lost. Merge",
        ),
        ("      - patches: {size: 32}\n", "", "has no labels to learn from. Add them"),
    ],
)
def test_a_slip_in_the_config_is_told_its_cure(site, written, slip, cure):
    text = (tutorial.DATASET + tutorial.EXPERIMENT).replace(written, slip)
    (site.folder / "config" / "config.yaml").write_text(text)
    assert cure in site.longhaul("status").output


def test_a_slip_in_a_command_is_told_its_cure(site):
    assert "add that with --configfile" in site.says("status", "infer_other", code=1)
    words = ("status", "--configfile", "config/config.yaml", "infer_mine")
    assert "put it before --configfile" in site.says(*words, code=1)
