"""A fork server: it imports the stages' libraries once, and forks each local job from itself.

It is Snakemake's child, so a job has the process group, terminal, limits and environment that it
would have had. `longhaul.workflow.fork_servers` starts it, and is the other end of its socket.

A request is a job's arguments as JSON, with the end of a pipe. The replies on that pipe are two
lines: the job's process id, and later its exit code.
"""

import atexit
import gc
import json
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from longhaul import cpus
from longhaul.importing import import_module
from longhaul.stages.logs import title_of
from longhaul.stages.main import main
from longhaul.store.description import read_description

SERVE = "--serve"
MAX_REQUEST_BYTES = 2**16


def serve(descriptor: int, modules: Sequence[str]) -> int:
    """Returns only in a job's process, with that job's exit code.

    The signals that stop a job must be blocked. The server outlives them, to report exit codes.
    """
    cpus.limit_spinning()
    try:
        for module in modules:
            import_module(module)
    except Exception:
        os._exit(1)  # Each job then starts by itself, and reports the error.
    gc.freeze()
    requests, replies = socket.socket(fileno=descriptor), dict[int, int]()
    woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    while True:
        ready = select.select([descriptor, woken], [], [])[0]
        if woken in ready:
            os.read(woken, MAX_REQUEST_BYTES)
            _report_exits(replies)
        if descriptor not in ready:
            continue
        request, pipes, *_ = socket.recv_fds(requests, MAX_REQUEST_BYTES, 1)
        if not request:
            os._exit(0)  # Snakemake has gone. Its jobs carry on, as they would without a server.
        if not (pid := _fork(json.loads(request))):
            break
        # A Ctrl-C may have come while this job waited for the imports.
        for number in signal.sigpending() - {signal.SIGUSR1}:
            os.kill(pid, number)
        replies[pid] = pipes[0]
        _reply(pipes[0], pid)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.set_wakeup_fd(-1)
    requests.close()
    # The job keeps its own pipe open, so that it is waited for even if the server dies.
    os.set_inheritable(pipes[0], False)
    for each in (woken, wake, *replies.values()):
        os.close(each)
    return _run_job()


def _fork(arguments: list[str]) -> int:
    # They are set before the fork, for the sake of whatever `os.register_at_fork` runs.
    sys.orig_argv[2 - len(sys.argv) :] = sys.argv[2:] = arguments
    return os.fork()


def _run_job() -> int:
    description, libraries = Path(sys.argv[2]), _libraries()
    # The command line is still the server's, so the name is what tells jobs apart in `top`.
    with suppress(OSError):
        Path("/proc/self/comm").write_bytes(os.fsencode(title_of(description)))
    # As in a new process. Python's own generator does this by itself.
    if random := sys.modules.get("numpy.random"):
        random.seed()
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    code = main(sys.argv[2:])
    # Freeing torch's objects takes a third of a second. Only users' code could depend on that.
    is_alone = all(t.daemon or t is threading.current_thread() for t in threading.enumerate())
    if (
        not code
        and is_alone
        and _libraries() == libraries
        and not read_description(description).code
    ):
        atexit._run_exitfuncs()
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError):
                stream.flush()
        os._exit(0)
    return code


def _libraries() -> set[str]:
    return {name.partition(".")[0] for name in list(sys.modules)} - sys.stdlib_module_names


def _report_exits(replies: dict[int, int]) -> None:
    for pid in list(replies):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            _reply(replies[pid], os.waitstatus_to_exitcode(status))
            os.close(replies.pop(pid))


def _reply(pipe: int, number: int) -> None:
    with suppress(BrokenPipeError):
        os.write(pipe, b"%d\n" % number)
