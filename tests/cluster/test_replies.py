"""What SLURM's commands print, as its manuals and source give it, and what we make of it.

No cluster takes part. These are tests of our side alone.
"""

import os
import subprocess
import time
from contextlib import suppress

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from longhaul import slurm
from longhaul.cluster.monitor import JobMonitor
from longhaul.errors import LonghaulError
from tests.stages.bench import Bench, stage

TEXT = st.text(st.characters(exclude_characters="\n"))


def line(
    state="RUNNING", status="0:0", reason="None", left="59:30", ends="1800003600", rest="a|/a.sh"
):
    return f"7|{state}|{status}|{reason}|1800000000|{left}|{ends}|gpu|n[1-2]|{rest}\n"


def test_a_line_of_squeue_among_a_sites_own():
    reply = "CLUSTER: alps\n" + "|".join(["quota"] * 11) + "\n" + line()
    assert slurm.queued_in(reply) == [
        slurm.SlurmJob(
            "7", "RUNNING", 0, 1800000000, "None", 3570, 1800003600, "gpu", "n[1-2]", "a", "/a.sh"
        )
    ]


def test_a_job_that_waits_has_no_times_and_may_have_no_exit_code():
    (job,) = slurm.queued_in(
        "7|PENDING||ReqNodeNotAvail, Reserved|N/A|UNLIMITED|NONE|a,b||x|(null)"
    )
    assert (job.exit_code, job.started, job.left_s, job.ends) == (0, None, None, None)


def test_a_limit_that_has_passed_is_told_from_one_over_a_year_away():
    now = int(time.time())
    past, far = (slurm.queued_in(line(left="INVALID", ends=now + s))[0] for s in (-5, 400 * 86400))
    assert (past.left_s, round(far.left_s / 86400)) == (0, 400)


@given(TEXT)
@example("a|b\x1c\u2028")
def test_a_scripts_path_may_hold_anything_but_a_line_feed(path):
    assert [job.script for job in slurm.queued_in(line(rest=f"name|{path}"))] == [path]


def test_lines_of_sacct():
    reply = (
        "Your quota: 1|2\n7|REQUEUED|0:0|5\n7|CANCELLED by 1000|0:15|None\n7|REVOKED|0:0|Unknown\n"
    )
    assert slurm.accounted_in(reply) == [
        slurm.SlurmJob("7", "REQUEUED", 0, 5),
        slurm.SlurmJob("7", "CANCELLED", -15, None),
    ]


CELLS = st.sampled_from(["", "7", "1:2:3", "1-2", "²", "٣", "9" * 5000, "9" * 400 + ":00", " "])


@settings(max_examples=100)
@given(st.lists(CELLS | st.text(max_size=3), max_size=12).map("|".join))
@example("|".join(["9" * 5000] * 10))
@example("||")
def test_any_reply_gives_jobs_or_none(rest):
    for job in slurm.queued_in(f"7|{rest}") + slurm.accounted_in(f"7|{rest}"):
        assert job.id.isdecimal()
        time.gmtime((job.started or 0) + (job.left_s or 0))
    with suppress(slurm.CommandError):
        assert slurm.submitted_id(rest).isdecimal()


@pytest.fixture
def calls(monkeypatch):
    """The words and the environment of each command, which is not run."""
    seen = []

    def note(words, env, **_):
        seen.append((words, env))
        return subprocess.CompletedProcess(words, 0, "", "")

    monkeypatch.setattr(subprocess, "run", note)
    return seen


def test_users_defaults_filter_no_command_and_still_reach_their_jobs(calls, monkeypatch):
    filters = {"SQUEUE_PARTITION", "SCANCEL_STATE", "SINFO_PARTITION", "SACCT_FORMAT"}
    for name in (*filters, "SLURM_TIME_FORMAT", "SBATCH_WAIT", "SBATCH_ACCOUNT"):
        monkeypatch.setenv(name, "mine")
    slurm.run_command("scancel", "7")
    slurm.run_command("sbatch", "a.sh")
    (_, asking), (_, submitting) = calls
    assert (filters & set(asking), asking["SLURM_TIME_FORMAT"]) == (set(), "%s")
    assert submitting == {k: v for k, v in os.environ.items() if k != "SBATCH_WAIT"}


@pytest.mark.parametrize("variable", ["SLURM_CLUSTERS", "SBATCH_CLUSTERS"])
def test_the_cluster_that_gets_the_jobs_is_the_one_asked(calls, monkeypatch, variable):
    for name in ("SLURM_CLUSTERS", "SLURM_JOB_ID"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv(variable, "alps")
    slurm.my_jobs()
    slurm.history(["7"])
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    slurm.find("7")
    (_, of_squeue), (to_sacct, _), (_, within_a_job) = calls
    assert "SLURM_CLUSTERS" not in within_a_job
    assert (of_squeue["SLURM_CLUSTERS"], to_sacct[-1]) == ("alps", "--clusters=alps")


class Followed:
    """A real task, whose job is said to be in one state after another."""

    def __init__(self, folder):
        self.bench = Bench(folder).stages(stage("a", "true"))
        plan = self.bench.plan()
        path = plan.jobs.invocation.description_path(plan.jobs.need(plan.runs["e"].task("a")))
        self.said, self.names, self.refusal = [], [], None
        self.follower = JobMonitor(path, self._submit, self.said.append)

    def _submit(self, name):
        if self.refusal:
            raise slurm.CommandError(self.refusal)
        self.names.append(name)
        return "7"

    def sees(self, **fields):
        return self.follower.is_done(slurm.queued_in(line(**fields)) if fields else [])


@pytest.fixture
def task(tmp_path, calls, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(slurm, "cluster_name", lambda: "alps")
    return Followed(tmp_path)


def test_a_job_in_any_state_short_of_its_end_is_not_submitted_again(task):
    states = "PENDING RUNNING SUSPENDED COMPLETING CONFIGURING RESIZING REQUEUED REQUEUE_FED"
    states += " REQUEUE_HOLD RESV_DEL_HOLD REVOKED SIGNALING SPECIAL_EXIT STAGE_OUT STOPPED"
    task.sees()
    assert not any(task.sees(state=state) for state in states.split())
    assert len(task.names) == 1


@pytest.mark.parametrize(
    ("state", "status"),
    [
        ("FAILED", "75:0"),
        ("FAILED", "0:9"),
        ("PREEMPTED", "0:0"),
        ("NODE_FAIL", ""),
        ("BOOT_FAIL", "1:0"),
    ],
)
def test_a_job_that_pauses_or_is_killed_is_submitted_again(task, state, status):
    assert not any([task.sees(), task.sees(state=state, status=status), task.sees()])
    assert len(task.names) == 2


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ("REQUEUE_HOLD", "launch failure limit exceeded requeued held"),
        ("PENDING", "launch failed requeued held"),
        ("SPECIAL_EXIT", "job requeued in special exit state"),
        ("PENDING", "JobHeldUser"),
    ],
)
def test_a_held_job_is_not_waited_for_in_silence(task, state, reason):
    task.sees()
    task.sees(state=state, reason=reason)
    assert task.said[-1].endswith(f"is held ({reason}). Try: scontrol release 7")


@pytest.mark.parametrize("reason", ["QOSMinGRES", "AssocMaxWallDurationPerJobLimit"])
def test_a_job_that_can_never_start_fails_and_one_that_has_to_wait_does_not(task, reason):
    task.sees()
    for passing in ("QOSMaxJobsPerUserLimit", "QOSUsageThreshold", "PartitionNodeLimit"):
        assert not task.sees(state="PENDING", reason=passing)
        assert f"waits in the queue ({passing})" in task.said[-1]
    with pytest.raises(LonghaulError, match=f"would never start .*{reason}"):
        task.sees(state="PENDING", reason=reason)


def test_a_refusal_that_passes_is_tried_again(task):
    for task.refusal in (
        "AssocGrpSubmitJobsLimit",
        "Rate limit exceeded, please retry later",
        "Slurm backup controller in standby mode",
        "Zero Bytes were transmitted or received",
    ):
        assert not task.sees()
    task.refusal = "Invalid qos specification"
    with pytest.raises(LonghaulError, match=r"SLURM refused run e\.a: Invalid qos"):
        task.sees()


def test_a_job_that_another_cluster_of_a_federation_runs_is_done_by_its_receipt(task):
    task.sees()
    assert not task.sees(state="REVOKED")
    task.bench.run()
    assert task.sees(state="REVOKED")
