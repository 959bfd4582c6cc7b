"""Queries and cancels SLURM jobs through squeue, sacct, scontrol and scancel."""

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
# A job in any other state may still run, or is still releasing its nodes.
ENDED = {
    "BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY",
    "PREEMPTED", "TIMEOUT",
}  # fmt: skip
# The last two are free text. Only the last may contain the separator.
QUEUE_FIELDS = (
    "JobID State exit_code Reason StartTime TimeLeft EndTime Partition NodeList Name Command"
)
# In a federation, the state of a job's copy on each cluster that does not run it.
REVOKED = "REVOKED"
# These say how to reach SLURM. An allocation's other SLURM_ variables would mislead new jobs.
SITE_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
# Users set defaults such as SQUEUE_PARTITION in their environment, which would hide jobs.
DEFAULTS = ("SACCT_", "SCANCEL_", "SCONTROL_", "SINFO_", "SQUEUE_")
# With these, sbatch would wait for the job to end, submit an array, or redirect the job's log.
HARMFUL_SBATCH_VARIABLES = ("SBATCH_WAIT", "SBATCH_ARRAY_INX", "SBATCH_ERROR")


class CommandError(Exception):
    """A SLURM command is missing, failed or timed out. Nothing follows about any job's state."""


class NotInstalledError(CommandError):
    """SLURM is not installed, or not set up, on this machine."""


@dataclass(frozen=True)
class SlurmJob:
    id: str
    state: str
    exit_code: int = 0  # negative for a signal
    started: int | None = None  # Unix time at which this allocation started
    reason: str = ""
    left_s: float | None = None
    ends: int | None = None  # preemption with a grace time changes this, but not `left_s`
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
    """Return this user's jobs. A job stays listed for a few minutes after it ends."""
    return _queue(f"--user={os.getuid()}")


def jobs_of(user_ids: Iterable[int]) -> list[SlurmJob]:
    """Return these users' jobs. A site may hide other users' jobs."""
    return _queue(f"--user={','.join(map(str, user_ids))}")


def find(job_id: str) -> SlurmJob | None:
    """Return the job, or None once it has ended and been dropped from the queue."""
    try:
        return next((job for job in _queue(f"--jobs={job_id}") if job.id == job_id), None)
    except CommandError as error:
        if "Invalid job id" in str(error):
            return None
        raise


def history(job_ids: Iterable[str]) -> list[SlurmJob]:
    """Return each allocation of these jobs, oldest first, or nothing if accounting is off."""
    options = [f"--jobs={','.join(job_ids)}", "--format=JobIDRaw,State,ExitCode,Start"]
    # Unlike the other commands, sacct ignores SLURM_CLUSTERS, and would report another cluster's
    # job.
    options += [f"--clusters={cluster}"] if (cluster := _chosen_cluster()) else []
    try:
        return accounted_in(run_command("sacct", "-nDXP", *options))
    except CommandError:
        return []


def cancel(job_ids: Iterable[str]) -> set[str]:
    """Cancel jobs, repeating for a few seconds, as a job that is requeueing itself would come back.

    Returns the jobs that could not be cancelled because SLURM did not answer.
    """
    left, told = set(job_ids), False
    for _ in range(CANCEL_ROUNDS if left else 0):
        with suppress(CommandError):
            left = {job.id for job in my_jobs() if job.id in left and not job.has_ended}
            if not left:
                break
            run_command("scancel", "--quiet", *left)
            told = True
        time.sleep(1)
    return set() if told else left


@cache
def cluster_name() -> str | None:
    if name := os.environ.get("SLURM_CLUSTER_NAME"):
        return name
    found = re.search(
        r"^ClusterName\s*= (\S+)", run_command("scontrol", "show", "config"), re.MULTILINE
    )
    return found[1] if found else None


def hides_others_jobs() -> bool:
    return bool(
        re.search(
            r"^PrivateData\s*=.*jobs", run_command("scontrol", "show", "config"), re.MULTILINE
        )
    )


def submitted_id(reply: str) -> str:
    """Parse the job id from `sbatch --parsable`. Some sites add their own lines to the output."""
    found = re.findall(r"^([0-9]+)(?:;\S+)?$", reply, re.MULTILINE)
    if not found:
        raise CommandError(f"sbatch named no job in its reply: {reply.strip()}")
    return str(found[-1])


def will_run(*options: str) -> str:
    """Submit nothing, and return sbatch's estimate of when and where the job would start."""
    return " ".join(_run("sbatch", "--test-only", *options).stderr.split())


def run_command(*command: str) -> str:
    return _run(*command).stdout


def _run(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        done = subprocess.run(
            command,
            env=_environment_of(command[0]),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT_S,
            # Ctrl-C must not interrupt the command that cancels the jobs.
            start_new_session=True,
        )
    except FileNotFoundError:
        raise NotInstalledError(f"there is no {command[0]} on the PATH") from None
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        raise CommandError(f"{command[0]}: {error}") from None
    if "Could not establish a configuration source" in done.stderr:
        raise NotInstalledError(f"{command[0]} finds no slurm.conf")
    if done.returncode:
        raise CommandError(" ".join(done.stderr.split()))
    return done


def queued_in(reply: str) -> list[SlurmJob]:
    """Parse squeue's output, whose columns are QUEUE_FIELDS."""
    return [_queued_job(*row) for row in _rows(reply, len(QUEUE_FIELDS.split()))]


def accounted_in(reply: str) -> list[SlurmJob]:
    """Parse sacct's output. A state may have a suffix, as in "CANCELLED by 1000"."""
    return [
        SlurmJob(job_id, state.partition(" ")[0], exit_code_in(ending), _number(started))
        for job_id, state, ending, started in _rows(reply, 4)
        if state != REVOKED
    ]


def seconds_in(duration: str) -> float | None:
    """Parse [days-][hours:]minutes:seconds. None means that there is no limit."""
    if duration == "INVALID":  # the limit has passed
        return 0
    found = re.fullmatch(r"(?:(\d{1,9})-)?(?:(\d\d?):)?(\d\d?):(\d\d)", duration)
    if not found:
        return None
    days, hours, minutes, seconds = (int(part or 0) for part in found.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds


def exit_code_in(text: str) -> int:
    """Parse code:signal, or the raw wait() status that older versions of squeue print."""
    parts = [_number(part) or 0 for part in text.split(":")]
    code, signal = parts if len(parts) == 2 else divmod(parts[0], 256)
    return -(signal & 0x7F) or code


def _queue(which: str) -> list[SlurmJob]:
    form = ":|,".join(QUEUE_FIELDS.split()) + ":"
    reply = run_command("squeue", "--noheader", "--all", "--states=all", which, f"--Format={form}")
    return queued_in(reply)


def _rows(reply: str, width: int) -> list[list[str]]:
    """Split the lines that start with a job id. A site's wrapper may add other lines."""
    rows = (line.split("|", width - 1) for line in reply.split("\n"))
    return [row for row in rows if len(row) == width and _number(row[0]) is not None]


def _queued_job(*row: str) -> SlurmJob:
    job_id, state, status, reason, started, left, ends, *texts = row
    left_s, end = seconds_in(left), _number(ends)
    # squeue prints INVALID both for a limit that has passed and for one over a year away.
    if left == "INVALID" and end and end - time.time() > 300 * 86400:
        left_s = end - time.time()
    return SlurmJob(
        job_id, state, exit_code_in(status), _number(started), reason, left_s, end, *texts
    )


def _environment_of(program: str) -> dict[str, str]:
    if program == "sbatch":  # The job inherits all the rest.
        return {k: v for k, v in os.environ.items() if k not in HARMFUL_SBATCH_VARIABLES}
    env = {k: v for k, v in os.environ.items() if not k.startswith((*DEFAULTS, "SLURM_CLUSTERS"))}
    env |= {"SLURM_CLUSTERS": cluster} if (cluster := _chosen_cluster()) else {}
    return env | {"SLURM_TIME_FORMAT": "%s"}


def _chosen_cluster() -> str | None:
    """Return the cluster that sbatch submits to. None in a job, whose id is only valid at home."""
    if own_job_id():
        return None
    return os.environ.get("SLURM_CLUSTERS") or os.environ.get("SBATCH_CLUSTERS")


def _number(text: str) -> int | None:
    return int(text) if text.isdecimal() and len(text) <= 10 else None
