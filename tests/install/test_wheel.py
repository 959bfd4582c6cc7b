"""longhaul as it is installed, outside the checkout."""

import re
import shutil
import subprocess
import sys
import tarfile

import pytest

from tests.cluster import slurm
from tests.project import REPOSITORY

SWEEP = {"experiments.ptychonn.matrix": {"train.lr": [0.01, 0.02]}}


def build(source, kind, folder):
    command = [sys.executable, "-m", "hatchling", "build", "--target", kind, "--directory", folder]
    subprocess.run(command, cwd=source, check=True, timeout=120)
    (built,) = folder.iterdir()
    return built


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """By way of the source archive, as a release is built."""
    folder = tmp_path_factory.mktemp("build")
    with tarfile.open(build(REPOSITORY, "sdist", folder / "sdist")) as archive:
        archive.extractall(folder / "source", filter="data")
    (source,) = (folder / "source").iterdir()
    built = build(source, "wheel", folder / "wheel")
    shutil.rmtree(source)
    return built


def test_a_project_trains_from_the_wheel_and_follows_its_rules(wheel, installation, tmp_path):
    installation.pip(wheel)
    project = installation.init(tmp_path / "my study")
    run = installation.snakemake(project, "train_ptychonn", "-p", files=["tiny.yaml"])
    assert run.stages == ["prepare", "shard", "simulate", "train"]
    assert project.result("ptychonn/model.pt")
    package = installation.packages / "longhaul"
    assert set(re.findall(r"job\.py' '(.*?)'", run.output)) == {str(package.resolve())}
    assert (package / "_workflow" / "envs" / "cpu.yaml").is_file()

    # As an upgrade would. With no target, the command plans every experiment and every point.
    with (package / "_workflow" / "Snakefile").open("a") as rules:
        rules.write("\nprint('newer rules')\n")
    files = ["tiny.yaml", "config/examples/siemens_star.yaml"]
    run = installation.snakemake(project, "-n", "--profile", "slurm", files=files, over=SWEEP)
    assert "newer rules" in run.output
    assert {"infer siemens_star", "train ptychonn-lr_0p02", "report page"} <= run.jobs.keys()
    assert "shard ptychonn" not in run.jobs


@pytest.mark.acceptance
@pytest.mark.parametrize("how", ["git", "editable"])
def test_a_project_trains_from_a_repository(installation, tmp_path, how):
    subprocess.run(["git", "clone", "--quiet", REPOSITORY, tmp_path / "clone"], check=True)
    if how == "git":
        installation.pip(f"git+{(tmp_path / 'clone').as_uri()}")
        shutil.rmtree(tmp_path / "clone")
    else:
        installation.pip("--editable", tmp_path / "clone")
    project = installation.init(tmp_path / "study")
    run = installation.snakemake(project, "train_ptychonn", "-p", files=["tiny.yaml"])
    assert project.result("ptychonn/model.pt")
    assert ("clone/scripts/job.py" if how == "editable" else "_workflow/scripts") in run.output


@pytest.mark.acceptance
def test_a_project_uses_a_cluster_from_the_wheel(wheel, installation, tmp_path):
    if reason := slurm.obstacle():
        pytest.skip(reason)
    installation.pip(wheel)
    project = installation.init(tmp_path / "study")
    words = ("--profile", "slurm", "train_ptychonn")
    with slurm.Cluster() as cluster:
        options = {"files": ["tiny.yaml"], "env": cluster.env}
        installation.snakemake(project, *words, **options)
        assert project.receipts("train")[0]["run"]["allocations"][0]["job"]
        longhaul = installation.folder / "bin" / "longhaul"
        run = project.run("submit", *words, over=SWEEP, program=longhaul, **options)
        log = project.folder / re.search(r"Its log is (.*)\.", run.output)[1]
        slurm.wait_for(lambda: log.exists() and "The command has" in log.read_text(), 400)
    assert "The command has finished." in log.read_text()
    assert project.result("ptychonn-lr_0p01/model.pt") != project.result(
        "ptychonn-lr_0p02/model.pt"
    )
