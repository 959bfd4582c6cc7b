"""Runs a task on SLURM: finds or submits its job, and resubmits while it makes progress.

All state comes from SLURM and the store, so a new command can take over from one that was killed.
"""

import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from longhaul import slurm
from longhaul.cluster import submitted
from longhaul.cluster.request import REQUEUE_EXIT_CODE
from longhaul.errors import LonghaulError
from longhaul.store.allocations import IDLE_LIMIT, SLURM_END_REASONS, Allocations
from longhaul.store.description import ERROR_SUFFIX, Description, read_description
from longhaul.store.folders import Store
from longhaul.store.gc_roots import job_tag, record_submission
from longhaul.store.lease import SILENT_AFTER_S, holder
from longhaul.store.logs import last_lines

SCRIPT_SUFFIX, OUTPUT_SUFFIX = ".sh", ".out"
# Pending reasons of a job that SLURM has accepted but will never start.
NEVER_STARTS = re.compile(r"PartitionTimeLimit|Max\w+Per(Job|Node)|InvalidQOS|QOSMin")
TRANSIENT_ERROR = re.compile(
    r"timed out|Unable to contact|temporarily|(Max|Grp)SubmitJob|Rate limit|standby mode"
    r"|Zero Bytes|connection failure"
)
# Matches the state or reason of a held job, which someone has to release.
HELD = re.compile(r"[Hh]eld|JobHold|_HOLD|SPECIAL_EXIT")
# If a job ends in one of these states without progress, a resubmitted one would too.
FIXES = {"TIMEOUT": "Raise resources.runtime", "OUT_OF_MEMORY": "Raise resources.mem_mb"}


def job_name(task: Description) -> str:
    return f"{task.stage}-{task.name}.{job_tag(Path(task.store), task.key)}"


class JobMonitor:
    def __init__(
        self, path: Path, submit: Callable[[str], str], log: Callable[[str], None]
    ) -> None:
        """`path` is the job's description. `submit` takes a job name, and returns a job id."""
        self._path, self._submit, self._log = path, submit, log
        self.task = task = read_description(path)
        self._title = f"{task.stage} {task.name}"
        self._tag = job_tag(Path(task.store), task.key)
        self.job_id: str | None = None
        # The description of the monitored job, which an earlier command may have submitted.
        self._job_path, self._forwarded_bytes = path, 0
        self._done_before, self._idle = 0, list[str]()
        self._last_status, self._waiting_since_s = "", 0.0
        self.changed_at_s = time.monotonic()
        self._state = submitted.load_state(self._tag)
        if self._state.job:
            self._attach(self._state.job, Path(self._state.description))
            self._done_before, self._idle = self._state.done_before, self._state.idle
            self._log_status(f"following job {self.job_id}, which an earlier allocation submitted.")

    def is_done(self, queue: Sequence[slurm.SlurmJob]) -> bool:
        """Update from the user's job queue, submitting if needed. Raises if the task has failed."""
        if self._state.error and not self.task.is_done():
            raise LonghaulError(self._state.error)
        error = None
        try:
            return self._advance(queue)
        except LonghaulError as failure:
            error = str(failure)
            raise
        finally:
            path = str(self._job_path)
            state = submitted.TaskState(self.job_id, path, self._done_before, self._idle, error)
            if state != self._state:
                submitted.save_state(self._tag, state)
                self._state = state

    def _advance(self, queue: Sequence[slurm.SlurmJob]) -> bool:
        if self.job_id is None:
            return self._start(queue)
        job = next((job for job in queue if job.id == self.job_id), None)
        self._forward_output()
        if job and not job.has_ended:
            self._check_queued(job)
            # A job stays REVOKED here for minutes after another cluster has finished it.
            return job.state == slurm.REVOKED and self.task.is_done()
        if self.task.is_done():
            return True
        accounted = [] if job else slurm.history([self.job_id])[-1:]
        self._handle_end(job or next(iter(accounted), slurm.SlurmJob(self.job_id, "LOST")))
        return False

    def _start(self, queue: Sequence[slurm.SlurmJob]) -> bool:
        if self.task.is_done():
            return True
        found = [job for job in queue if job.name.endswith(f".{self._tag}") and not job.has_ended]
        if found and found[0].state == "COMPLETING":
            # It may have been cancelled just before this command, or be about to requeue.
            self._log_status(f"job {found[0].id} is ending; waiting for that.")
        elif found:
            script = Path(found[0].script)
            self._attach(found[0].id, script if script.suffix == SCRIPT_SUFFIX else self._path)
            self._log_status(f"following job {self.job_id}, which an earlier command submitted.")
        elif owner := holder(Store(Path(self.task.store)).lock(self.task.key)):
            self._log_status(f"waiting for {owner}, which is running this task.")
        else:
            self._submit_job()
        return False

    def _submit_job(self) -> None:
        self._attach(None, self._path)
        record_submission(self.task)
        try:
            self.job_id = self._submit(job_name(self.task))
        except slurm.CommandError as error:
            if not TRANSIENT_ERROR.search(str(error)):
                raise LonghaulError(
                    f"SLURM refused {self._title}: {error}. Check `resources` in the config, "
                    "and the profile."
                ) from None
            self._log_status(f"SLURM cannot accept the job now ({error}); retrying.")
        else:
            output = self._path.with_suffix(OUTPUT_SUFFIX)
            self._log_status(f"submitted with SLURM jobid {self.job_id} (log: {output}).")

    def _attach(self, job_id: str | None, path: Path) -> None:
        output = path.with_suffix(OUTPUT_SUFFIX)
        self.job_id, self._job_path = job_id, path
        self._forwarded_bytes = output.stat().st_size if output.exists() else 0
        self._done_before = self._work_done()

    def _check_queued(self, job: slurm.SlurmJob) -> None:
        # If a job is queued in several partitions, the reason applies to only one of them.
        if job.state == "PENDING" and NEVER_STARTS.search(job.reason) and "," not in job.partitions:
            slurm.cancel([job.id])
            fix = "less in `resources`, usually a shorter runtime"
            if "QOSMin" in job.reason:
                fix = "at least that limit's minimum in `resources`"
            raise LonghaulError(
                f"SLURM would never start {self._title} ({job.reason}). Ask for {fix}, or for "
                "another partition."
            )
        if job.state == "RUNNING":
            self._log_status(f"job {job.id} is running on {job.nodes}.")
        elif HELD.search(job.state) or (job.state == "PENDING" and HELD.search(job.reason)):
            self._log_status(f"job {job.id} is held ({job.reason}). Try: scontrol release {job.id}")
        elif job.state == "PENDING" and job.reason != "None":
            self._log_status(f"job {job.id} waits in the queue ({job.reason}).")
        elif job.state == "SUSPENDED":
            self._log_status(f"job {job.id} is suspended.")
        elif job.state == slurm.REVOKED:
            self._log_status(f"job {job.id} has moved to another cluster of the federation.")

    def _handle_end(self, job: slurm.SlurmJob) -> None:
        """Handle a job that ended before its task was done: raise, or prepare to resubmit."""
        error_file = self._job_path.with_suffix(ERROR_SUFFIX)
        if error_file.exists():
            raise LonghaulError(error_file.read_text(encoding="utf-8"))
        if job.state == "CANCELLED":
            raise LonghaulError(
                f"{self._title} was cancelled (job {job.id}). The same command carries on."
            )
        if job.state in ("COMPLETED", "RUNNING", "PENDING"):
            # The receipt may show up late on a shared file system, and the job's end in sacct.
            self._waiting_since_s = self._waiting_since_s or time.monotonic()
            if time.monotonic() - self._waiting_since_s < SILENT_AFTER_S:
                return
        if job.state == "COMPLETED":
            raise self._failure(
                job, "completed, but its receipt is missing. Put the store on a shared file system"
            )
        if job.state == "DEADLINE" or (job.state == "FAILED" and job.exit_code in range(1, 128)):
            if job.exit_code != REQUEUE_EXIT_CODE:
                raise self._failure(job, f"failed ({job.state}, exit code {job.exit_code})")
            end_reason = "paused"
        else:
            end_reason = SLURM_END_REASONS.get(job.state, "killed")
        self._idle = [] if self._work_done() > self._done_before else [*self._idle, end_reason]
        if self._idle and job.state in FIXES:
            raise self._failure(job, f"saved nothing ({end_reason}). {FIXES[job.state]}")
        if len(self._idle) >= IDLE_LIMIT:
            end_reasons = ", ".join(self._idle)
            raise self._failure(
                job, f"is the last of {IDLE_LIMIT} jobs in a row that saved nothing ({end_reasons})"
            )
        self._log_status(f"job {job.id} has ended ({end_reason}); resubmitting.")
        self.job_id, self._waiting_since_s = None, 0.0

    def _failure(self, job: slurm.SlurmJob, what: str) -> LonghaulError:
        lines = last_lines(self._job_path.with_suffix(OUTPUT_SUFFIX))
        return LonghaulError(f"Job {job.id}, for {self._title}, {what}.{lines}")

    def _forward_output(self) -> None:
        """Log the complete lines that the job has written since the last call."""
        with suppress(OSError), self._job_path.with_suffix(OUTPUT_SUFFIX).open("rb") as stream:
            stream.seek(self._forwarded_bytes)
            lines, end, _ = stream.read().rpartition(b"\n")
            self._forwarded_bytes += len(lines + end)
            if lines:
                self._log(lines.decode(errors="replace"))

    def _log_status(self, status: str) -> None:
        if status != self._last_status:
            self._last_status, self.changed_at_s = status, time.monotonic()
            self._log(f"[{self._title}] {status}")

    def _work_done(self) -> int:
        return Allocations(self.task.folder().work).work_done
