"""Keys hold a stage's version and not its code, so a changed result needs a raised version."""

import csv

import numpy as np
import pytest

from longhaul.registry import stage_version
from longhaul.shards import Dataset
from tests import scans

# (stage, version) → figures of the miniature's output. Add a row for a new version.
FIGURES = {
    ("simulate", 1): [357.222, 0.42327, 20.0923, 9.2401],
    ("reconstruct", 2): [0.00156028, 0.422912],
    ("prepare", 5): [1567.61, 0.285448, 5.38539],
    ("shard", 3): [77.1359, 67.1208, 86.4823],
    ("train", 3): [0.271042, 0.197478],
    ("infer", 2): [0.216208, 0.0174461],
}


def weighted(values):
    """A sum that notices a shift, a flip or another order."""
    weights = np.cos(np.arange(values.size) * 0.37) + np.linspace(0, 1, values.size)
    return float(np.mean(values.ravel() * weights))


def figures(project):
    found = np.load(project.task("reconstruct", "star") / "reconstruction.npz")
    samples = Dataset(project.task("prepare")).read(slice(None))
    history = list(csv.DictReader(project.result("star/history.csv").decode().splitlines()))
    splits = [Dataset(project.task("shard"), name).indices for name in ("train", "val", "test")]
    return {
        "simulate": [weighted(np.abs(values)) for _, values in sorted(scans.simulated().items())],
        "reconstruct": [found["errors"][-1], weighted(np.abs(found["image"]))],
        "prepare": [weighted(np.abs(samples[name])) for name in ("frames", "labels", "positions")],
        "shard": [weighted(indices) for indices in splits],
        "train": [float(history[-1][name]) for name in ("train_loss", "val_loss")],
        "infer": [project.metrics("star")[name] for name in ("phase_mse", "amplitude_mse")],
    }


def test_each_stage_that_computes_still_gives_the_output_of_its_version(unbroken):
    for stage, found in figures(unbroken).items():
        # Loose enough for another processor's rounding.
        version = stage_version(stage, "scan" if stage == "prepare" else "ptychonn")
        assert found == pytest.approx(FIGURES[stage, version], rel=3e-3), stage


def test_the_stages_that_only_move_bytes_still_name_their_files_as_their_version_does(unbroken):
    names = {
        (receipt["stage"], receipt["stage_version"]): list(receipt["outputs"])
        for receipt in unbroken.receipts("d*")
    }
    assert names == {
        ("download", 1): ["content"],
        ("decompress", 1): ["files/data.npy", "files/probe.npy", "files/scan.npy"],
    }
