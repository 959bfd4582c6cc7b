"""A user's command is warned, run again and bounded, and none of it outlives its job."""

import json
import os
import signal
import time

import pytest

from longhaul.cluster.clock import Clock
from longhaul.preemption import Paused
from tests.processes import has_ended
from tests.stages.bench import stage, until

COUNT = """
n=$(( $(cat {checkpoints}/n 2>/dev/null || echo 0) + 1 ))
echo $n > "$LONGHAUL_CHECKPOINTS/n"; echo $n >> seen
"""
# Saves when it is warned, and finishes when it finds a save.
PATIENT = """
[ -e {checkpoints}/saved ] && echo resumed > out && exit 0
trap 'echo 1 > "$LONGHAUL_CHECKPOINTS/saved"; exit %d' USR1
echo ready >> "$TRACE"
while :; do sleep 0.05; done
"""


def endings(bench):
    receipt = json.loads((bench.task("run") / "receipt.json").read_text())
    return [row["why"] for row in receipt["run"]["allocations"]]


def is_gone(pid):
    return has_ended(int(pid))


def test_exit_code_75_runs_it_again_for_as_long_as_it_saves(bench):
    bench.stages(stage("s", COUNT + "[ $n = 6 ] || exit 75")).run()
    assert bench.result("s/seen").split() == list("123456")


@pytest.mark.parametrize(("save", "runs"), [("", 3), ("echo same > {checkpoints}/n; ", 4)])
def test_a_command_that_does_not_advance_is_not_run_for_ever(bench, save, runs):
    bench.stages(stage("s", save + 'echo x >> "$TRACE"; exit 75'))
    assert "3 times in a row to be run again" in bench.error()
    assert len(bench.trace) == runs


def test_a_killed_command_goes_on_only_if_it_has_saved(bench):
    bench.stages(stage("s", COUNT + "[ $n = 2 ] || kill -9 $$")).run()
    assert (
        "killed by SIGKILL. If it ran out of memory"
        in bench.stages(stage("s", "kill -9 $$")).error()
    )


@pytest.mark.parametrize("code", [75, 0])
def test_a_command_is_warned_before_its_deadline_and_is_then_unfinished(bench, code):
    bench.stages(stage("s", 'echo {deadline} >> "$TRACE"' + PATIENT % code))

    def move_the_end(*_):
        if "ready" in bench.trace:
            bench.clock.stop_at = time.time() + 20
        return Clock.should_stop(bench.clock, *_)

    bench.clock.stop_at = stop_at = time.time() + 1000
    bench.clock.should_stop = move_the_end
    with pytest.raises(Paused):
        bench.run()
    bench.clock = Clock()
    bench.run()
    assert bench.trace == [str(int(stop_at)), "ready", str(2**31 - 1)]
    assert (bench.result("s/out"), endings(bench)) == ("resumed\n", ["time", "finished"])


def test_a_command_that_cannot_save_is_ended_at_its_deadline_and_fails(bench):
    bench.stages(stage("s", "sleep 600"))
    bench.clock.stop_at = time.time() + 1
    assert "too short for run e.s" in bench.error()


@pytest.mark.parametrize(("name", "code"), [("SIGTERM", 1), ("SIGUSR1", 0)])
def test_a_signal_to_the_job_reaches_a_program_in_a_pipe(bench, name, code):
    (bench.folder / "patient.sh").write_text(
        (PATIENT % 75).replace("{checkpoints}", '"$LONGHAUL_CHECKPOINTS"')
    )
    job = bench.stages(stage("s", "bash {code}/patient.sh | cat", code="patient.sh")).start()
    until(lambda: bench.trace)
    job.send_signal(getattr(signal, name))
    assert job.wait(60) == code
    bench.run()
    assert (bench.result("s/out"), endings(bench)) == ("resumed\n", [name, "finished"])


ORPHANS = """
[ -e "$TRACE" ] && exit 0
setsid sh -c 'echo $$ >> "$TRACE"; exec sleep 600' &
env -i sleep 600 & echo $! >> "$TRACE"
echo $$ >> "$TRACE"; trap '' TERM; sleep 600
"""


def test_a_killed_job_leaves_no_process(bench):
    job = bench.stages(stage("s", ORPHANS)).start()
    until(lambda: len(bench.trace) == 3)
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    until(lambda: all(map(is_gone, bench.trace)))


RECORD_THE_KEEPER = """
import pathlib, subprocess

class Popen(subprocess.Popen):
    def __init__(self, words, **options):
        super().__init__(words, **options)
        if "keeper" in words:
            pathlib.Path("keeper.pid").write_text(str(self.pid))

subprocess.Popen = Popen
"""


def test_the_next_attempt_ends_what_has_outlived_both_a_job_and_its_keeper(
    bench, tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text(RECORD_THE_KEEPER)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    job = bench.stages(stage("s", ORPHANS)).start()
    until(lambda: len(bench.trace) == 3)
    os.kill(int((bench.folder / "keeper.pid").read_text()), signal.SIGKILL)
    job.kill()
    job.wait()
    assert not any(map(is_gone, bench.trace))
    bench.run()
    assert all(map(is_gone, bench.trace))


def test_what_a_finished_command_leaves_running_is_ended(bench, monkeypatch):
    monkeypatch.setattr("longhaul.stages.commands.shell.LINGER_S", 0.1)
    bench.stages(stage("s", 'sleep 600 & echo $! >> "$TRACE"')).run()
    assert is_gone(*bench.trace)
