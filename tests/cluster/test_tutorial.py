"""docs/tutorial.md from a wheel and outside the checkout, on this machine and on the cluster."""

import json
import time

import pytest

from tests import tutorial
from tests.browser import browser, find_chromium
from tests.install.conftest import Installation
from tests.install.test_wheel import build
from tests.maintenance.site import flip_a_bit
from tests.project import REPOSITORY, finish

POINTS = ["mine-width_4", "mine-width_16"]
GRAPH = "querySelector('text.kind').ownerSVGElement"


@pytest.mark.acceptance
@pytest.mark.parametrize("profile", ["local", "slurm"])
def test_a_new_user_gets_from_a_scan_to_a_report(request, tmp_path, profile):
    on_slurm = profile == "slurm"
    env = request.getfixturevalue("cluster").env if on_slurm else {}
    report = ("-m", "snakemake", "report", "--profile", profile)
    if not find_chromium():
        pytest.skip("Chromium is not installed")
    installation = Installation(tmp_path / "env")
    installation.pip(build(REPOSITORY, "wheel", tmp_path / "wheel"))
    project = installation.init(tmp_path / "my-study")
    config, model = project.folder / "config" / "config.yaml", project.folder / "model.py"
    python = {"program": installation.python, "env": env}

    def longhaul(*words, code=0):
        run = project.attempt(*words, program=installation.folder / "bin/longhaul", env=env)
        assert run.code == code, run.output
        return run.output

    def status():
        return json.loads(longhaul("status", "--json"))["tasks"]

    def edit(path, old, new):
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    imported = project.run("-c", "import longhaul; print(longhaul.__file__)", **python)
    assert imported.output.startswith(str(installation.packages))

    tutorial.write_scan(project.folder / "data" / "scan.cxi")
    shown = longhaul("inspect", "data/scan.cxi")
    assert "bitshuffle" in shown
    assert "span 70.0 rows and 70.0 columns" in shown
    assert "as missing: 1 pixels of every frame" in shown
    config.write_text(shown[shown.index("datasets:") :] + tutorial.EXPERIMENT)
    model.write_text(tutorial.MODEL)

    # The profile for SLURM has --keep-going.
    command, running = project.start(*report, "--keep-going", **python), []
    while not running and command.poll() is None:
        time.sleep(1)
        running = [task for task in status() if task["state"] == "running"]
    run = finish(command)
    assert bool(running[0]["allocation"]["job"]) == on_slurm, run.output
    assert run.code != 0
    errors = [line for line in run.output.splitlines() if line.startswith("Error:")]
    assert sum("max: 0.0001` fails: val_loss is" in line for line in errors) == 2, run.output
    assert [task["stage"] for task in status() if task["state"] != "done"] == ["success"] * 2
    assert not (project.results / "report.html").exists()

    edit(config, "max: 0.0001", "max: 1")
    assert project.run(*report, **python).stages == ["report", "success"]
    jobs = [receipt["run"]["allocations"][0]["job"] for receipt in project.receipts("train")]
    assert [*map(bool, jobs)] == [on_slurm] * 2
    assert len(project.receipts("prepare")) == 1
    assert project.metrics(POINTS[1])["correlation"] > 0.2
    assert project.metrics(POINTS[1])["warnings"] == []
    with browser(tmp_path / "browser") as tab:
        tab.resize(1280, 2400)
        tab.open(project.results / "report.html")
        tab.screenshot(tmp_path / "report.png")
        text, graph = (tab.value(f"document.{part}.textContent") for part in ("body", GRAPH))
        assert tab.complaints == []
    assert all(word in text for word in (*POINTS, "scan.cxi", "model.py", "val_loss is"))
    assert "…" not in graph

    edit(model, "sqrt", "log1p")
    assert f"in train {POINTS[0]}, model.py has been edited" in longhaul("why")
    edit(model, "log1p", "sqrt")
    assert longhaul("why").startswith("Nothing has to run")

    weights = project.task("train", POINTS[0]) / "model.pt"
    sound = weights.read_bytes()
    flip_a_bit(weights)
    assert "model.pt has a different sha256" in longhaul("verify", code=1)
    assert "found damaged" in project.run(*report, **python).jobs[f"train {POINTS[0]}"]
    assert weights.read_bytes() == sound
    assert "Nothing is damaged" in longhaul("verify")

    edit(config, "[4, 16]", "[16]")
    assert f"train/{POINTS[0]}" in longhaul("gc")
    assert weights.exists()
    longhaul("gc", "--yes")
    assert not weights.exists()
    assert {task["state"] for task in status()} == {"done"}
