"""Finds, signals and cleans up all the processes of a command.

They are found by session id, by ancestry, and by a marker in their environment, which also catches
a process that called setsid. If the job dies, a watchdog runs this file as a script to kill them.
"""

import os
import re
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

import psutil

MARK = "LONGHAUL_COMMAND"
# The watchdog only waits, unless the job dies, which closes its stdin before the second line.
WATCHDOG = 'trap "" TERM USR1 INT HUP; read session; read over || exec "$@" "${session:-0}"'
# A process that is blocked on a file server can survive SIGKILL for a while.
KILL_TIMEOUT_S = 30.0


class Processes:
    def __init__(self, mark: str, session: int = 0) -> None:
        """Selects the processes whose marker starts with `mark`."""
        self._mark, self._session = mark, session

    def alive(self) -> list[psutil.Process]:
        found, others = {}, {}
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                    others[process] = process.ppid()
                    if (self._session and os.getsid(pid) == self._session) or self._is_marked(
                        process
                    ):
                        found[pid] = process
        while children := {
            p.pid: p for p, up in others.items() if up in found and p.pid not in found
        }:
            found |= children
        return list(found.values())

    def catching(self, number: int) -> list[psutil.Process]:
        """Returns the processes that handle a signal. It would kill the others."""
        return [process for process in self.alive() if _catches(process.pid, number)]

    def kill(self) -> None:
        give_up_at_s = time.monotonic() + KILL_TIMEOUT_S
        while (left := self.alive()) and time.monotonic() < give_up_at_s:
            if not send(left, signal.SIGKILL):
                return
            time.sleep(0.02)

    def _is_marked(self, process: psutil.Process) -> bool:
        return process.environ().get(MARK, "").startswith(self._mark)


def send(processes: Iterable[psutil.Process], number: int) -> bool:
    """Sends a signal, and returns whether any process received it."""
    reached = False
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
            reached = True
    return reached


def _catches(pid: int, number: int) -> bool:
    try:
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
    except OSError:
        return sys.platform != "linux"
    mask = re.search(r"^SigCgt:\s*(\w+)", status, re.MULTILINE)
    return not mask or bool(int(mask[1], 16) >> (number - 1) & 1)


@contextmanager
def started(
    command: Sequence[str], cwd: Path, env: Mapping[str, str], output: IO[bytes], task_mark: str
) -> Iterator[tuple[subprocess.Popen[bytes], Processes]]:
    """Starts a command. Its processes are killed when this block exits or this process dies."""
    mark = f"{task_mark}.{uuid.uuid4().hex}"
    with subprocess.Popen(
        ["/bin/sh", "-c", WATCHDOG, "keeper", sys.executable, "-P", __file__, mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    ) as watchdog:
        assert watchdog.stdin
        first = subprocess.Popen(
            command,
            cwd=cwd,
            env={**env, MARK: mark, "PWD": str(cwd)},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        processes = Processes(mark, first.pid)
        try:
            with suppress(OSError):
                watchdog.stdin.write(b"%d\n" % first.pid)
            yield first, processes
        finally:
            processes.kill()
            first.poll()
            with suppress(OSError):
                watchdog.stdin.write(b"over\n")


if __name__ == "__main__":
    Processes(sys.argv[1], int(sys.argv[2])).kill()
