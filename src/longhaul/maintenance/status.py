"""Works out each task's state. Nothing here writes, so it works on a read-only store."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from longhaul import durable, progress, slurm
from longhaul.maintenance.dry_run import reasons_to_run
from longhaul.maintenance.queue import Queue
from longhaul.maintenance.saved_steps import saved_steps
from longhaul.plan.invocation import STOPPED
from longhaul.plan.selection import Source, with_upstream
from longhaul.plan.task import Task
from longhaul.store import gc_roots
from longhaul.store.allocations import Allocation, Allocations
from longhaul.store.description import ERROR_SUFFIX
from longhaul.store.folders import KEY_CHARACTERS, Store, TaskFolder
from longhaul.store.lease import Owner, living_owner
from longhaul.store.versions import unstamp

STATES = ("done", "running", "queued", "failed", "to do", "not needed")
DONE, RUNNING, QUEUED, FAILED, TO_DO, NOT_NEEDED = STATES
FAILURE_REASONS = ("fault", "no start")
LOG_BYTES = 20_000


@dataclass(frozen=True)
class TaskProgress:
    done: int
    unit: str
    total: int | None = None
    left_s: float | None = None  # estimated from this attempt's rate


@dataclass(frozen=True)
class AllocationStatus:
    number: int | None = None  # the attempt's number, from 1
    job: str | None = None
    node: str | None = None
    left_s: float | None = None


@dataclass(frozen=True)
class TaskStatus:
    stage: str
    name: str
    key: str
    state: str
    folder: str
    reason: str | None = None  # why it is to do, waits or has failed
    log: str | None = None
    finished: str | None = None
    progress: TaskProgress | None = None
    saved: TaskProgress | None = None  # what a kill would leave
    allocation: AllocationStatus | None = None


class Status:
    def __init__(self, needed: Sequence[Source], store: Store, state: Path) -> None:
        self._store, self._now_s = store, time.time()
        self._reasons = reasons_to_run(needed, store)
        self._error_files = {
            path.stem[-KEY_CHARACTERS:]: path
            for path in sorted(state.glob(f"runs/*/*/*{ERROR_SUFFIX}"), key=_mtime)
        }
        self._submitted: dict[str, list[gc_roots.GcRoots]] = {}
        starts = {gc_roots.job_id_prefix(key): key for key in self._reasons}
        for id in gc_roots.recorded_ids(store.root):
            key = starts.get(id[: id.rfind("-") + 1])
            if key and (record := gc_roots.read_roots(store.root, id)):
                self._submitted.setdefault(key, []).append(record)
        self.queue = Queue([record for each in self._submitted.values() for record in each])
        self.tasks = [self._status_of(task) for task in with_upstream(needed)]

    def _status_of(self, task: Task) -> TaskStatus:
        folder = self._store.folder(task.stage, task.name, task.key)
        log = str(folder.log) if folder.log.exists() else None
        base = TaskStatus(task.stage, task.name, task.key, TO_DO, str(folder.path), log=log)
        reason = self._reasons.get(task.key)
        if reason is None and (receipt := folder.finished()):
            return replace(base, state=DONE, finished=receipt.run["finished"])
        rows = Allocations(folder.work).rows
        saved = (TaskProgress(row.done_after, row.unit) for row in reversed(rows) if row.unit)
        steps = saved_steps(folder) if task.declared.has_checkpoint else None
        base = replace(
            base, saved=next(saved, None) if steps is None else TaskProgress(steps, "steps")
        )
        records = self._submitted.get(task.key, [])
        job = next(filter(None, map(self.queue.job, records)), None)
        if owner := self._owner(task.key):
            return _running(base, folder, rows, owner, self.queue.by_id(owner.job))
        if job and job.state == "RUNNING":
            allocation = AllocationStatus(len(rows) + 1, job.id, job.nodes, job.left_s)
            return replace(base, state=RUNNING, allocation=allocation)
        if job and job.state != "COMPLETING":
            waits = job.state.lower() if job.reason == "None" else job.reason
            allocation = AllocationStatus(len(rows) + 1, job.id)
            return replace(base, state=QUEUED, reason=waits, allocation=allocation)
        if reason is None:
            return replace(base, state=NOT_NEEDED, reason="what is made from it is done")
        if cause := self._failure(folder, rows):
            output = self._error_files.get(folder.short_key, folder.log).with_suffix(".out")
            log = log or (str(output) if output.exists() else None)
            return replace(base, state=FAILED, reason=cause, log=log)
        if unseen := [record for record in records if not self.queue.would_show(record)]:
            reason += f"; {unseen[0].user} has submitted a job, which cannot be seen from here"
        return replace(base, reason=reason)

    def _owner(self, key: str) -> Owner | None:
        lock = self._store.lock(key)
        owner = living_owner(lock, self._now_s, ask_slurm=False)
        job = owner and self.queue.by_id(owner.job)
        if owner and owner.job and not (job and job.state == "RUNNING"):
            return living_owner(lock, self._now_s)
        return owner

    def _failure(self, folder: TaskFolder, rows: list[Allocation]) -> str | None:
        """Returns the error that this project's command reported, or else the one in the task's
        log."""
        error_file = self._error_files.get(folder.short_key)
        if error_file and _mtime(error_file) >= (_seconds(rows[-1].started) - 1 if rows else 0):
            # Ignore an error from before the task last finished, or was set aside.
            since = max(map(_mtime, (folder.receipt_path, folder.damage_path)))
            if _mtime(error_file) > since:
                cause = error_file.read_text("utf-8", "replace").partition("\nThe last lines of ")[
                    0
                ]
                return None if cause.endswith(STOPPED) else cause
        return _logged_error(folder.log) if rows and rows[-1].why in FAILURE_REASONS else None


def _running(
    base: TaskStatus,
    folder: TaskFolder,
    rows: list[Allocation],
    owner: Owner,
    job: slurm.SlurmJob | None,
) -> TaskStatus:
    has_begun = bool(rows) and rows[-1].ended is None
    node = rows[-1].node if has_begun else owner.host
    allocation = AllocationStatus(
        len(rows) + (not has_begun), owner.job, node, job.left_s if job else None
    )
    saved, path = base.saved, folder.work / progress.NOTE
    if has_begun and (stored := durable.read_json(path)):
        note = unstamp(stored, "progress", progress.NOTE_VERSION, path)
        if note["at"] >= _seconds(rows[-1].started):
            left_s = note["left_s"] and round(note["left_s"])
            saved = TaskProgress(note["done"], note["unit"], note["total"], left_s)
    return replace(base, state=RUNNING, progress=saved, allocation=allocation)


def _logged_error(log: Path) -> str:
    try:
        with log.open("rb") as stream:
            stream.seek(max(0, log.stat().st_size - LOG_BYTES))
            _, found, message = (b"\n" + stream.read()).rpartition(b"\nStopped: ")
    except OSError:
        found = b""
    return message.decode(errors="replace").strip() if found else "its last attempt failed"


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _mtime(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0
