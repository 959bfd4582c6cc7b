"""What each release stored opens, whole, in this version."""

import json
import os
import re

import numpy as np
import pytest
from scipy import sparse

from longhaul.errors import LonghaulError
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.shards import Dataset, write
from longhaul.store.folders import TaskFolder
from longhaul.trained import load_model
from longhaul.training.checkpoint import LINEAGE, Checkpoints
from longhaul.training.tensors import read_sealed, write_sealed
from longhaul.training.train_state import TrainState
from tests.maintenance.site import Site
from tests.project import Project
from tests.release.keeping import (
    CODECS,
    RELEASES,
    STEPS_BEFORE_THE_STOP,
    losses,
    predictions,
    samples,
    shuffled,
    unpack,
)


def opened(name, folder):
    site = Site(Project.create(folder).folder)
    unpack(name, folder)
    site.known = json.loads((folder / "known.json").read_text())
    return site


@pytest.fixture(params=RELEASES)
def site(request, tmp_path):
    """Its stages' versions may have risen since, so its tasks may have to run again."""
    return opened(request.param, tmp_path)


@pytest.fixture(params=RELEASES)
def unet(request, tmp_path):
    """Its tasks have kept their keys."""
    return opened(f"{request.param}-unet", tmp_path)


def assert_predicts(path, known):
    """To rounding, which differs between processors."""
    for found, expected in zip(predictions(path), known, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=2e-3, err_msg=str(path))


def test_its_finished_work_stays_finished_and_sound(unet):
    for verb in ("infer", "run", "export"):
        assert unet.make(f"{verb}_cells") == []
    assert "Nothing is damaged" in unet.says("verify")
    assert unet.states("infer_cells", "train_stopped") == {"train stopped": "to do"}


def test_its_stopped_training_carries_on(unet):
    assert unet.make("train_stopped") == ["train"]
    (receipt,) = (each for each in unet.receipts("train") if each["name"] == "stopped")
    assert receipt["run"]["allocations"][-1]["done_before"] == STEPS_BEFORE_THE_STOP
    np.testing.assert_allclose(losses(unet, "stopped"), unet.known["stopped"], rtol=1e-3)


def test_its_finished_training_is_continued_and_its_parts_are_used_again(unet):
    history = unet.result("cells/history.csv")
    unet.edit({"experiments.cells.train.epochs": 4, "datasets.cells.shards.compression": "zstd"})
    assert unet.make("train_cells") == ["shard", "train"]
    longer = unet.result("cells/history.csv")
    # The release's rows have no learning rate, which is the last column.
    assert re.sub(rb",[^,\n]*\n", b"\n", longer).startswith(history)
    assert longer.count(b"\n") == history.count(b"\n") + 1


def test_its_config_runs_and_leaves_its_finished_tasks_as_they_are(site):
    folders = [receipt.parent for receipt in site.store.glob("*/*/receipt.json")]
    files = [path for folder in folders for path in folder.rglob("*") if path.is_file()]
    before = [path.read_bytes() for path in files]
    assert "Nothing is damaged" in site.says("verify")
    for verb in ("infer", "run", "export"):
        site.make(f"{verb}_star")
    assert site.states("infer_star", "run_star", "export_star") == {}
    assert [path.read_bytes() for path in files] == before
    assert "Nothing is damaged" in site.says("verify")


@pytest.mark.parametrize("stage", ["prepare", "shard", "export"])
def test_its_tasks_shards_give_the_scans_counts(site, stage):
    raw = np.load(site.task("decompress") / "files/data.npy")
    samples = Dataset(site.task(stage)).read(slice(None))
    measured = samples["frames"][~samples["synthetic"]]
    np.testing.assert_allclose(measured.sum(axis=(1, 2)), raw.sum(axis=(1, 2)), rtol=1e-6)


def test_its_reconstructions_open_whole(site):
    paths = list(site.store.glob(f"reconstruct/*/{FILE}"))
    assert len(paths) == 2
    for path in paths:
        found = Reconstruction.load(path)
        with np.load(path) as stored:
            for name in ("image", "probe", "positions", "errors"):
                # A later version may give a probe an axis of modes.
                np.testing.assert_array_equal(np.squeeze(getattr(found, name)), stored[name])
            assert tuple(found.canvas.origin) == tuple(stored["origin"])


def test_its_checkpoint_opens(site):
    folder = site.task("train", "stopped")
    lineage = json.loads((folder / LINEAGE).read_text())
    lineage = {name: lineage[name] for name in ("task", "samples")}
    state = Checkpoints(TaskFolder(folder), lineage, lambda: None).load()
    assert TrainState(**state["standing"]).step == STEPS_BEFORE_THE_STOP
    assert (
        state["weights"].keys()
        >= dict(load_model(site.results / "star/model.pt").network().named_parameters()).keys()
    )


def test_its_models_predict_the_same(site):
    for name, known in site.known["models"].items():
        assert_predicts(site.folder / name, known)


@pytest.mark.parametrize("codec", CODECS)
def test_its_shards_give_their_samples_and_take_more(site, codec):
    folder = site.folder / "shards" / codec
    assert Dataset(folder, "odd").indices.tolist() == [1, 3, 5]
    dataset = write(folder, samples(), mode="append", progress=False)
    assert len(dataset) == 2 * len(samples())
    for index, sample in enumerate(2 * samples()):
        for name, value in sample.items():
            sides = (value, dataset[index][name])
            sides = (side.toarray() if sparse.issparse(side) else side for side in sides)
            np.testing.assert_array_equal(*sides, strict=True)


def test_its_loader_resumes_in_the_same_order(site):
    (loader := shuffled(site.folder)).load_state_dict(site.known["loader"])
    assert [batch["scalar"].imag.tolist() for batch in loader.until(2)] == site.known["order"]


@pytest.mark.parametrize(
    ("pattern", "target"),
    [
        ("store/train/cells-*/receipt.json", "train_cells"),
        ("store/shard/cells-*/manifest.json", "train_stopped"),
        ("store/train/stopped-*/work/checkpoint.pt", "train_stopped"),
        ("results/cells/.*.json", "train_cells"),
    ],
)
def test_a_newer_format_is_refused_by_name_and_left_as_it_is(unet, pattern, target):
    (path,) = unet.folder.glob(pattern)
    if path.suffix == ".pt":
        write_sealed(path, read_sealed(path) | {"format_version": 9})
    else:
        # In place, or the file would be of another size and count as purged.
        text = path.read_text().replace('_version": 1', '_version": 9', 1)
        path.write_text(text.replace('longhaul_format": 1', 'longhaul_format": 9', 1))
        os.utime(path, (0, 0))  # as old as its receipt, so that it does not count as edited
    content = path.read_bytes()
    with pytest.raises(LonghaulError, match=rf"{path.name}.* 9\b.*Upgrade"):
        unet.make(target)
    assert path.read_bytes() == content
