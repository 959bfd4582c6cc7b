"""Snakemake itself as a batch job."""

import hashlib
import re

import pytest
import yaml

from tests import scans
from tests.cluster.slurm import wait_for
from tests.cluster.study import STEPS, TRAIN
from tests.project import LONGHAUL
from tests.server import Server

ALIVE = "PENDING,RUNNING,COMPLETING"


def submit(study, *options, over=None):
    arguments = ("submit", "--profile", "slurm", "train_star", *options)
    run = study.type(*arguments, over=over, program=LONGHAUL).end()
    assert run.code == 0, run.output
    job, log = re.search(r"Submitted as job (\d+)\. Its log is (.*)\.", run.output).groups()
    return job, study.folder / log, re.search(r"longhaul (stop \S+)", run.output)[1].split()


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


@pytest.mark.acceptance
def test_what_failed_or_was_cancelled_stays_so_and_stop_reaches_every_job(study):
    star = yaml.safe_load((study.folder / "config" / "config.yaml").read_text())["experiments"][
        "star"
    ]
    over = {
        "experiments.nan": star | {"train": star["train"] | {"lr": 1e30}},
        "experiments.unwanted": star | {"train": star["train"] | {"seed": 1}},
    }
    job, log, stop = submit(study, "train_nan", "train_unwanted", over=over)

    def states(name):
        rows = study.cluster.run("squeue", "-h", "-t", "all", "-o", "%i %j %T").splitlines()
        ours = [row.split() for row in rows if f" train-{name}." in row]
        return {each: state for each, _, state in ours if each in study.jobs()}

    wait_for(lambda: [*states("nan").values()] == ["FAILED"], every_s=1)
    study.cluster.run("scancel", *states("unwanted"))
    study.cluster.run("scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: log.read_text().partition("hands over")[2].count("Error in rule train") == 2)
    found = [[*states(name).values()] for name in ("nan", "unwanted", "star")]
    assert found == [["FAILED"], ["CANCELLED"], ["RUNNING"]]

    # Now no job of the command's own runs, as while it queues between two allocations.
    jobs = study.jobs("PENDING"), study.jobs("RUNNING").keys() - states("star").keys()
    study.cluster.run("scontrol", "hold", *jobs[0])
    study.cluster.run("scancel", "--batch", "--signal=USR1", *jobs[1])
    wait_for(lambda: len(study.jobs("RUNNING")) == 1, every_s=1)
    assert study.type(*stop, program=LONGHAUL).end().code == 0
    wait_for(lambda: not study.jobs(ALIVE), 30, every_s=1)


def test_a_command_that_is_wrong_submits_nothing(study):
    for arguments, words in [
        (["train_star"], "Add --profile slurm"),
        (["--profile", "slurm", "train_star", "-np"], "cannot take -np"),
        (["--profile", "local", "train_star"], "Add --profile slurm"),
        (["--profile", "slurm", "train_moon"], "Nothing was submitted"),
        (["--profile", "slurm", "train_star", "--sbatch=--partition=nowhere"], "SLURM refused"),
    ]:
        assert words in study.type("submit", *arguments, program=LONGHAUL).end().error
    assert study.jobs() == {}
