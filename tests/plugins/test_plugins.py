"""The plugin in docs/extending.md, installed outside the source tree."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

from longhaul import registry
from longhaul.config.layers import overlay
from longhaul.config.preflight import Preflight
from longhaul.errors import LonghaulError
from longhaul.models import plugins
from longhaul.plan.selection import with_upstream
from longhaul.trained import load_model
from tests.manual.pages import blocks
from tests.planned import Planned
from tests.project import LONGHAUL, Project, nested

PAGE = "docs/extending.md"
FILES = {block.split()[1]: block for block in blocks(PAGE, "python")}
CONFIG = yaml.safe_load(blocks(PAGE, "yaml")[0])
# It uses no plugin.
CELLS = {
    "datasets": {
        "d": {
            "files": {"f": {"simulate": {"name": "cells"}}},
            "fields": {name: {"file": "f", "members": f"{name}/*"} for name in ("image", "label")},
            "split": {"by": "random", "val": 0.2, "test": 0.2},
        }
    },
    "experiments": {"e": {"dataset": "d", "model": "unet"}},
}


def install(folder, name="toy", version="1.0", edits=()):
    """As pip would. `name` is the package's and the model's; each edit is (old text, new text)."""
    for path, text in FILES.items():
        text = re.sub(r"\btoy\b", name, text)
        for old, new in edits:
            text = text.replace(old, new)
        (folder / name).mkdir(parents=True, exist_ok=True)
        (folder / name / Path(path).name).write_text(text)
    info = folder / f"{name}.dist-info"
    info.mkdir(exist_ok=True)
    (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (info / "entry_points.txt").write_text(f"[longhaul.models]\n{name} = {name}:MODEL\n")


@pytest.fixture
def installing(tmp_path, monkeypatch):
    """`install`, for this process, which then looks for plugins anew."""
    folder = tmp_path / "packages"

    def forget():
        for cached in (plugins.entry_points, registry.plugins):
            cached.cache_clear()
        for name, module in list(sys.modules.items()):
            if str(vars(module).get("__file__")).startswith(str(folder)):
                del sys.modules[name]

    def installed(**options):
        install(folder, **options)
        monkeypatch.syspath_prepend(folder)
        forget()

    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield installed
    forget()


def tasks_of(project, over=None):
    (experiment,) = project.plan(over).experiments.values()
    return {task.stage: task for task in with_upstream([experiment.infer(".")])}


def test_a_plugin_trains_and_infers_through_snakemake(tmp_path, installing):
    installing()
    env = {"PYTHONPATH": os.pathsep.join([str(tmp_path / "packages"), *sys.path[1:]])}
    further = {"datasets.new.files.lamps.simulate": {"name": "lamps", "count": 7}}
    further["experiments.toy.infer"] = {"datasets": ["new"], "threshold": 0.01}
    further["datasets.lamps.success.median"] = [{"exists": "median.txt"}]
    project = Project.create(tmp_path / "project", overlay(CONFIG, nested(further)))

    def longhaul(*arguments):
        return project.run(*arguments, program=LONGHAUL, env=env).output

    assert {"median", "success", "train", "infer", "report"} <= {*project.run(env=env).stages}
    assert project.metrics("toy")["accuracy"] > 0.8
    assert project.metrics("toy/new") == {"split": "all", "samples": 7}
    assert 1 < float(project.result("lamps.median/median.txt")) < 2
    assert 'data-stage="median"' in project.result("report.html").decode()
    (median,) = project.receipts("median")
    held_out = project.metrics("toy")["samples"]
    assert median["facts"] == {"frames": 200 - held_out}
    tasks = json.loads(longhaul("status", "--json"))["tasks"]
    assert ("median", "done") in {(task["stage"], task["state"]) for task in tasks}
    assert "Nothing is damaged" in longhaul("verify")

    installing(version="2.0")
    assert "plugin_version" in longhaul("why", "train_toy")
    longhaul("gc", "--yes")
    assert not project.receipts("median")  # The config names the new version's task.
    (logits,) = load_model(project.results / "toy/model.pt").predict(
        np.array([0.5, 4.5]).repeat(16).reshape(2, 4, 4)
    )
    assert logits[0] < 0 < logits[1]


def test_a_plugins_model_is_exported_and_needs_its_plugin(tmp_path, installing):
    from longhaul.cli.exporting.file import exported

    installing()
    Planned(tmp_path, CONFIG).run("train", "toy", {"experiments.toy.train.epochs": 1})
    path = tmp_path / "results/toy/model.pt"
    _, lines = exported(path, (), allow_edited=False)
    assert "  output logit: float32, batch" in lines
    assert "the step compress cannot go into a graph" in lines[-1]
    installing(edits=[("import numpy", "import no_such_module")])
    with pytest.raises(LonghaulError, match=r"model\.pt cannot be opened.*no_such_module"):
        load_model(path)


@pytest.mark.parametrize("change", [{"version": "1.1"}, {"edits": [("Tanh", "ReLU")]}])
def test_its_version_and_code_are_in_every_key_and_a_queued_job_notices(
    tmp_path, installing, change
):
    project = Planned(tmp_path, CONFIG)
    installing()
    before = tasks_of(project)
    keys = {stage: task.key for stage, task in before.items()}
    installing()
    assert {stage: task.key for stage, task in tasks_of(project).items()} == keys
    installing(**change)
    assert not {task.key for task in tasks_of(project).values()} & {*keys.values()}
    with pytest.raises(LonghaulError, match="compress has changed since this job was planned"):
        Preflight.model_validate(before["prepare"].options["preflight"])


def test_an_edited_step_does_not_reuse_the_parts_of_the_old_one(tmp_path, installing):
    np.save(tmp_path / "frames.npy", np.full((10, 4, 4), 4, np.float32))
    over = {
        "datasets.lamps.files.lamps": {"path": str(tmp_path / "frames.npy"), "simulate": None},
        "datasets.lamps.fields.frames.member": None,
        "datasets.lamps.prepare": ["compress"],
        "experiments.toy.model": {"name": "torch.nn:Identity", "target": "frames", "width": None},
    }
    project = Planned(tmp_path, CONFIG)
    for edits, expected in [((), 2), ([("** self.power", "* 2")], 8)]:
        installing(edits=edits)
        assert project.samples("toy", over)["train"].read(slice(1))["frames"].max() == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (("import numpy", "import no_such_module"), "cannot be loaded .*no_such_module"),
        (("MODEL = ", "raise SystemExit(3)\nMODEL = "), "cannot be loaded .SystemExit"),
        (("MODEL = ", "MODEL = 1\nOTHER = "), "toy:MODEL must be a ModelSpec"),
        (('name="toy"', 'name="other"'), "must have the name toy"),
        (('Literal["bright"]', "str"), "Bright must declare its name"),
        (('"compress"', '"crop"'), "has the step crop, and so has longhaul"),
        (('name="median"', 'name="parts"'), "has the stage parts, and so has longhaul"),
        (('".median"', '".labels"'), "has the results suffix .labels, and so has longhaul"),
        (('".median"', '"/../x"'), "must be a dot and a word"),
        (('ROLE = "median"', 'ROLE = "samples"'), "has the role samples, and so has longhaul"),
        (('name="median"', 'name="../x"'), "must be named with a-z"),
        (('name="median"', 'name="m", deterministic=False'), "must be deterministic"),
    ],
)
def test_a_broken_plugin_stops_only_a_config_that_uses_it(tmp_path, installing, edit, message):
    installing(edits=[edit])
    with pytest.raises(LonghaulError, match=f"The plugin toy of the package toy.*{message}"):
        Planned(tmp_path, CONFIG).plan()
    assert "train" in tasks_of(Planned(tmp_path, CELLS))
    assert "train" in registry.stages()


def test_two_plugins_with_one_name_are_both_refused(tmp_path, installing):
    installing()
    installing(name="other")
    assert not registry.plugins().models
    with pytest.raises(LonghaulError, match=r"of the package toy has .* so has the package other"):
        Planned(tmp_path, CONFIG).plan()


def test_a_built_in_models_name_is_ambiguous_if_a_plugin_has_it(tmp_path, installing):
    installing(name="unet")
    with pytest.raises(LonghaulError, match=r"e\.model is ambiguous.*model unet, and so has longh"):
        Planned(tmp_path, CELLS).plan()
    Planned(tmp_path, CELLS).plan({"experiments.e.model": "torch.nn:Identity"})


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"experiments.toy.model.widht": 3}, r"toy\.model\.widht is not a setting.*mean width"),
        ({"experiments.toy.infer.treshold": 3}, r"infer\.treshold is not a setting.*threshold"),
        ({"experiments.toy.model": "tyo"}, "cannot be tyo. Did you mean toy"),
        ({"datasets.lamps.prepare": [{"compress": {"powr": 2}}]}, "Did you mean power"),
        (
            {"datasets.lamps.prepare": ["bright", "median"]},
            "bright step with no median step before",
        ),
        ({"datasets.lamps.prepare": ["median", "median"]}, "has two median steps"),
        ({"experiments.toy.prepare": ["median"]}, "cannot be median"),
        ({"datasets.lamps.success.medain": [{"exists": "x"}]}, "medain is not a setting.*median"),
        (
            {"datasets.lamps.prepare": [], "datasets.lamps.success.median": [{"exists": "x"}]},
            "would never be checked: prepare has no median",
        ),
    ],
)
def test_mistakes_in_a_plugins_settings_are_explained(tmp_path, installing, over, message):
    installing()
    with pytest.raises(LonghaulError, match=message):
        Planned(tmp_path, CONFIG).plan(over)


def test_a_step_that_reads_a_stage_may_not_write_the_models_input(tmp_path, installing):
    installing(edits=[('return ("label",)', 'return ("frames",)')])
    with pytest.raises(LonghaulError, match=r"has bright.*may not write frames"):
        Planned(tmp_path, CONFIG).plan()


def test_a_stage_must_return_the_outputs_that_it_declares(tmp_path, installing):
    installing(edits=[("Outcome({path: None}", "Outcome({}")])
    with pytest.raises(LonghaulError, match=r"find_median did not return median\.txt"):
        Planned(tmp_path, CONFIG).run("prepare", "lamps")


def test_a_plugin_is_imported_only_when_needed_and_brings_no_large_library(tmp_path):
    install(tmp_path)
    script = (
        "import sys, longhaul.plan.targets; from longhaul import registry\n"
        "from longhaul.config.settings import Config\n"
        f"Config.model_validate({CELLS!r})\n"
        "registry.stage('reconstruct'); registry.stage_version('train', 'unet')\n"
        "assert 'toy' not in sys.modules; assert 'median' in registry.stages()\n"
        "assert not {'torch', 'h5py', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=tmp_path, timeout=120)
