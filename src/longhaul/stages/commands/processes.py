"""A command's processes: finding them all, signalling them, and leaving none behind.

They are known by their session, by descent, and by a mark in their environment, which also finds
one that has left for a session of its own. This file also runs as a script, for a job that died.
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
# It costs nothing unless the job dies, which closes its input before the second line.
KEEPER = 'trap "" TERM USR1 INT HUP; read session; read over || exec "$@" "${session:-0}"'
# A process that waits for a file server may outlast even SIGKILL.
DYING_S = 30.0


class Processes:
    def __init__(self, mark: str, session: int = 0) -> None:
        """All whose mark starts with `mark`."""
        self._mark, self._session = mark, session

    def alive(self) -> list[psutil.Process]:
        found, others = {}, {}
        for pid in psutil.pids():
            with suppress(psutil.Error, OSError):
                process = psutil.Process(pid)
                if pid != os.getpid() and process.status() != psutil.STATUS_ZOMBIE:
                    others[process] = process.ppid()
                    if (self._session and os.getsid(pid) == self._session) or self._marks(process):
                        found[pid] = process
        while children := {
            p.pid: p for p, up in others.items() if up in found and p.pid not in found
        }:
            found |= children
        return list(found.values())

    def catching(self, number: int) -> list[psutil.Process]:
        """Those that have a handler for a signal, which would kill any other."""
        return [process for process in self.alive() if _catches(process.pid, number)]

    def kill(self) -> None:
        give_up_at_s = time.monotonic() + DYING_S
        while (left := self.alive()) and time.monotonic() < give_up_at_s:
            if not send(left, signal.SIGKILL):
                return
            time.sleep(0.02)

    def _marks(self, process: psutil.Process) -> bool:
        return process.environ().get(MARK, "").startswith(self._mark)


def send(processes: Iterable[psutil.Process], number: int) -> bool:
    """Whether it reached any."""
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
    """Start a command, of which no process outlasts this block, or this process."""
    mark = f"{task_mark}.{uuid.uuid4().hex}"
    with subprocess.Popen(
        ["/bin/sh", "-c", KEEPER, "keeper", sys.executable, "-P", __file__, mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,
    ) as keeper:
        assert keeper.stdin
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
                keeper.stdin.write(b"%d\n" % first.pid)
            yield first, processes
        finally:
            processes.kill()
            first.poll()
            with suppress(OSError):
                keeper.stdin.write(b"over\n")


if __name__ == "__main__":
    Processes(sys.argv[1], int(sys.argv[2])).kill()
