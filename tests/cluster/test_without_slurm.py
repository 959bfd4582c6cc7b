"""Signals and ranks on one machine."""

import os
import signal

import psutil

from tests.cluster.slurm import wait_for
from tests.cluster.study import RESOURCES, STEPS, TRAIN


def test_sigusr1_saves_and_goes_on_and_sigterm_saves_and_stops(local, unbroken):
    command = local.train()
    pid = local.new_steps(command).pid
    os.kill(pid, signal.SIGUSR1)
    command.says("Resuming after")
    os.kill(pid, signal.SIGTERM)
    assert "was stopped by SIGTERM. The same command carries on" in command.end().error
    local.finishes(local.train(), unbroken)
    assert (local.endings, len(local.steps())) == (["SIGUSR1", "SIGTERM", "finished"], STEPS)


def test_ranks_outlast_kill_9_of_one_and_die_with_their_job(local, unbroken_on_two_ranks):
    over = {f"{RESOURCES}.ranks": 2, f"{TRAIN}.checkpoint_every_s": 0}
    command = local.train(over)
    os.kill(local.new_steps(command).pid, signal.SIGKILL)
    rank = psutil.Process(local.new_steps(command, rank=1).pid)
    job = rank.parent()
    # An orphan's parent would be no process of ours.
    assert job in psutil.Process(command.process.pid).children(recursive=True)
    job.kill()
    assert command.end().code != 0
    wait_for(lambda: not rank.is_running() or rank.status() == psutil.STATUS_ZOMBIE, 10)
    local.finishes(local.train(over), unbroken_on_two_ranks)
    assert local.endings == ["rank lost", "killed", "finished"]
