"""Decides when this process must stop: on a signal, or before its allocation's time limit."""

import math
import os
import signal
import threading
import time
from contextlib import suppress
from types import FrameType

from longhaul import slurm

# The value of `Clock.cause` when the time limit, and not a signal, stops the work.
TIME = "time"
# An administrator, or a preemption with a grace time, may change the job's end time.
POLL_EVERY_S = 30.0
# A safety margin on top of the slowest step and save, in case the file system is briefly slow.
MARGIN_FRACTION, MIN_MARGIN_S, MAX_MARGIN_S = 0.01, 10.0, 60.0
SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)


class Clock:
    def __init__(self) -> None:
        self.cause: str | None = None  # TIME, or a signal's name
        self.allocated: int | None = None  # Unix time at which the allocation began
        self.stop_at = math.inf  # Unix time by which the work must be saved
        self.is_preempted = False  # whether a preemption has moved the end time forward

    def should_stop(self, needed_s: float = 0.0) -> bool:
        if self.cause is None and time.time() + needed_s >= self.stop_at:
            self.cause = TIME
        return self.cause is not None

    def catch_signals(self) -> None:
        for number in SIGNALS:
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                signal.signal(number, self._on_signal)
        # A job from a fork server starts with them blocked, so that none is missed.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)

    def watch_allocation(self, runtime_s: float | None = None) -> None:
        """Find the end time of this process's SLURM job, if any, and poll SLURM for changes.

        `runtime_s` is the requested time limit. It is the fallback if SLURM cannot be reached.
        """
        job_id = slurm.own_job_id()
        if job_id is None:
            return
        if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
            self._set_time_left(int(end) - time.time())
        elif runtime_s:
            self._set_time_left(runtime_s)
        self._poll(job_id)

        def poll_forever() -> None:
            while True:
                time.sleep(POLL_EVERY_S)
                self._poll(job_id)

        threading.Thread(target=poll_forever, daemon=True).start()

    def _poll(self, job_id: str) -> None:
        with suppress(slurm.CommandError):
            job = slurm.find(job_id)
            if job and job.state == "RUNNING":
                self.allocated = self.allocated or job.started
                left_s = math.inf if job.left_s is None else job.left_s
                # EndTime and TimeLeft agree to within seconds, unless a preemption moved EndTime.
                if job.ends and job.ends - time.time() < left_s - MIN_MARGIN_S:
                    left_s, self.is_preempted = job.ends - time.time(), True
                self._set_time_left(left_s)

    def _set_time_left(self, left_s: float) -> None:
        length_s = left_s + (time.time() - self.allocated if self.allocated else 0)
        margin_s = min(max(MIN_MARGIN_S, MARGIN_FRACTION * length_s), MAX_MARGIN_S)
        self.stop_at = time.time() + left_s - margin_s

    def _on_signal(self, number: int, _: FrameType | None) -> None:
        # Only set a flag: saving here could catch a step half done, or hang the other ranks.
        name = signal.Signals(number).name
        if name == self.cause == "SIGINT":
            raise KeyboardInterrupt
        if name != "SIGUSR1" or self.cause is None:
            self.cause = name
