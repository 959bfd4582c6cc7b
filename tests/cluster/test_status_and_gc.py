"""`longhaul status` and `gc` beside jobs that wait and run on a real cluster."""

import json

import pytest

from tests.cluster.slurm import wait_for
from tests.cluster.study import RESOURCES, STEPS, TRAIN
from tests.project import LONGHAUL, kill


def longhaul(study, *arguments, **options):
    run = study.type(*arguments, program=LONGHAUL, **options).end()
    assert run.code == 0, run.output
    return run.output


def training(study):
    return json.loads(longhaul(study, "status", "--json", "train_star", files=["over.yaml"]))[
        "tasks"
    ][-1]


@pytest.mark.acceptance
def test_a_job_whose_command_is_dead_is_seen_and_keeps_its_inputs(study):
    over = {f"{RESOURCES}.sbatch": ["--hold"], f"{RESOURCES}.runtime": 30, f"{TRAIN}.seed": 3}
    command = study.train(over)
    command.says("submitted with SLURM jobid")
    kill(command.process)
    (job,) = study.jobs("PENDING")
    task = training(study)
    assert (task["state"], task["reason"]) == ("queued", "JobHeldUser")
    assert task["allocation"] == {"number": 1, "job": job, "node": None, "left_s": None}

    # Now only the job names anything.
    config = study.folder / "config" / "config.yaml"
    text = config.read_text()
    config.write_text("{}")
    assert f"in use by job {job}" in longhaul(study, "gc", "--yes", "--forget", ".")
    assert [receipt["stage"] for receipt in study.project.receipts()] == ["shard"]
    config.write_text(text)

    study.cluster.run("scontrol", "release", job)
    study.new_steps(None)
    task = training(study)
    assert (task["state"], task["allocation"]["job"]) == ("running", job)
    assert task["allocation"]["node"] == study.steps()[-1].node
    assert 0 < task["allocation"]["left_s"] <= 30 * 60
    assert task["progress"]["total"] >= STEPS

    study.cluster.run("scancel", job)
    wait_for(lambda: study.jobs() == {job: "CANCELLED"})
    assert training(study)["state"] == "to do"
    config.write_text("{}")
    longhaul(study, "gc", "--yes")
    assert study.project.receipts() == []


@pytest.mark.acceptance
def test_a_submitted_command_that_waits_in_the_queue_keeps_what_it_will_need(study):
    output = longhaul(study, "submit", "--sbatch=--hold", "--profile", "slurm", "train_star")
    (job,) = study.jobs("PENDING")
    assert f"Submitted as job {job}" in output
    before = study.project.receipts()
    (study.folder / "config" / "config.yaml").write_text("{}")
    assert f"in use by job {job}" in longhaul(study, "gc", "--yes")
    assert study.project.receipts() == before
