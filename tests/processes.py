"""The processes that a test has started, reached from an id that it recorded.

Tests never list the machine's processes. Linux keeps a list of each process's own children, and
these functions read only that.
"""

import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

# Put before a command. A daemon that detaches from that command then becomes a child of this
# wrapper, and not of init, so that `kill_tree` reaches it. 36 is PR_SET_CHILD_SUBREAPER.
_SUBREAPER = """
import contextlib, ctypes, os, sys
assert ctypes.CDLL(None).prctl(36, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
os.spawnvp(os.P_NOWAIT, sys.argv[1], sys.argv[1:])
with contextlib.suppress(ChildProcessError):
    while True:
        os.wait()
"""
SUBREAPER = (sys.executable, "-c", _SUBREAPER)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def children(pid):
    pids = []
    with suppress(FileNotFoundError, ProcessLookupError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with suppress(FileNotFoundError, ProcessLookupError):
                pids += map(int, Path(f"/proc/{pid}/task/{thread}/children").read_text().split())
    return pids


def descendants(pid):
    return [each for child in children(pid) for each in (child, *descendants(child))]


def kill_tree(process):
    """Kill a `Popen` and its descendants, as a power failure would.

    All are stopped first, from the top down. So none sees another die, and no id is freed and
    reused meanwhile, since a stopped parent reaps no child.
    """
    pids = [process.pid] if process.poll() is None else []
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGSTOP)
        pids += children(pid)
    for pid in reversed(pids):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()
