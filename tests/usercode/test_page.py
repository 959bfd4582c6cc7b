"""docs/python.md, run as it is written."""

import json
import re
import shlex
from pathlib import Path

import h5py
import pytest
import yaml

from longhaul.config.layers import overlay
from tests.manual.pages import named_files
from tests.project import REPOSITORY, Project

PAGE = (REPOSITORY / "docs" / "python.md").read_text()
FILES = named_files(PAGE)
DEFAULT = yaml.safe_load((REPOSITORY / "config" / "config.yaml").read_text())
SMALL = {"datasets.unet.files.cells.simulate": {"count": 80, "size": 40}, "resources.threads": 1}


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_model_takes_under_30_lines_and_learns_by_the_pages_command(study):
    (command,) = blocks("sh")
    assert len((FILES["model.py"] + FILES["mine.yaml"] + command).splitlines()) < 30
    project = Project.create(study.folder)
    study.write(FILES)
    _, target, _, file = shlex.split(command)
    study.config = DEFAULT
    labels = study.samples("unet", SMALL)["test"].read(slice(None))["label"]
    project.run(target, files=[file], over=SMALL)
    metrics = project.metrics("mine")
    with h5py.File(project.results / "mine" / "predictions.h5") as stored:
        assert metrics["accuracy"] == pytest.approx(
            (stored["output"][:].argmax(1) == labels).mean()
        )
    assert 1 - metrics["accuracy"] < (labels > 0).mean()
    assert project.result("mine/reconstruction.png").startswith(b"\x89PNG")
    scope = {}
    exec(next(block for block in blocks("python") if "load_model" in block), scope)
    assert scope["network"].layers[0].out_channels == 8

    Path("model.py").write_text(FILES["model.py"].replace("(image -", "(imag -"))
    jobs = project.run("-n", target, files=[file], over=SMALL).jobs
    assert "model.py" in jobs["train mine"]
    assert {job.split()[0] for job in jobs} == {"train", "infer", "publish"}


def test_the_other_examples_run(study):
    study.write(FILES)
    study.config = DEFAULT
    for block in blocks("yaml"):
        study.config = overlay(study.config, yaml.safe_load(block))
    study.run("train", "mine", SMALL | {"experiments.mine.train.epochs": 1})
    assert study.ran[-1].settings["model"]["loss"]["name"] == "losses.py:focal"
    study.run("infer", "peaks")
    assert json.loads(Path("results/peaks/metrics.json").read_text())["correlation"] > 0.99


@pytest.mark.acceptance
def test_a_fault_is_shown_as_the_page_says(study):
    project = Project.create(study.folder)
    study.write(FILES | {"model.py": FILES["model.py"].replace("(image -", "(imag -")})
    run = project.attempt("train_mine", files=["mine.yaml"], over=SMALL)
    assert run.error.startswith(re.search("^Error: (.*) …", PAGE, re.MULTILINE)[1])
    assert "longhaul/models" not in run.output
