"""How each task stands. Nothing here writes, so it serves on a store that is only readable."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

from longhaul import durable, progress, slurm
from longhaul.plan.asking import Source, with_earlier
from longhaul.plan.jobs import STOPPED
from longhaul.plan.task import Task
from longhaul.store import names
from longhaul.store.allocations import Allocation, Allocations
from longhaul.store.description import FAULT_SUFFIX
from longhaul.store.folders import KEY_CHARACTERS, Store, TaskFolder
from longhaul.store.lease import Owner, living_owner
from longhaul.store.versions import unstamp
from longhaul.upkeep.foresight import reasons_to_run
from longhaul.upkeep.queue import Queue
from longhaul.upkeep.saved_steps import saved_steps

STATES = ("done", "running", "queued", "failed", "to do", "not needed")
DONE, RUNNING, QUEUED, FAILED, TO_DO, NOT_NEEDED = STATES
FAULTS = ("fault", "no start")
LOG_BYTES = 20_000


@dataclass(frozen=True)
class Headway:
    done: int
    unit: str
    total: int | None = None
    left_s: float | None = None  # of work, at this attempt's rate


@dataclass(frozen=True)
class Place:
    number: int | None = None  # among the task's attempts, from 1
    job: str | None = None
    node: str | None = None
    left_s: float | None = None


@dataclass(frozen=True)
class Standing:
    stage: str
    name: str
    key: str
    state: str
    folder: str
    reason: str | None = None  # why it is to do, waits or has failed
    log: str | None = None
    finished: str | None = None
    progress: Headway | None = None
    saved: Headway | None = None  # what a kill would leave
    allocation: Place | None = None


class Status:
    def __init__(self, needed: Sequence[Source], store: Store, state: Path) -> None:
        self._store, self._now_s = store, time.time()
        self._reasons = reasons_to_run(needed, store)
        self._faults = {
            path.stem[-KEY_CHARACTERS:]: path
            for path in sorted(state.glob(f"runs/*/*/*{FAULT_SUFFIX}"), key=_changed_s)
        }
        self._submitted: dict[str, list[names.Names]] = {}
        starts = {names.job_id_start(key): key for key in self._reasons}
        for id in names.recorded_ids(store.root):
            key = starts.get(id[: id.rfind("-") + 1])
            if key and (record := names.read_names(store.root, id)):
                self._submitted.setdefault(key, []).append(record)
        self.queue = Queue([record for each in self._submitted.values() for record in each])
        self.tasks = [self._standing(task) for task in with_earlier(needed)]

    def _standing(self, task: Task) -> Standing:
        folder = self._store.folder(task.stage, task.name, task.key)
        log = str(folder.log) if folder.log.exists() else None
        plain = Standing(task.stage, task.name, task.key, TO_DO, str(folder.path), log=log)
        reason = self._reasons.get(task.key)
        if reason is None and (receipt := folder.finished()):
            return replace(plain, state=DONE, finished=receipt.run["finished"])
        rows = Allocations(folder.work).rows
        saved = (Headway(row.done_after, row.unit) for row in reversed(rows) if row.unit)
        steps = saved_steps(folder) if task.stage == "train" else None
        plain = replace(
            plain, saved=next(saved, None) if steps is None else Headway(steps, "steps")
        )
        records = self._submitted.get(task.key, [])
        job = next(filter(None, map(self.queue.job, records)), None)
        if owner := self._owner(task.key):
            return _running(plain, folder, rows, owner, self.queue.by_id(owner.job))
        if job and job.state == "RUNNING":
            place = Place(len(rows) + 1, job.id, job.nodes, job.left_s)
            return replace(plain, state=RUNNING, allocation=place)
        if job and job.state != "COMPLETING":
            waits = job.state.lower() if job.reason == "None" else job.reason
            place = Place(len(rows) + 1, job.id)
            return replace(plain, state=QUEUED, reason=waits, allocation=place)
        if reason is None:
            return replace(plain, state=NOT_NEEDED, reason="what is made from it is done")
        if cause := self._failure(folder, rows):
            output = self._faults.get(folder.short_key, folder.log).with_suffix(".out")
            log = log or (str(output) if output.exists() else None)
            return replace(plain, state=FAILED, reason=cause, log=log)
        if unseen := [record for record in records if not self.queue.would_show(record)]:
            reason += f"; {unseen[0].user} has submitted a job, which cannot be seen from here"
        return replace(plain, reason=reason)

    def _owner(self, key: str) -> Owner | None:
        lock = self._store.lock(key)
        owner = living_owner(lock, self._now_s, ask_slurm=False)
        job = owner and self.queue.by_id(owner.job)
        if owner and owner.job and not (job and job.state == "RUNNING"):
            return living_owner(lock, self._now_s)
        return owner

    def _failure(self, folder: TaskFolder, rows: list[Allocation]) -> str | None:
        """What this project's command was told, or else what another's job left in the log."""
        fault = self._faults.get(folder.short_key)
        if fault and _changed_s(fault) >= (_seconds(rows[-1].started) - 1 if rows else 0):
            # It may be from before the task was finished, and then purged or set aside.
            since = max(map(_changed_s, (folder.receipt_path, folder.damage_path)))
            if _changed_s(fault) > since:
                cause = fault.read_text("utf-8", "replace").partition("\nThe last lines of ")[0]
                return None if cause.endswith(STOPPED) else cause
        return _last_words(folder.log) if rows and rows[-1].why in FAULTS else None


def _running(
    plain: Standing,
    folder: TaskFolder,
    rows: list[Allocation],
    owner: Owner,
    job: slurm.SlurmJob | None,
) -> Standing:
    has_begun = bool(rows) and rows[-1].ended is None
    node = rows[-1].node if has_begun else owner.host
    place = Place(len(rows) + (not has_begun), owner.job, node, job.left_s if job else None)
    headway, path = plain.saved, folder.work / progress.NOTE
    if has_begun and (stored := durable.read_json(path)):
        note = unstamp(stored, "progress", progress.NOTE_VERSION, path)
        if note["at"] >= _seconds(rows[-1].started):
            left_s = note["left_s"] and round(note["left_s"])
            headway = Headway(note["done"], note["unit"], note["total"], left_s)
    return replace(plain, state=RUNNING, progress=headway, allocation=place)


def _last_words(log: Path) -> str:
    try:
        with log.open("rb") as stream:
            stream.seek(max(0, log.stat().st_size - LOG_BYTES))
            _, found, words = (b"\n" + stream.read()).rpartition(b"\nStopped: ")
    except OSError:
        found = b""
    return words.decode(errors="replace").strip() if found else "its last attempt met a fault"


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()


def _changed_s(path: Path) -> float:
    try:
        return path.stat().st_mtime
    except FileNotFoundError:
        return 0.0
