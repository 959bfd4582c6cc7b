"""The programs and configs that each release's manual showed work in this version."""

import argparse
import importlib
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
import yaml

from longhaul.config.layers import overlay
from longhaul.plan.selection import TaskCollector, select_targets
from longhaul.store.folders import Store
from tests import pictures, tutorial
from tests.maintenance.site import Site
from tests.manual.pages import blocks, named_files, pages_in
from tests.project import Project, nested
from tests.release.keeping import RELEASES, unpack
from tests.usercode.conftest import study  # noqa: F401

# A test below runs each of these pages' Python.
WITH_PYTHON = "installing loader onnx ptychography python segmentation shards stages tutorial"
# What the pages' configs take for granted, besides the shipped ones.
ASSUMED = {
    "docs/training.md": {
        "datasets.new_sample": {"reference": {"url": "https://example.org/a", "sha256": "0" * 64}}
    }
}


class Manual:
    def __init__(self, release, folder):
        unpack(f"{release}-manual", folder)
        self.release, self.pages = release, pages_in(folder)
        self.default = yaml.safe_load((folder / "config/config.yaml").read_text())
        examples = sorted(folder.glob("config/examples/*.yaml"))
        self.examples = [yaml.safe_load(path.read_text()) for path in examples]

    def python(self, name):
        return blocks(f"docs/{name}.md", "python", self.pages)

    def configs(self, name):
        return list(map(yaml.safe_load, blocks(f"docs/{name}.md", "yaml", self.pages)))


@pytest.fixture(scope="module", params=RELEASES)
def manual(request, tmp_path_factory):
    return Manual(request.param, tmp_path_factory.mktemp("manual"))


@pytest.fixture
def project(study):  # noqa: F811
    study.config = {}
    return study


def executed(program, **scope):
    exec(program, scope)
    return scope


def whole_config(block):
    """A block that shows only some keys of a dataset or of a stage gets the rest."""
    if block.keys() <= {"datasets", "experiments", "resources"}:
        return block
    if "git" in block:
        return nested({"experiments.part.run": [{"name": "s", "command": "ls {code}"} | block]})
    rest = {"files": {"scan": {"path": "scan"}}, "fields": {"image": {"file": "scan"}}}
    return {"datasets": {"part": rest | block}}


def with_stand_ins(values):
    """Each local file becomes an empty one that exists: planning reads only its checksum."""
    if isinstance(values, list):
        return list(map(with_stand_ins, values))
    if not isinstance(values, dict):
        return "0" * 64 if values == "…" else values
    return {k: "empty" if k == "path" else with_stand_ins(v) for k, v in values.items()}


def planned_tasks(project, config):
    """Of all its experiments, and of the samples of each dataset that none of them uses."""
    project.config = with_stand_ins(config)
    plan = project.plan()
    used = {name for each in plan.experiments.values() for name in each.places}
    with_fields = [name for name, each in plan.datasets.items() if each.settings.fields]
    targets = ["all", *(f"prepare_{name}" for name in with_fields if name not in used)]
    return TaskCollector(Store(project.store)).by(plan, select_targets(plan, targets)).needed


def test_every_config_is_planned(manual, project, real_data):
    project.write(named_files(manual.pages["docs/python.md"]) | {"empty": "", "convert.py": ""})
    Path("manifests").symlink_to(real_data / "sabath")
    shipped = manual.default
    for example in manual.examples:
        shipped = overlay(shipped, example)
    stages = {task.stage for task in planned_tasks(project, shipped)}
    assert stages >= {"prepare", "train", "infer"}
    for page in manual.pages:
        config = overlay(shipped, nested(ASSUMED.get(page, {})))
        for text in blocks(page, "yaml", manual.pages):
            block = yaml.safe_load(text)
            whole = whole_config(block)
            # A page's whole configs build on each other.
            planned = overlay(config, whole)
            config = planned if whole is block else config
            assert planned_tasks(project, planned), text


def test_every_longhaul_command_is_accepted(manual):
    lines = [
        line
        for page, text in manual.pages.items()
        for line in (
            *"".join(blocks(page, "sh", manual.pages)).splitlines(),
            *re.findall(r"^\$ (.*)", text, re.MULTILINE),
        )
        if line.startswith("longhaul ")
    ]
    assert lines
    for _, name, *words in (shlex.split(line, comments=True) for line in lines):
        parser = argparse.ArgumentParser(allow_abbrev=False)
        importlib.import_module(f"longhaul.cli.{name}").add_arguments(parser)
        _, unknown = parser.parse_known_args(words)
        assert not unknown or parser.get_default("passed_on") is not None


def test_no_page_with_python_is_left_out(manual):
    pages = [Path(page).stem for page in manual.pages if blocks(page, "python", manual.pages)]
    assert pages == WITH_PYTHON.split()


@pytest.mark.parametrize(("page", "last"), [("shards", "ours"), ("loader", "crops")])
def test_the_librarys_examples_run_and_their_assertions_hold(manual, project, page, last):
    if manual.python(page) == blocks(f"docs/{page}.md", "python"):
        pytest.skip(f"tests/{page} runs the same examples, from today's page")
    assert last in executed("\n".join(manual.python(page)))


def test_the_programs_that_predict_run_on_the_releases_models(manual, project):
    unpack(manual.release, "kept")
    models = {"siemens_star": "results/star/model", "gold": "results/star/model"}
    for name, kept in (models | {"cells": "models/unet"}).items():
        Path("results", name).mkdir(parents=True)
        shutil.copyfile(f"kept/{kept}.pt", f"results/{name}/model.pt")
    images = pictures.grey(0, (3, 16, 16))
    assert executed(*manual.python("segmentation"), images=images)["classes"].shape == images.shape
    in_torch = executed(*manual.python("ptychography"), raw_frames=images)
    Site(project.folder).says("onnx", "results/gold/model.pt")
    in_onnx = executed(*manual.python("onnx"), raw_frames=images)
    for name in ("amplitude", "phase"):
        np.testing.assert_allclose(in_onnx[name], in_torch[name], atol=1e-3)


def test_the_users_own_model_loss_steps_and_dataset_run(manual, project):
    project.write(named_files(manual.pages["docs/python.md"]))
    project.config = manual.default
    for block in manual.configs("python"):
        project.config = overlay(project.config, block)
    small = {"datasets.unet.files.cells.simulate": {"count": 20, "size": 32}}
    small["datasets.unet.split"] = {"val": 0.25, "test": 0.25}
    project.run("train", "mine", small | {"experiments.mine.train.epochs": 1})
    loading = next(block for block in manual.python("python") if "load_model" in block)
    assert executed(loading)["network"].layers[0].out_channels == 8
    project.run("infer", "peaks", {"experiments.peaks.train.epochs": 5})
    assert json.loads(Path("results/peaks/metrics.json").read_text())["correlation"] > 0.9


def test_the_tutorial_runs(manual, project):
    project.write({"model.py": manual.python("tutorial")[0]})
    project.config = overlay(*manual.configs("tutorial"))
    tutorial.write_scan(project.folder / "data/scan.cxi", points=8)
    small = {"experiments.mine.train.epochs": 1, "datasets.scan.split.val": 0.3}
    project.run("infer", "mine-width_4", small)
    assert np.isfinite(json.loads(Path("results/mine-width_4/metrics.json").read_text())["mse"])


def test_the_users_own_stages_run(manual, project):
    (program,) = manual.python("stages")
    stage = {"name": "count", "command": "python {code}/count.py 1", "code": ["count.py"]}
    config = overlay(manual.configs("stages")[0], {"experiments": {"own": {"run": [stage]}}})
    project.write({"count.py": program, "config/config.yaml": yaml.safe_dump(config)})
    site = Site(project.folder)
    site.make("run_squares")
    site.make("run_own")
    assert site.metrics("squares/total") == {"sum": 385}
    assert site.result("own/count/steps.txt") == b"1"


def test_the_workflow_serves_as_a_module(manual, project):
    (snakefile,) = manual.python("installing")
    config = yaml.safe_dump({"imaging": manual.default})
    project.write({"Snakefile": snakefile, "config.yaml": config})
    assert "infer ptychonn" in Project(project.folder).run("-n", "-c1", "summary").jobs
