"""The record of a task's attempts: where each ran, how far it got, and why it ended."""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from itertools import takewhile
from pathlib import Path
from typing import Any

from longhaul import durable, slurm
from longhaul.store.versions import stamp, unstamp

VERSION = 1
FILE = "allocations.json"
# After this many attempts in a row that save nothing, the task fails instead of being requeued.
IDLE_LIMIT = 3
# An attempt's end reason until it records another, since a killed one cannot.
KILLED = "killed"
# SLURM sends SIGTERM whatever the reason, and reports the reason only afterwards.
SLURM_END_REASONS = {
    "CANCELLED": "cancelled",
    "NODE_FAIL": "node failed",
    "OUT_OF_MEMORY": "out of memory",
    "PREEMPTED": "preempted",
    "TIMEOUT": "timed out",
}


@dataclass
class Allocation:
    command: str  # the id of the command that submitted it
    job: str | None
    node: str
    allocated: str | None
    started: str
    startup_s: float | None = None  # from `allocated`, or else `started`, to the first work
    unit: str | None = None
    done_before: int = 0
    done_after: int = 0
    seen: str | None = None  # when this row was last written, which dates a killed attempt
    ended: str | None = None
    why: str = KILLED

    @property
    def advanced(self) -> bool:
        return self.done_after > self.done_before


class Allocations:
    """A task's attempts. Only the holder of the task's lease may change them."""

    def __init__(self, work: Path, guard: Callable[[], None] | None = None) -> None:
        self._path, self._guard = work / FILE, guard
        stored = durable.read_json(self._path)
        rows = unstamp(stored, "allocations", VERSION, self._path)["rows"] if stored else []
        self.rows = [Allocation(**row) for row in rows]

    @property
    def work_done(self) -> int:
        return sum(row.done_after - row.done_before for row in self.rows)

    def idle(self, command: str) -> list[Allocation]:
        """Returns this command's most recent consecutive attempts that saved nothing."""
        rows = reversed(self.rows)
        return list(takewhile(lambda row: row.command == command and not row.advanced, rows))

    def open(self, command: str, allocated: float | None) -> None:
        node = os.environ.get("SLURM_JOB_NODELIST") or socket.gethostname()
        began = timestamp(allocated) if allocated else None
        self.rows.append(Allocation(command, slurm.own_job_id(), node, began, timestamp()))
        self._write()

    def begin(self, done: int, unit: str) -> None:
        row = self.rows[-1]
        row.unit, row.done_before, row.done_after = unit, done, done
        # The last attempt may have been killed after a save, but before recording it here.
        for last in self.rows[-2:-1]:
            if last.unit == unit and last.why != "finished":
                last.done_after = max(last.done_after, done)
        self._write()

    def started_up(self) -> None:
        row = self.rows[-1]
        since = datetime.fromisoformat(row.allocated or row.started).timestamp()
        row.startup_s = round(time.time() - since, 1)

    def saved(self, done: int, *, write: bool = True) -> None:
        self.rows[-1].done_after = max(self.rows[-1].done_after, done)
        if write:
            self._write()

    def close(self, why: str) -> None:
        self.rows[-1].ended, self.rows[-1].why = timestamp(), why
        self._write()

    def _write(self) -> None:
        self.rows[-1].seen = timestamp()
        record = stamp("allocations", VERSION) | {"rows": [asdict(row) for row in self.rows]}
        durable.write_json(self._path, record, self._guard)


def explained(rows: list[Allocation]) -> list[dict[str, Any]]:
    """Returns the rows as dicts, with sacct's end reason for attempts that were killed."""
    unsure = [row for row in rows if row.job and row.why in (KILLED, "SIGTERM", "rank lost")]
    for job in slurm.history({str(row.job) for row in unsure}) if unsure else ():
        for row in unsure:
            if job.started and (row.job, row.allocated) == (job.id, timestamp(job.started)):
                row.why = SLURM_END_REASONS.get(job.state, row.why)
    return [{k: v for k, v in asdict(row).items() if k != "command"} for row in rows]


def timestamp(at_s: float | None = None) -> str:
    return datetime.fromtimestamp(at_s or time.time(), UTC).isoformat(timespec="milliseconds")
