"""Records each attempt at a task and its progress, and gives up if attempts save nothing."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from longhaul.cluster.clock import TIME, Clock
from longhaul.errors import LonghaulError
from longhaul.preemption import Paused, Preemption, RankLostError
from longhaul.store.allocations import IDLE_LIMIT, Allocations, explained

log = logging.getLogger(__name__)

# Small parts may be saved very often, so their count is written at most this often.
WRITE_EVERY_S = 2.0


NO_START = "no start"


class LaunchError(RankLostError):
    """The ranks exited before any reported in. With several nodes, one may just have failed."""

    def __init__(self, code: int, *, may_be_transient: bool) -> None:
        super().__init__(f"The job's ranks did not start (exit code {code}).")
        self.may_be_transient = may_be_transient


@contextmanager
def attempt(
    title: str, command: str, record: Allocations, clock: Clock, has_waited: bool
) -> Iterator[None]:
    """Record the start of an attempt and, unless it succeeds, why it ended."""
    _raise_if_no_progress(title, command, record)
    record.open(command, clock.allocated)
    try:
        yield
    except Paused:
        row = record.rows[-1]
        record.close(str(clock.cause))
        allocations = [(each.job, each.allocated) for each in record.rows]
        had_full_time = not (
            has_waited or clock.is_preempted or allocations[-1] in allocations[-2:-1]
        )
        if clock.cause == TIME and had_full_time and not row.advanced:
            raise LonghaulError(
                f"The allocation is too short for {title} to start, take one step and save. Raise "
                f"resources.runtime{_other_fix(title, '')}."
            ) from None
        log.info("Paused (%s) with %s %s saved.", clock.cause, f"{row.done_after:,}", row.unit)
        raise
    except LaunchError as error:
        record.close(NO_START)
        if (
            not error.may_be_transient
            or [row.why for row in record.idle(command)].count(NO_START) > 1
        ):
            raise LonghaulError(
                f"{error} Check resources.setup and resources.container. A container must pass "
                "on its standard input, and have `python` with the libraries in envs/."
            ) from None
        raise
    except RankLostError as error:
        record.close("rank lost")
        _raise_if_no_progress(title, command, record, str(error))
        raise
    except BaseException as error:
        # Recording may fail too, if the error was a full disk or a lost lease.
        with suppress(OSError, LonghaulError):
            record.close("SIGINT" if isinstance(error, KeyboardInterrupt) else "fault")
        raise


def _raise_if_no_progress(title: str, command: str, record: Allocations, cause: str = "") -> None:
    if len(idle := record.idle(command)) >= IDLE_LIMIT:
        end_reasons = ", ".join(row["why"] for row in reversed(explained(idle)))
        fix = _other_fix(title, ", or lower train.checkpoint_every_s")
        cause = cause or f"If it was killed, raise resources.mem_mb{fix}."
        raise LonghaulError(
            f"{title} has saved nothing in {len(idle)} attempts in a row ({end_reasons}). {cause} "
            "The same command tries again."
        )


def _other_fix(title: str, builtin_fix: str) -> str:
    is_users_stage = title.startswith("run ")
    return ", or have the command save in {checkpoints} sooner" if is_users_stage else builtin_fix


class JobPreemption(Preemption):
    def __init__(self, clock: Clock, record: Allocations) -> None:
        self.clock, self._record = clock, record
        self._lock = threading.Lock()
        self._is_starting, self._written_at_s = False, 0.0
        self._unwritten: int | None = None

    def begin(self, done: int, unit: str) -> None:
        with self._lock:
            self._record.begin(done, unit)
            self._is_starting = True

    def should_stop(self, needed_s: float = 0.0) -> bool:
        if self._is_starting:
            self._is_starting = False
            self._record.started_up()
        if (done := self._unwritten) is not None:
            self.saved(done)
        return self.clock.should_stop(needed_s)

    def saved(self, done: int) -> None:
        with self._lock:
            is_due = time.monotonic() - self._written_at_s >= WRITE_EVERY_S
            self._record.saved(done, write=is_due)
            self._unwritten = None if is_due else done
            if is_due and self._record.rows[-1].advanced:
                self._written_at_s = time.monotonic()
