"""Whatever happens on the way, one command ends with the bits of an unbroken run."""

import os
import signal

import pytest

from tests.cluster.slurm import wait_for
from tests.cluster.study import RESOURCES, STEPS, TRAIN
from tests.project import SNAKEMAKE, kill

ONE_MINUTE = {f"{RESOURCES}.runtime": 1}
OFTEN = {f"{TRAIN}.checkpoint_every_s": 2}
TWO_NODES = {f"{RESOURCES}.nodes": 2}


@pytest.mark.acceptance
def test_three_allocations_of_one_minute(study, unbroken):
    command = study.train(ONE_MINUTE)
    for _ in range(3):
        study.new_steps(command)
    study.finishes(command, unbroken)
    assert study.endings == ["time", "time", "finished"]
    assert len(study.steps()) == STEPS
    rows = study.allocations
    assert [row["done_before"] for row in rows] == [0, *(row["done_after"] for row in rows[:-1])]
    (job,) = study.jobs()
    assert {(row["job"], row["node"] in ("n1", "n2")) for row in rows} == {(job, True)}
    assert "TIMEOUT" not in study.cluster.run("sacct", "-DXn", "-j", job, "-o", "state")


@pytest.mark.acceptance
def test_a_site_that_forbids_requeue(new_cluster, local, unbroken):
    with new_cluster(forbids_requeue=True) as local.cluster:
        command = local.train(ONE_MINUTE)
        for _ in range(3):
            local.new_steps(command)
        local.finishes(command, unbroken)
    assert local.endings == ["time", "time", "finished"]
    assert len({row["job"] for row in local.allocations}) == 3
    assert len(local.steps()) == STEPS


def test_preemption_that_cancels_and_both_signals(study, unbroken):
    command = study.train({f"{RESOURCES}.partition": "scavenge"})
    study.new_steps(command)
    study.cluster.occupy("urgent", 1)
    for name in ("USR1", "TERM"):
        study.new_steps(command)
        study.cluster.run("scancel", "--batch", f"--signal={name}", study.running_job())
    study.finishes(command, unbroken)
    assert study.endings == ["preempted", "SIGUSR1", "SIGTERM", "finished"]
    assert len(study.steps()) == STEPS
    assert sorted(study.jobs().values()) == ["COMPLETED", "PREEMPTED"]


@pytest.mark.acceptance
def test_preemption_that_requeues(study, unbroken):
    command = study.train()
    study.new_steps(command)
    study.cluster.occupy("urgent", 5)
    study.new_steps(command)
    study.finishes(command, unbroken)
    assert study.endings == ["preempted", "finished"]
    assert len(study.steps()) == STEPS
    assert len(study.jobs()) == 1


@pytest.mark.acceptance
def test_a_preemptions_grace_time_is_used(study, unbroken):
    command = study.train({f"{RESOURCES}.partition": "gentle"})
    study.new_steps(command)
    study.cluster.occupy("urgent", 1)
    study.new_steps(command)
    study.finishes(command, unbroken)
    assert (study.endings, len(study.steps())) == (["time", "finished"], STEPS)


@pytest.mark.acceptance
def test_ranks_that_restart_as_time_runs_out_are_no_failure(study, unbroken_on_two_ranks):
    command = study.train({f"{RESOURCES}.ranks": 2} | ONE_MINUTE | OFTEN)
    pid = study.new_steps(command).pid
    command.until(lambda: study.cluster.run("squeue", "-h", "-o", "%L") <= "0:13")
    os.kill(pid, signal.SIGKILL)
    study.new_steps(command, 5)
    study.finishes(command, unbroken_on_two_ranks)
    assert study.endings == ["rank lost", "time", "finished"]


@pytest.mark.acceptance
@pytest.mark.parametrize("forbids_requeue", [False, True])
def test_a_node_that_dies_with_no_signal(new_cluster, local, unbroken, forbids_requeue):
    with new_cluster(forbids_requeue=forbids_requeue) as local.cluster:
        command = local.train(OFTEN)
        doomed = local.new_steps(command, 6).node
        local.cluster.kill_node(doomed)
        assert local.new_steps(command).node != doomed
        local.finishes(command, unbroken)
    assert local.endings == ["node failed", "finished"]
    assert len(local.steps()) - STEPS <= 2  # of a second each


@pytest.mark.acceptance
def test_kill_9_in_the_middle_of_a_save(study, unbroken):
    command = study.train(OFTEN)
    study.new_steps(command, 6)
    (study.folder / "die-save").touch()
    study.new_steps(command)
    study.finishes(command, unbroken)
    assert study.endings == ["killed", "finished"]
    assert 0 < len(study.steps()) - STEPS <= 2
    assert not list(study.project.store.rglob("*.unfinished"))


def test_two_ranks_on_two_nodes_and_kill_9_of_one(study, unbroken_on_two_ranks):
    command = study.train(TWO_NODES | OFTEN)
    os.kill(study.new_steps(command, 5, rank=1).pid, signal.SIGKILL)
    study.new_steps(command)
    study.finishes(command, unbroken_on_two_ranks)
    assert study.endings == ["rank lost", "finished"]
    assert [{step.node for step in study.steps(rank)} for rank in (0, 1)] == [{"n1"}, {"n2"}]
    assert study.allocations[0]["node"] == "n[1-2]"


@pytest.mark.acceptance
def test_two_ranks_on_two_nodes_through_the_clock_and_preemption(study, unbroken_on_two_ranks):
    command = study.train(TWO_NODES | ONE_MINUTE)
    for _ in range(2):
        study.new_steps(command)
    study.cluster.occupy("urgent", 1)
    os.kill(study.new_steps(command, rank=1).pid, signal.SIGUSR1)
    study.new_steps(command)
    study.finishes(command, unbroken_on_two_ranks)
    assert study.endings == ["time", "preempted", "SIGUSR1", "finished"]
    assert len(study.steps(0)) == len(study.steps(1)) == STEPS


@pytest.mark.acceptance
def test_one_of_two_nodes_dies(new_cluster, local, unbroken_on_two_ranks):
    with new_cluster() as local.cluster:
        command = local.train(TWO_NODES | OFTEN)
        local.new_steps(command, 6)
        local.cluster.kill_node("n2")
        command.until(lambda: "down" in local.cluster.run("sinfo", "-h", "-n", "n2", "-o", "%T"))
        local.cluster.start_node("n2")
        local.new_steps(command)
        local.finishes(command, unbroken_on_two_ranks)


def test_killed_controllers_and_an_edit_while_the_job_queues(study, unbroken):
    config = study.folder / "config" / "config.yaml"
    blocker, text = study.cluster.occupy("urgent", 600), config.read_text()
    first = study.train()
    first.says("submitted with SLURM jobid")
    kill(first.process)
    second = study.train()
    second.says("following job")
    assert list(study.jobs().values()) == ["PENDING"]

    config.write_text("not: [valid")
    study.cluster.run("scancel", blocker)
    study.new_steps(second)
    kill(second.process)
    config.write_text(text)
    third = study.train()
    third.says("following job")
    run = study.finishes(third, unbroken)
    assert "epoch 12 of 12" in run.output
    assert (len(study.jobs()), study.endings, len(study.steps())) == (1, ["finished"], STEPS)


def test_scancel_and_ctrl_c_save_and_do_not_come_back(study, unbroken):
    command = study.train()
    study.new_steps(command)
    study.cluster.run("scancel", study.running_job())
    assert "was cancelled" in command.end().error

    command = study.train()
    study.new_steps(command)
    os.killpg(command.process.pid, signal.SIGINT)
    stopped = command.end()
    assert stopped.code != 0
    assert "Traceback" not in stopped.output
    wait_for(lambda: list(study.jobs().values()) == ["CANCELLED", "CANCELLED"], 30)

    study.finishes(study.train(), unbroken)
    assert study.endings == ["cancelled", "cancelled", "finished"]
    assert len(study.steps()) == STEPS


@pytest.mark.acceptance
def test_a_task_that_runs_without_slurm_is_waited_for_and_not_submitted(study, unbroken):
    here = study.type("train_star")
    study.new_steps(here)
    command = study.train()
    command.says("waiting for process")
    study.finishes(command, unbroken)
    assert (study.jobs(), len(study.steps())) == ({}, STEPS)


@pytest.mark.acceptance
def test_a_plain_run_inside_an_allocation_saves_before_its_end(study, unbroken):
    command = study.type("--time=1", "--mem=100", SNAKEMAKE, "train_star", program="salloc")
    assert "stopped by its allocation's end" in command.end().error
    wait_for(lambda: not study.jobs("RUNNING,COMPLETING"))
    study.finishes(study.train(), unbroken)
    assert (study.endings, len(study.steps())) == (["time", "finished"], STEPS)
