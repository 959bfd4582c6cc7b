"""One attempt at a task: its pace, its line in the record, and when more attempts are in vain."""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from longhaul.cluster.clock import TIME, Clock
from longhaul.errors import LonghaulError
from longhaul.pacing import Pace, Paused, RankLostError
from longhaul.plan.runs import RUN
from longhaul.store.allocations import IDLE_LIMIT, Allocations, explained

log = logging.getLogger(__name__)

# Small parts may be saved far more often than their count is worth writing down.
WRITE_EVERY_S = 2.0


NO_START = "no start"


class NoStartError(RankLostError):
    """The ranks ended before any had spoken. Among several nodes, one may just have died."""

    def __init__(self, code: int, *, may_pass: bool) -> None:
        super().__init__(f"The job's ranks did not start (exit code {code}).")
        self.may_pass = may_pass


@contextmanager
def attempt(
    title: str, command: str, record: Allocations, clock: Clock, has_waited: bool
) -> Iterator[None]:
    """Enter an attempt in the record, and its end unless that is success."""
    _refuse_if_in_vain(title, command, record)
    record.open(command, clock.allocated)
    try:
        yield
    except Paused:
        row = record.rows[-1]
        record.close(str(clock.cause))
        places = [(each.job, each.allocated) for each in record.rows]
        had_it_whole = not (has_waited or clock.is_cut_short or places[-1] in places[-2:-1])
        if clock.cause == TIME and had_it_whole and not row.advanced:
            raise LonghaulError(
                f"The allocation is too short for {title} to start, take one step and save. Raise "
                f"resources.runtime{_or_else(title, '')}."
            ) from None
        log.info("Paused (%s) with %s %s saved.", clock.cause, f"{row.done_after:,}", row.unit)
        raise
    except NoStartError as error:
        record.close(NO_START)
        if not error.may_pass or [row.why for row in record.idle(command)].count(NO_START) > 1:
            raise LonghaulError(
                f"{error} Check resources.setup and resources.container. A container must pass "
                "on its standard input, and have `python` with the libraries in envs/."
            ) from None
        raise
    except RankLostError:
        record.close("rank lost")
        _refuse_if_in_vain(title, command, record)
        raise
    except BaseException as error:
        # The fault may be a full disk, or the loss of the lease.
        with suppress(OSError, LonghaulError):
            record.close("SIGINT" if isinstance(error, KeyboardInterrupt) else "fault")
        raise


def _refuse_if_in_vain(title: str, command: str, record: Allocations) -> None:
    if len(idle := record.idle(command)) >= IDLE_LIMIT:
        endings = ", ".join(row["why"] for row in reversed(explained(idle)))
        cure = _or_else(title, ", or lower train.checkpoint_every_s")
        raise LonghaulError(
            f"{title} has saved nothing in {len(idle)} attempts in a row ({endings}). If it was "
            f"killed, raise resources.mem_mb{cure}. The same command tries again."
        )


def _or_else(title: str, ours: str) -> str:
    is_a_users = title.startswith(f"{RUN} ")
    return ", or have the command save in {checkpoints} sooner" if is_a_users else ours


class JobPace(Pace):
    def __init__(self, clock: Clock, record: Allocations) -> None:
        self.clock, self._record = clock, record
        self._lock = threading.Lock()
        self._is_starting, self._written_at_s = False, 0.0
        self._unwritten: int | None = None

    def begin(self, done: int, unit: str) -> None:
        with self._lock:
            self._record.begin(done, unit)
            self._is_starting = True

    def must_stop(self, needed_s: float = 0.0) -> bool:
        if self._is_starting:
            self._is_starting = False
            self._record.started_up()
        if (done := self._unwritten) is not None:
            self.kept(done)
        return self.clock.must_stop(needed_s)

    def kept(self, done: int) -> None:
        with self._lock:
            is_due = time.monotonic() - self._written_at_s >= WRITE_EVERY_S
            self._record.kept(done, write=is_due)
            self._unwritten = None if is_due else done
            if is_due and self._record.rows[-1].advanced:
                self._written_at_s = time.monotonic()
