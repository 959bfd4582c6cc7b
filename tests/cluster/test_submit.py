"""Snakemake itself as a batch job."""

import hashlib
import re

import pytest

from tests import scans
from tests.cluster.slurm import wait_for
from tests.cluster.study import STEPS, TRAIN
from tests.project import LONGHAUL
from tests.server import Server

ALIVE = "PENDING,RUNNING,COMPLETING"


def submit(study, *options, over=None):
    arguments = ("submit", *options, "--profile", "slurm", "train_star")
    run = study.type(*arguments, over=over, program=LONGHAUL).end()
    assert run.code == 0, run.output
    job, log = re.search(r"Submitted as job (\d+)\. Its log is (.*)\.", run.output).groups()
    return job, study.folder / log, re.search(r"scancel \S+", run.output)[0].split()


def finishes(study, log, unbroken):
    study.speed_up()
    wait_for(lambda: not study.jobs(ALIVE), 300, every_s=1)
    assert "The command has finished." in log.read_text()
    study.equals(unbroken)


@pytest.mark.acceptance
def test_it_downloads_first_and_outlasts_its_allocations_and_edits(study, unbroken):
    packed = scans.packed(scans.members())
    study.project.store.rename(study.folder / "former")
    with Server() as server:
        source = {"url": server.serve("scan", packed), "sha256": hashlib.sha256(packed).hexdigest()}
        _, log, _ = submit(study, "--sbatch=--time=1", over={"datasets.star.files.scan": source})
    (study.folder / "over.yaml").unlink()
    (study.folder / "config" / "config.yaml").write_text("not: [valid")
    wait_for(lambda: log.exists() and "hands over" in log.read_text())
    wait_for(lambda: "following job" in log.read_text().partition("hands over")[2])
    finishes(study, log, unbroken)
    assert (study.endings, len(study.steps())) == (["finished"], STEPS)


def test_scancel_stops_it_and_its_jobs(study):
    job, log, _ = submit(study)
    study.new_steps(None)
    study.cluster.run("scancel", job)
    wait_for(lambda: not study.jobs(ALIVE), every_s=1)
    assert list(study.jobs().values()) == ["CANCELLED"] * 3
    assert "The command has stopped." in log.read_text()
    assert "Paused (SIGTERM)" in (study.project.task("train") / "log.txt").read_text()


@pytest.mark.acceptance
def test_it_outlasts_preemption_and_its_nodes_death(new_cluster, local, unbroken):
    with new_cluster(forbids_requeue=True) as local.cluster:
        _, log, _ = submit(local, over={f"{TRAIN}.checkpoint_every_s": 2})
        local.new_steps(None)
        local.cluster.occupy("urgent", 1)
        local.new_steps(None, 5)
        local.cluster.kill_node("n1")
        assert local.new_steps(None).node == "n2"
        finishes(local, log, unbroken)
    assert local.endings == ["preempted", "node failed", "finished"]


def test_a_command_that_is_wrong_submits_nothing(study):
    for arguments, words in [
        (["train_star"], "Add --profile slurm"),
        (["--profile", "slurm", "train_star", "-n"], "cannot take -n"),
        (["--profile", "slurm", "train_moon"], "Nothing was submitted"),
        (["--profile", "slurm", "train_star", "--sbatch=--partition=nowhere"], "SLURM refused"),
    ]:
        assert words in study.type("submit", *arguments, program=LONGHAUL).end().error
    assert study.jobs() == {}
