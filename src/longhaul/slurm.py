"""Asking SLURM about jobs, through its commands."""

import os
import re
import subprocess
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache

TIMEOUT_S = 60
CANCEL_ROUNDS = 5
# A job in any other state may yet run, or is still leaving its nodes.
ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip
# The last two are free text. Only the very last may hold the separator.
QUEUE_FIELDS = (
    "JobID State exit_code Reason StartTime TimeLeft EndTime Partition NodeList Name Command"
)


class NoAnswer(Exception):
    """A command is missing, refused, or got no reply. It says nothing about any job."""


class NotHere(NoAnswer):
    """SLURM is not installed, or not set up, on this machine."""


@dataclass(frozen=True)
class SlurmJob:
    id: str
    state: str
    exit_code: int = 0  # below 0 for a signal
    started: int | None = None  # of this allocation, in seconds since 1970
    reason: str = ""
    left_s: float | None = None
    ends: int | None = None  # a preemption with a grace time moves this, and not `left_s`
    partitions: str = ""
    nodes: str = ""
    name: str = ""
    script: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED


def own_job_id() -> str | None:
    return os.environ.get("SLURM_JOB_ID")


def my_jobs() -> list[SlurmJob]:
    """This user's jobs. One that has ended is listed for some minutes more."""
    return _queue(f"--user={os.getuid()}")


def jobs_of(user_ids: Iterable[int]) -> list[SlurmJob]:
    """A site may hide other users' jobs."""
    return _queue(f"--user={','.join(map(str, user_ids))}")


def find(job_id: str) -> SlurmJob | None:
    """None once the job has ended and been dropped from the queue."""
    try:
        return next((job for job in _queue(f"--jobs={job_id}") if job.id == job_id), None)
    except NoAnswer as error:
        if "Invalid job id" in str(error):
            return None
        raise


def history(job_ids: Iterable[str]) -> list[SlurmJob]:
    """Each allocation of these jobs, oldest first. Empty where there is no accounting."""
    fields = "--format=JobIDRaw,State,ExitCode,Start"
    try:
        lines = ask("sacct", "-nDXP", f"--jobs={','.join(job_ids)}", fields).splitlines()
    except NoAnswer:
        return []
    jobs = []
    for job_id, state, ending, started in (line.split("|") for line in lines if "|" in line):
        # As in "CANCELLED by 1000".
        jobs.append(SlurmJob(job_id, state.split()[0], exit_code_in(ending), _number(started)))
    return jobs


def cancel(job_ids: Iterable[str]) -> set[str]:
    """Cancel for some seconds, since a job that was just requeueing itself would come back.

    Returns the jobs that SLURM could not be told of.
    """
    left, told = set(job_ids), False
    for _ in range(CANCEL_ROUNDS if left else 0):
        with suppress(NoAnswer):
            left = {job.id for job in my_jobs() if job.id in left and not job.has_ended}
            if not left:
                break
            ask("scancel", "--quiet", *left)
            told = True
        time.sleep(1)
    return set() if told else left


@cache
def cluster_name() -> str | None:
    if name := os.environ.get("SLURM_CLUSTER_NAME"):
        return name
    found = re.search(r"^ClusterName\s*= (\S+)", ask("scontrol", "show", "config"), re.MULTILINE)
    return found[1] if found else None


def hides_others_jobs() -> bool:
    return bool(
        re.search(r"^PrivateData\s*=.*jobs", ask("scontrol", "show", "config"), re.MULTILINE)
    )


def submitted_id(reply: str) -> str:
    """From `sbatch --parsable`, to whose reply some sites add lines of their own."""
    found = re.findall(r"^(\d+)(?:;\S+)?$", reply, re.MULTILINE)
    if not found:
        raise NoAnswer(f"sbatch named no job in its reply: {reply.strip()}")
    return str(found[-1])


def ask(*command: str) -> str:
    # Users keep defaults such as SQUEUE_PARTITION in their environment, which would hide jobs.
    env = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SACCT_"))}
    try:
        done = subprocess.run(
            command,
            env=env | ({} if command[0] == "sbatch" else {"SLURM_TIME_FORMAT": "%s"}),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            # Ctrl-C must not cut off the command that is to cancel the jobs.
            start_new_session=True,
        )
    except FileNotFoundError:
        raise NotHere(f"there is no {command[0]} on the PATH") from None
    except (OSError, subprocess.TimeoutExpired) as error:
        raise NoAnswer(f"{command[0]}: {error}") from None
    if "Could not establish a configuration source" in done.stderr:
        raise NotHere(f"{command[0]} finds no slurm.conf")
    if done.returncode:
        raise NoAnswer(" ".join(done.stderr.split()))
    return done.stdout


def seconds_in(duration: str) -> float | None:
    """From [days-][hours:]minutes:seconds. None stands for no limit."""
    if duration == "INVALID":  # the limit has passed
        return 0
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", duration)
    if not found:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def exit_code_in(text: str) -> int:
    """From code:signal, or from the one number that wait() gives, which older squeues print."""
    parts = [_number(part) or 0 for part in text.split(":")]
    code, signal = parts if len(parts) == 2 else divmod(parts[0], 256)
    return -(signal & 0x7F) or code


def _queue(which: str) -> list[SlurmJob]:
    fields = QUEUE_FIELDS.split()
    form = ":|,".join(fields) + ":"
    lines = ask("squeue", "--noheader", "--all", "--states=all", which, f"--Format={form}")
    rows = (line.split("|", len(fields) - 1) for line in lines.splitlines())
    return [_queued_job(*row) for row in rows if len(row) == len(fields)]


def _queued_job(*row: str) -> SlurmJob:
    job_id, state, status, reason, started, left, ends, *texts = row
    times = _number(started), reason, seconds_in(left), _number(ends)
    return SlurmJob(job_id, state, exit_code_in(status), *times, *texts)


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() else None
