"""Running one command for a job: warning it, ending it, and saying how it ended."""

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

from longhaul.cluster.clock import TIME, Clock
from longhaul.errors import LonghaulError
from longhaul.pacing import Paused
from longhaul.schema import checksum
from longhaul.stages.attempts import JobPace
from longhaul.stages.commands.processes import Processes, send, started
from longhaul.stages.commands.quoting import Script
from longhaul.stages.commands.secrets import LogMask, secret_values
from longhaul.stages.job import Job
from longhaul.store.redaction import redacted

WARNING = signal.SIGUSR1
POLL_S, LOOK_EVERY_S = 0.1, 2.0
# From SIGTERM at the deadline to SIGKILL. It lies within the clock's margin.
KILL_AFTER_S = 5.0
# For what a command leaves in the background, such as a `tee`, to end by itself.
LINGER_S = 2.0
# The deadline of a command that has none: the last second that 32 bits can hold.
NEVER = 2**31 - 1


@dataclass
class _Signalled:
    """What one command has been sent."""

    warned: set[int]  # process ids
    cause: str | None = None  # of the last signal that reached it
    at: float = -math.inf
    is_terminated: bool = False
    kill_at: float = math.inf


class Shell:
    def __init__(
        self, job: Job, save_s: float = KILL_AFTER_S, commands: Iterable[str] = ()
    ) -> None:
        """`commands` are those that it will run, which may hold secrets."""
        self._job = job
        given = [job.settings.get(group, {}) for group in ("params", "env")]
        hidden = [
            name
            for name, text in given[1].items()
            if redacted({"env": {name: text}})["env"][name] != text
        ]
        secrets = secret_values(commands, given, [*job.options.get("secrets", ()), *hidden])
        self._mask = LogMask(job.folder.log, secrets)
        self.clock = job.pace.clock if isinstance(job.pace, JobPace) else Clock()
        # A short allocation must leave time for some work.
        self._save_s = min(save_s, max(0.0, self.clock.stop_at - time.time()) / 2)
        self.mark = checksum(os.path.realpath(job.folder.path))[:16]
        # Those of an attempt that was killed together with its keeper.
        Processes(self.mark).kill()

    @property
    def deadline(self) -> int:
        return int(min(self.clock.stop_at, NEVER))

    def must_stop(self) -> bool:
        return self._job.pace.must_stop(self._save_s)

    def bash(self, script: Script, cwd: Path, look: Callable[[], None] = lambda: None) -> int:
        """The values come by a file that only its owner can read, since `ps` shows arguments."""
        file = self._job.folder.work.absolute() / "values.sh"
        file.unlink(missing_ok=True)
        file.touch(0o600)
        try:
            file.write_bytes(os.fsencode(f"rm -f -- {shlex.quote(str(file))}\n{script.setting}\n"))
            # On the command's first line, so that bash's errors keep its lines' numbers.
            text = f". {shlex.quote(str(file))} || exit; set -e; {script.command}"
            words = ["bash", "-c", text, self._job.description.name]
            return self.run([*self._job.options.get("container", ()), *words], cwd, look)
        finally:
            file.unlink(missing_ok=True)

    def run(self, words: Sequence[str], cwd: Path, look: Callable[[], None] = lambda: None) -> int:
        """The exit code of a command whose output goes to the task's log.

        `look` is called every few seconds. Raises Paused if the command has ended on a signal of
        ours, whatever its code: many a program saves, and then exits with 0.
        """
        if not shutil.which(words[0]):
            raise LonghaulError(
                f"{words[0]} cannot be run. Put it on PATH, as by resources.setup, or check "
                "resources.container."
            )
        signalled = _Signalled(set())
        with (
            self._mask,
            self._job.folder.log.open("ab") as log,
            started(words, cwd, self._environment(), log, self.mark) as (first, processes),
        ):
            code = self._wait(first, processes, signalled, look)
            # SLURM may have signalled the command a moment before it signals us.
            time.sleep(0.5 if code in (-signal.SIGTERM, 128 + signal.SIGTERM) else 0)
            is_stopped = self.clock.cause not in (None, TIME, WARNING.name) or (
                time.time() - signalled.at <= self._save_s + 2 * KILL_AFTER_S
            )
            # The shell may be dead, and the program that it started still be saving.
            leave_at = time.time() + (self._save_s if is_stopped else LINGER_S)
            while processes.alive() and time.time() < min(leave_at, signalled.kill_at):
                time.sleep(POLL_S)
        look()
        if is_stopped:
            self.clock.cause = self.clock.cause or signalled.cause
            raise Paused
        return code

    def _wait(
        self,
        first: subprocess.Popen[bytes],
        processes: Processes,
        signalled: _Signalled,
        look: Callable[[], None],
    ) -> int:
        looked_s = time.monotonic()
        while True:
            try:
                return first.wait(POLL_S)
            except subprocess.TimeoutExpired:
                if self.must_stop():
                    self._signal(processes, signalled)
            if time.monotonic() - looked_s >= LOOK_EVERY_S:
                self._job.lease.check()
                self._mask.apply()
                look()
                looked_s = time.monotonic()

    def _signal(self, processes: Processes, signalled: _Signalled) -> None:
        cause, now = self.clock.cause, time.time()
        unwarned = [p for p in processes.catching(WARNING) if p.pid not in signalled.warned]
        if send(unwarned, WARNING):
            signalled.cause, signalled.at = cause, now
        if cause == WARNING.name:
            # That only asks for a save, so a command that cannot save goes on.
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
        told = {f"{library}_NUM_THREADS": threads for library in ("OMP", "MKL", "OPENBLAS")}
        # `python` is longhaul's own, activated or not, unless the config sets up another.
        ours, path = str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)
        if ours not in path.split(os.pathsep):
            is_set_up = self._job.description.schedule.get("resources", {}).get("setup")
            told["PATH"] = os.pathsep.join([path, ours] if is_set_up else [ours, path])
        # So that a log shows how far a command that was killed had come.
        return {"PYTHONUNBUFFERED": "1", **os.environ, **told}


def ending(code: int) -> str:
    """In words. bash reports a child's death by signal N as 128 + N."""
    number = -code if code < 0 else code - 128
    if 0 < number < 32:
        return f"was killed by {signal.Signals(number).name}"
    return f"exited with {code}"
