"""Signals and ranks on one machine."""

import os
import signal

from tests.cluster.slurm import wait_for
from tests.cluster.study import RESOURCES, STEPS, TRAIN
from tests.processes import has_ended

STEP_S = 0.25


def test_sigusr1_saves_and_goes_on_and_sigterm_saves_and_stops(local, unbroken):
    local.slow_down(STEP_S)
    command = local.train()
    pid = local.new_steps(command).pid
    os.kill(pid, signal.SIGUSR1)
    command.says("Resuming after")
    os.kill(pid, signal.SIGTERM)
    assert "was stopped by SIGTERM. The same command carries on" in command.end().error
    local.finishes(local.train(), unbroken)
    assert (local.endings, len(local.steps())) == (["SIGUSR1", "SIGTERM", "finished"], STEPS)


def test_ranks_save_at_one_step_outlast_kill_9_of_one_and_die_with_their_job(
    local, unbroken_on_two_ranks
):
    local.slow_down(STEP_S)
    over = {f"{RESOURCES}.ranks": 2}
    command = local.train(over)
    os.kill(local.new_steps(command, rank=1).pid, signal.SIGTERM)
    assert "The same command carries on" in command.end().error
    saved = len(local.steps(0))
    assert saved == len(local.steps(1)) < STEPS

    over[f"{TRAIN}.checkpoint_every_s"] = 0
    command = local.train(over)
    os.kill(local.new_steps(command).pid, signal.SIGKILL)
    rank = local.new_steps(command, rank=1)
    # Had the rank been orphaned, its parent would be no process of ours.
    assert os.getsid(rank.parent_pid) == command.process.pid
    os.kill(rank.parent_pid, signal.SIGKILL)
    assert command.end().code != 0
    wait_for(lambda: has_ended(rank.pid), 10)
    local.finishes(local.train(over), unbroken_on_two_ranks)
    assert local.endings == ["SIGTERM", "rank lost", "killed", "finished"]
    assert local.allocations[1]["done_before"] == saved
