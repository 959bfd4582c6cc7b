"""Runs one command for a job, and signals it when the job is preempted or out of time."""

import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from longhaul import cpus
from longhaul.cluster.clock import TIME, Clock
from longhaul.errors import LonghaulError
from longhaul.job import Job
from longhaul.preemption import Paused
from longhaul.schema import checksum
from longhaul.stages.attempts import JobPreemption
from longhaul.stages.commands.processes import Processes, send, started
from longhaul.stages.commands.quoting import Script
from longhaul.stages.commands.secrets import LogMask, secret_values
from longhaul.store.redaction import redacted

SAVE_SIGNAL = signal.SIGUSR1
POLL_S, CALLBACK_EVERY_S = 0.1, 2.0
# The grace period between SIGTERM at the deadline and SIGKILL. It fits in the clock's margin.
KILL_AFTER_S = 5.0
# How long background processes, such as `tee`, get to exit after the command does.
LINGER_S = 2.0
# The deadline when there is no time limit: the largest 32-bit timestamp.
NO_DEADLINE = 2**31 - 1


@dataclass
class _Signalled:
    """The signals that have been sent to one command."""

    warned: set[int]  # process ids
    cause: str | None = None  # of the last signal that reached it
    at: float = -math.inf
    is_terminated: bool = False
    kill_at: float = math.inf


class Shell:
    def __init__(
        self, job: Job, save_s: float = KILL_AFTER_S, commands: Iterable[str] = ()
    ) -> None:
        """`commands` are scanned for secrets to mask in the log."""
        self._job = job
        self.variables: dict[str, str] = {}  # laid over the job's environment
        given = [job.settings.get(group, {}) for group in ("params", "env")]
        hidden = [
            name
            for name, text in given[1].items()
            if redacted({"env": {name: text}})["env"][name] != text
        ]
        secrets = secret_values(commands, given, [*job.options.get("secrets", ()), *hidden])
        self._mask = LogMask(job.folder.log, secrets)
        self.clock = job.preemption.clock if isinstance(job.preemption, JobPreemption) else Clock()
        # Cap the time for saving, so that a short allocation still does some work.
        self._save_s = min(save_s, max(0.0, self.clock.stop_at - time.time()) / 2)
        self.mark = checksum(os.path.realpath(job.folder.path))[:16]
        # Clean up after an attempt that was killed together with its watchdog.
        Processes(self.mark).kill()

    @property
    def deadline(self) -> int:
        return int(min(self.clock.stop_at, NO_DEADLINE))

    def should_stop(self) -> bool:
        return self._job.preemption.should_stop(self._save_s)

    def bash(self, script: Script, cwd: Path, poll: Callable[[], None] = lambda: None) -> int:
        """Runs a script. Its values are passed in a private file, since `ps` shows arguments."""
        file = self._job.folder.work.absolute() / "values.sh"
        file.unlink(missing_ok=True)
        file.touch(0o600)
        try:
            file.write_bytes(os.fsencode(f"rm -f -- {shlex.quote(str(file))}\n{script.preamble}\n"))
            # Keep this on the command's first line, so that bash reports the user's line numbers.
            text = f". {shlex.quote(str(file))} || exit; set -e; {script.command}"
            argv = ["bash", "-c", text, self._job.description.name]
            return self.run([*self._job.options.get("container", ()), *argv], cwd, poll)
        finally:
            file.unlink(missing_ok=True)

    def run(self, argv: Sequence[str], cwd: Path, poll: Callable[[], None] = lambda: None) -> int:
        """Runs a command with its output in the task's log, and returns its exit code.

        `poll` is called every few seconds. Raises Paused if the command exited after longhaul
        signalled it, whatever its exit code: many programs save and then exit with 0.
        """
        if not shutil.which(argv[0]):
            raise LonghaulError(
                f"{argv[0]} cannot be run. Put it on PATH, as by resources.setup, or check "
                "resources.container."
            )
        signalled = _Signalled(set())
        with (
            self._mask,
            self._job.folder.log.open("ab") as log,
            started(argv, cwd, self._environment(), log, self.mark) as (first, processes),
        ):
            code = self._wait(first, processes, signalled, poll)
            # SLURM may have signalled the command a moment before it signals us.
            time.sleep(0.5 if code in (-signal.SIGTERM, 128 + signal.SIGTERM) else 0)
            is_stopped = self.clock.cause not in (None, TIME, SAVE_SIGNAL.name) or (
                time.time() - signalled.at <= self._save_s + 2 * KILL_AFTER_S
            )
            # The shell may have exited while the program that it started is still saving.
            leave_at = time.time() + (self._save_s if is_stopped else LINGER_S)
            while processes.alive() and time.time() < min(leave_at, signalled.kill_at):
                time.sleep(POLL_S)
        poll()
        if is_stopped:
            self.clock.cause = self.clock.cause or signalled.cause
            raise Paused
        return code

    def _wait(
        self,
        first: subprocess.Popen[bytes],
        processes: Processes,
        signalled: _Signalled,
        poll: Callable[[], None],
    ) -> int:
        polled_s = time.monotonic()
        while True:
            try:
                return first.wait(POLL_S)
            except subprocess.TimeoutExpired:
                if self.should_stop():
                    self._signal(processes, signalled)
            if time.monotonic() - polled_s >= CALLBACK_EVERY_S:
                self._job.lease.check()
                self._mask.apply()
                poll()
                polled_s = time.monotonic()

    def _signal(self, processes: Processes, signalled: _Signalled) -> None:
        cause, now = self.clock.cause, time.time()
        unwarned = [p for p in processes.catching(SAVE_SIGNAL) if p.pid not in signalled.warned]
        if send(unwarned, SAVE_SIGNAL):
            signalled.cause, signalled.at = cause, now
        if cause == SAVE_SIGNAL.name:
            # SIGUSR1 only requests a checkpoint, so a command that cannot save keeps running.
            self.clock.cause = None
            return
        signalled.warned.update(process.pid for process in unwarned)
        if cause != TIME:
            signalled.kill_at = min(signalled.kill_at, now + self._save_s)
        signalled.kill_at = min(signalled.kill_at, self.clock.stop_at + KILL_AFTER_S)
        is_due = now >= self.clock.stop_at or (cause != TIME and not signalled.warned)
        if now >= signalled.kill_at:
            processes.kill()
        elif is_due and not signalled.is_terminated:
            send(processes.alive(), signal.SIGTERM)
            signalled.cause, signalled.at, signalled.is_terminated = cause, now, True

    def _environment(self) -> dict[str, str]:
        threads = str(self._job.threads)
        overrides = {f"{library}_NUM_THREADS": threads for library in ("OMP", "MKL", "OPENBLAS")}
        # `python` is longhaul's interpreter, activated or not, unless `setup` provides another.
        python_bin, path = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
        if python_bin not in path.split(os.pathsep):
            is_set_up = self._job.description.schedule.get("resources", {}).get("setup")
            overrides["PATH"] = os.pathsep.join(
                [path, python_bin] if is_set_up else [python_bin, path]
            )
        # Unbuffered, so that the log shows how far a killed command got.
        inherited = cpus.environment_for_commands()
        return {"PYTHONUNBUFFERED": "1", **inherited, **overrides, **self.variables}


def describe_exit(code: int) -> str:
    """Describes an exit code. bash reports a child that signal N killed as 128 + N."""
    number = -code if code < 0 else code - 128
    if 0 < number < 32:
        return f"was killed by {signal.Signals(number).name}"
    return f"exited with {code}"
