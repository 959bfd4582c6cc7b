"""Each command in the manual, typed as it stands, in a project whose data is small.

`make test` adds -n to Snakemake's, and `make acceptance` does not.
"""

import re
import shlex

import pytest
import yaml

from tests import scans, tutorial
from tests.maintenance.site import Site
from tests.manual.pages import PAGES, blocks
from tests.project import LONGHAUL, Project

# These pages are one story each, which the named test follows.
STORIES = {"docs/installing.md": "tests/install", "docs/tutorial.md": "tests/cluster/test_tutorial"}
# `make acceptance ONLY=fresh_clone` types the first two, and tests/cluster the next two. The last
# two start servers, and tests/watch covers ours.
ELSEWHERE = (
    "make ",
    "source ",
    "longhaul submit ",
    "longhaul doctor ",
    "tensorboard ",
    "longhaul watch ",
)
SMALL = {
    "datasets.ptychonn.files.scan.simulate": {"grid": [16, 12], "step_px": 3, "frame_px": 16},
    "datasets.ptychonn.prepare": [
        {"patches": {"image": {"file": "scan", "member": "object"}, "size": 16}}
    ],
    "datasets.ptychonn.split": {"gap_px": 4, "val": 0.2},
    "datasets.autophasenn.files.crystals.simulate.count": 20,
    "datasets.unet.files.cells.simulate.count": 20,
    **{f"datasets.{name}.split": {"val": 0.25, "test": 0.25} for name in ("autophasenn", "unet")},
    "experiments.autophasenn.infer.refine": {"volumes": 1, "cycles": 0},
    **{f"experiments.{name}.train.epochs": 1 for name in ("ptychonn", "autophasenn", "unet")},
}


def commands(page):
    lines = [line for block in blocks(page, "sh") for line in block.splitlines()]
    lines += re.findall(r"^\$ (.*)", PAGES[page], re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines if not line.startswith(ELSEWHERE)]


WITH_COMMANDS = [page for page in PAGES if page not in STORIES and commands(page)]


@pytest.fixture(scope="module")
def site(tmp_path_factory, real_data):
    site = Site(Project.create(tmp_path_factory.mktemp("manual")).folder)
    site.edit(SMALL)
    site.edit(yaml.safe_load(blocks("docs/sweeps.md", "yaml")[0]))
    (site.folder / "scan.npz").write_bytes(scans.npz(scans.members()))
    star = scans.miniature({"url": None, "sha256": None, "path": "scan.npz"})
    site.edit(scans.miniature({"path": "scan.npz"}))
    examples = {
        "siemens_star": {f"{group}.siemens_star": each["star"] for group, each in star.items()},
        "membrane": {"datasets.membrane.files.slices.path": str(real_data / "membrane")},
    }
    for name, values in examples.items():
        values[f"experiments.{name}"] = {"dataset": name, "train": {"epochs": 1}}
        site.edit(values, f"config/examples/{name}.yaml")
    bragg = {"scan": "Staff20-1a_S0054.tar.xz", "dark": "dark.tif", "white": "whitefield.tif"}
    local = {
        f"datasets.measured_crystal.files.{key}": {
            "url": None,
            "path": str(real_data / "bragg" / name),
        }
        for key, name in bragg.items()
    }
    site.edit(local, "config/examples/measured_crystal.yaml")
    for name, language in (("model.py", "python"), ("mine.yaml", "yaml")):
        (site.folder / name).write_text(blocks("docs/python.md", language)[0])
    tutorial.write_scan(site.folder / "star.cxi", points=4)
    return site


@pytest.mark.parametrize("page", WITH_COMMANDS)
def test_each_command_is_understood(site, page):
    for program, *words in commands(page):
        if program == "snakemake":
            run = site.run("-n", *words)
            assert run.jobs or "--list-target-rules" in words, run.output
        elif program == "export":
            assert all(word.partition("=")[0].isidentifier() for word in words)
        elif words[0] == "onnx":
            assert program == "longhaul"
            assert f"{words[1]} does not exist" in site.says(*words, code=1)
        else:
            assert program == "longhaul"
            assert site.says(*words)


@pytest.mark.acceptance
def test_each_command_runs(site, tmp_path):
    site = site.linked_copy(tmp_path / "real")
    site.edit({"experiments.gold": {"dataset": "ptychonn", "model": {"name": "ptychonn"}}})
    site.edit({"experiments.gold.train.epochs": 1})
    site.run("train_gold")
    for program, *words in (words for page in WITH_COMMANDS for words in commands(page)):
        if program == "longhaul":
            site.run(*words, program=LONGHAUL)
        elif program == "snakemake":
            site.run(*("local" if word == "slurm" else word for word in words))
    shown = {path.parent.name for path in site.results.glob("*/reconstruction.png")}
    assert {"siemens_star", "membrane", "mine", "autophasenn", "tuning-lr_0p003-width_16"} <= shown
    assert site.result("gold/model.onnx")
    assert site.result("report.html")
