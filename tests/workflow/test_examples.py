"""The shipped configs, in miniature. `make acceptance` runs them at full size.

The default config goes through Snakemake. The examples' jobs run in this process.
"""

import numpy as np
import pytest
import yaml
from skimage.transform import resize

from longhaul.shards import Dataset
from tests import scans
from tests.maintenance.site import Site
from tests.project import REPOSITORY

STAR = "config/examples/siemens_star.yaml"
PUBLISHED = "config/examples/ptychonn_published.yaml"


@pytest.fixture
def shipped(tmp_path):
    return Site.create(tmp_path / "project")


@pytest.mark.acceptance
def test_the_default_config_learns_offline(shipped):
    over = {
        "datasets.ptychonn.files.scan.simulate.grid": [40, 24],
        "experiments.ptychonn.train.epochs": 6,
        "experiments.ptychonn.resources.threads": 1,
    }
    assert "download" not in shipped.run("infer_ptychonn", over=over).stages
    assert shipped.metrics("ptychonn")["phase_correlation"] > 0.5


@pytest.mark.acceptance
def test_the_measured_star_goes_from_a_url_to_a_picture(shipped, server, real_data):
    scan = (real_data / "ptychography" / "siemens-star-small.npz.bz2").read_bytes()
    steps = yaml.safe_load((REPOSITORY / STAR).read_text())["datasets"]["siemens_star"]["prepare"]
    steps[1]["reconstruct"]["passes"], steps[3]["synthesise"]["count"] = 8, 2500
    over = {
        "datasets.siemens_star.files.scan.url": server.serve("star.npz.bz2", scan),
        "datasets.siemens_star.prepare": steps,
        "experiments.siemens_star.train.epochs": 2,
        "experiments.siemens_star.resources.threads": 1,
    }
    shipped.edit(over, "over.yaml")
    shipped.make("infer_siemens_star", STAR, "over.yaml")
    whole, labels = (receipt["facts"] for receipt in shipped.receipts("reconstruct"))
    assert {labels["frames"], whole["frames"]} == {312, 516}
    assert max(labels["error"], whole["error"]) < 0.016
    metrics = shipped.metrics("siemens_star")
    assert metrics["held_out_frames"] == 155
    assert 0.1 < metrics["phase_variance"] < 0.2
    assert metrics["phase_correlation"] > 0.8
    assert metrics["refined"]["phase_correlation"] > 0.95
    assert metrics["far_from_training"]["pixels"] == metrics["pixels"] > 20_000
    assert metrics["warnings"] == []


@pytest.mark.parametrize("verb", ["shard", pytest.param("infer", marks=pytest.mark.acceptance)])
def test_the_published_recipe_runs_on_files_of_the_papers_layout(shipped, server, tmp_path, verb):
    paths, name = scans.write_published_layout(tmp_path, lines=6), "ptychonn_published"
    over = {
        f"datasets.{name}.files.{file}": {
            "url": server.serve(path.name, path.read_bytes()),
            "sha256": None,
            "size": None,
        }
        for file, path in paths.items()
    }
    over[f"datasets.{name}.split"] = {"train": [0, 18], "val": [18, 24], "test": [[4, 6], [4, 6]]}
    over[f"experiments.{name}.train.epochs"] = 1
    shipped.edit(over, "over.yaml")
    shipped.make(f"{verb}_{name}", PUBLISHED, "over.yaml")

    test = Dataset(shipped.task("shard"), "test").read(slice(None))
    raw = np.load(paths["diffraction"])["arr_0"][5, 4, 32:-32, 32:-32]
    expected = resize(raw, (64, 64), preserve_range=True, anti_aliasing=True)
    np.testing.assert_allclose(test["frames"][2], expected * (expected >= 3), rtol=1e-5)
    np.testing.assert_array_equal(test["labels"][2], np.load(paths["labels"])[5, 4])
    assert test["positions"].tolist() == [[12, 12], [12, 15], [15, 12], [15, 15]]
    if verb == "infer":
        assert shipped.receipts("train")[0]["facts"]["parameters"] == 1_247_074
        assert shipped.metrics(name)["pixel_size_m"] == 1e-8
