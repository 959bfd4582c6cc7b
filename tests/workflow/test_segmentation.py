"""UNet in miniature: from nothing to the report, with users' folders as further datasets."""

import csv
import json
import shutil

import h5py
import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from longhaul.errors import LonghaulError
from longhaul.models.unet.network import UNet
from longhaul.models.unet.simulation import SimulatedCells
from longhaul.preemption import Paused
from longhaul.registry import stage_version
from longhaul.shards import Dataset
from longhaul.trained import load_model
from tests.maintenance.site import Site
from tests.pictures import folder_project, grey, save, write_pairs
from tests.planned import Planned
from tests.preemptions import StopAt
from tests.project import REPOSITORY, Project
from tests.workflow.test_stage_versions import weighted

# (stage, version) → figures of the miniature's output. Add a row for a new version.
FIGURES = {
    ("simulate", 1): [79.3825, 0.148266],
    ("prepare", 4): [78.6628, 0.0748698],
    ("train", 2): [1.23334, 1.47191],
    ("infer", 1): [0.744096, 0.882125],
}
LARGE = SimulatedCells(name="cells", size=(75, 130), seed=1).micrograph(0)


def miniature():
    config = yaml.safe_load((REPOSITORY / "config" / "config.yaml").read_text())
    data, experiment = config["datasets"]["unet"], config["experiments"]["unet"]
    data["files"]["cells"]["simulate"] |= {"count": 48, "size": 48}
    experiment["model"] |= {"width": 4, "depth": 2, "image_shape": 32}
    experiment["train"] |= {"epochs": 12}
    return {"datasets": {"unet": data}, "experiments": {"unet": experiment}}


def with_large(project):
    return {
        "datasets.large.files.tomorrow.path": str(project.folder / "large"),
        "experiments.unet.infer.datasets": ["large"],
    }


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    project = Project.create(tmp_path_factory.mktemp("segmentation"), miniature())
    save(project.folder / "large" / "image" / "$a_^$.tif", LARGE[0].astype(np.uint16) * 16)
    Site(project.folder).make("infer_unet")
    planned = Planned(project.folder, miniature())
    plan = planned.plan(with_large(project))
    planned._run(plan, plan.report())
    return project


@pytest.fixture(autouse=True, scope="module")
def _torch_as_it_was():
    threads, is_deterministic = (
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
    )
    yield
    torch.set_num_threads(threads)
    torch.use_deterministic_algorithms(is_deterministic)


def predictions(folder):
    with h5py.File(folder / "predictions.h5") as file:
        return {name: values[:] for name, values in file.items()}


def dice(found, truth):
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


def test_the_held_out_images_are_scored_as_the_files_say(project):
    found, metrics = predictions(project.results / "unet"), project.metrics("unet")
    assert found["index"].tolist() == Dataset(project.task("shard"), "test").indices.tolist()
    files = project.task("simulate") / "files"
    masks = np.array(
        [Image.open(files / n.decode().replace("image", "label")) for n in found["name"]]
    )
    scores = np.array([dice(found["classes"] == n, masks == n) for n in (1, 2)])
    assert metrics["dice"] == pytest.approx(scores.mean())
    assert metrics["iou"] == pytest.approx((scores / (2 - scores)).mean())
    assert found["dice"][0, 1] == pytest.approx(dice(found["classes"][0] == 1, masks[0] == 1))
    assert metrics["classes"]["1"]["dice"] > 0.65
    assert (metrics["split"], metrics["images"], metrics["warnings"]) == ("test", len(masks), [])


def test_a_larger_image_without_a_mask_is_segmented_as_a_script_would(project):
    found = predictions(project.results / "unet" / "large")
    assert dice(found["classes"][0] == 1, LARGE[1] == 1) > 0.65
    assert (project.metrics("unet/large")["dice"], "dice" in found) == (None, False)
    model = load_model(project.results / "unet" / "model.pt")
    classes, confidence = model.predict(LARGE[0][None])
    assert (classes == found["classes"]).mean() > 0.999
    np.testing.assert_allclose(confidence, found["confidence"], atol=2e-3)
    with pytest.raises(LonghaulError, match="these are 75×130"):
        model.predict(LARGE[0])


def test_the_report_shows_each_result_with_its_figure(project):
    page = project.result("report.html").decode()
    assert page.count("data:image/png;base64,iVBOR") == 2
    assert "unet on large" in page
    assert "<dt>classes.1.dice</dt>" in page


def test_a_dry_run_names_the_folder_that_has_grown(project):
    save(new := project.folder / "large" / "image" / "b.png", LARGE[0])
    jobs = project.run("infer_unet", "-n", over=with_large(project)).jobs
    new.unlink()
    assert jobs["prepare large"] == f"the content of {project.folder / 'large'} has changed"
    assert "train unet" not in jobs


def test_each_stage_still_gives_the_output_of_its_version(project):
    files, samples = project.task("simulate") / "files", Dataset(project.task("prepare", "unet"))
    history = list(csv.DictReader(project.result("unet/history.csv").decode().splitlines()))
    figures = {
        "simulate": [weighted(np.array(Image.open(p))) for p in sorted(files.glob("*/*47.png"))],
        "prepare": [weighted(samples.read(slice(None))[name]) for name in ("image", "label")],
        "train": [float(history[1][name]) for name in ("train_loss", "val_loss")],
        "infer": [
            project.metrics("unet")["classes"]["1"]["dice"],
            float(predictions(project.results / "unet")["confidence"].mean(dtype=float)),
        ],
    }
    for stage, found in figures.items():
        # Loose enough for another processor's rounding, which grows with training.
        tolerance = 2e-2 if stage == "infer" else 5e-3
        assert found == pytest.approx(FIGURES[stage, stage_version(stage)], tolerance), stage


def test_inference_that_is_stopped_within_an_image_repeats_no_tile(tmp_path, monkeypatch):
    write_pairs(tmp_path / "data", [1, 2])
    project, tiles, classify = folder_project(tmp_path), [], UNet.classify
    monkeypatch.setattr(UNet, "classify", lambda *a: tiles.append(len(a[1])) or classify(*a))
    over = {"experiments.e.infer.batch_size": 4}
    unbroken, count = project.run("infer", "e", over)[-1].outputs, sum(tiles)
    shutil.rmtree(project.store / "infer")
    shutil.rmtree(tmp_path / "results")
    for _ in range(3):
        with pytest.raises(Paused):
            project.run("infer", "e", over, preemption=StopAt(2))
    assert project.run("infer", "e", over)[-1].outputs == unbroken
    assert sum(tiles) == 2 * count == 24


def test_images_of_differing_sizes_train_and_are_segmented_each_as_if_alone(tmp_path):
    images = [grey(n, shape) for n, shape in enumerate([(5, 6), (9, 40), (21, 8)])]
    for number, image in enumerate(images):
        save(tmp_path / "data" / "image" / f"{number}.png", image)
        save(tmp_path / "data" / "label" / f"{number}.png", image > 127)
    over = {"datasets.d.fields.image.ragged": True, "experiments.e.train.epochs": 3}
    folder_project(tmp_path).run("infer", "e", over | {"experiments.e.train.preload": True})
    model = load_model(tmp_path / "results" / "e" / "model.pt")
    with h5py.File(tmp_path / "results" / "e" / "predictions.h5") as file:
        for row, image in enumerate(images):
            (_,), (confidence,) = model.predict(image[None])
            np.testing.assert_allclose(file[f"confidence/{row}"], confidence, atol=1e-3)
            found = file[f"classes/{row}"][:] == 1
            assert file["dice"][row, 1] == pytest.approx(dice(found, image > 127))


def test_a_bad_mask_and_other_channels_are_refused_by_name(tmp_path):
    write_pairs(tmp_path / "data", [1, 2])
    save(tmp_path / "rgb" / "image" / "1.png", grey(0, (9, 9, 3)))
    project = folder_project(tmp_path)
    project.config["datasets"]["rgb"] = {"files": {"all": {"path": str(tmp_path / "rgb")}}}
    with pytest.raises(LonghaulError, match=r"datasets\.rgb has images of 3 channels"):
        project.run("infer", "e", {"experiments.e.infer.datasets": ["rgb"]})
    save(tmp_path / "data" / "label" / "2.png", grey(0) % 3)
    with pytest.raises(LonghaulError, match=r"The mask of image/2\.png holds 2"):
        project.run("train", "e")


def test_the_membrane_example_scores_the_black_pixels_of_the_last_six_slices(tmp_path, real_data):
    config = yaml.safe_load((REPOSITORY / "config" / "examples" / "membrane.yaml").read_text())
    folder = real_data / "membrane"
    files = {"slices": {"path": str(folder)}}
    last = {field: {"file": "slices", "members": f"{field}/29.png"} for field in ("image", "label")}
    over = {
        "datasets.membrane.files": files,
        "datasets.last": {"files": files, "fields": last},
        "experiments.membrane.model": {"width": 4, "depth": 2, "image_shape": 96},
        "experiments.membrane.train": {"epochs": 8, "lr": 2e-2},
        "experiments.membrane.infer": {"datasets": ["last"], "overlap": 0},
    }
    Planned(tmp_path, config).run("infer", "membrane", over)
    results = tmp_path / "results" / "membrane"
    found = predictions(results)
    masks = np.array([Image.open(folder / "label" / f"{n}.png") for n in range(24, 30)])
    own, further = (json.loads((results / p / "metrics.json").read_text()) for p in (".", "last"))
    assert own["dice"] == pytest.approx(dice(found["classes"] == 1, masks == 0))
    assert own["dice"] > 0.55
    assert further["dice"] == pytest.approx(found["dice"][-1, 1], 1e-3)
