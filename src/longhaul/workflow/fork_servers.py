"""Starts local jobs through fork servers, since a job's imports often take longer than its work.

Libraries read their number of threads when they are loaded, so each environment has its own
server. So does torch, since a process that has imported it cannot fork workers.
"""

import json
import os
import shlex
import signal
import socket
import subprocess
import threading
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from longhaul import registry
from longhaul.cluster.clock import SIGNALS
from longhaul.models.stage_step import StageStep
from longhaul.stages.fork_server import SERVE
from longhaul.store.description import PUBLISH, REPORT, Description

# What Snakemake puts before a command, unless the user has a prefix or an environment to activate.
SHELL_PREFIX = "set -euo pipefail;  "
# Snakemake sets each to the job's threads.
THREAD_VARIABLES = [
    f"{library}_THREADS"
    for library in (
        "OMP_NUM",
        "GOTO_NUM",
        "OPENBLAS_NUM",
        "MKL_NUM",
        "VECLIB_MAXIMUM",
        "NUMEXPR_NUM",
    )
]


@dataclass(frozen=True)
class LocalJob:
    path: Path  # of its description
    description: Description
    threads: int


@dataclass(frozen=True)
class ForkedJob:
    """The part of `subprocess.Popen` that Snakemake uses."""

    pid: int
    replies: IO[bytes]

    def wait(self) -> int:
        with self.replies:
            if code := self.replies.readline():
                return int(code)
        # The server was killed, and with it the exit code. The job may still be at work.
        with suppress(psutil.NoSuchProcess):
            psutil.Process(self.pid).wait()
        return 1


class ForkServers:
    def __init__(self, words: Sequence[str], jobs: Iterable[LocalJob]) -> None:
        """`words` start `scripts/job.py`, and `jobs` are those that will run on this machine."""
        self._command, self._lock = f"{SHELL_PREFIX}{shlex.join(words)} ", threading.Lock()
        self._servers: dict[Any, tuple[subprocess.Popen[bytes], socket.socket]] = {}
        self._has_torch: dict[str, bool] = {}  # by description
        self._modules: dict[tuple[bool, str], dict[str, None]] = {}  # by torch and threads
        for job in jobs:
            self._has_torch[str(job.path)] = has_torch = _preloads_torch(job.description)
            modules = self._modules.setdefault((has_torch, str(job.threads)), {})
            modules |= dict.fromkeys(_modules_of(job.description, has_torch=has_torch))

    def start(self, command: str, options: dict[str, Any]) -> ForkedJob | None:
        """Takes `Popen`'s arguments. Returns None for a command that needs a shell of its own."""
        if not command.startswith(self._command):
            return None
        rest = command.removeprefix(self._command)
        with suppress(ValueError):
            arguments = shlex.split(rest)
            if shlex.join(arguments) == rest and arguments[0] in self._has_torch:
                return self._fork(arguments, options)
        return None

    def stop(self) -> None:
        """Call it once no job is running."""
        with self._lock:
            while self._servers:
                process, requests = self._servers.popitem()[1]
                process.kill()
                process.wait()
                requests.close()

    def _fork(self, arguments: list[str], options: dict[str, Any]) -> ForkedJob | None:
        """None if the server is dead."""
        with self._lock:
            is_first = not self._servers
            requests = self._server(self._has_torch[arguments[0]], options)
            # The later jobs' libraries are imported while the first ones run.
            for has_torch, threads in self._modules if is_first else ():
                env = options["env"] | dict.fromkeys(THREAD_VARIABLES, threads)
                self._server(has_torch, options | {"env": env})
        ours, theirs = os.pipe()
        with suppress(ConnectionError):
            socket.send_fds(requests, [json.dumps(arguments).encode()], [theirs])
        os.close(theirs)
        replies = os.fdopen(ours, "rb")
        if pid := replies.readline():
            return ForkedJob(int(pid), replies)
        replies.close()
        return None

    def _server(self, has_torch: bool, options: dict[str, Any]) -> socket.socket:
        key = (has_torch, os.getcwd(), frozenset(options["env"].items()))
        if key not in self._servers:
            modules = self._modules.get((has_torch, options["env"][THREAD_VARIABLES[0]]), {})
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            command = self._command.replace(SHELL_PREFIX, f"{SHELL_PREFIX}exec ", 1)
            command += shlex.join([SERVE, str(theirs.fileno()), *modules])
            # A child inherits the mask of the thread that starts it.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            try:
                with theirs:
                    process = subprocess.Popen(command, **options, pass_fds=[theirs.fileno()])
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
            self._servers[key] = process, ours
        return self._servers[key][1]


def _preloads_torch(job: Description) -> bool:
    """Not for a job whose ranks import it for themselves, nor for one that may start CUDA."""
    if job.stage in (PUBLISH, REPORT) or job.copies or job.schedule["environment"] != "cpu":
        return False
    stage, resources = registry.stage(job.stage), job.schedule["resources"]
    has_ranks = (resources.get("ranks") or resources.get("nodes") or 1) > 1
    return stage.uses_gpu and not (stage.launches_itself or has_ranks)


def _modules_of(job: Description, *, has_torch: bool) -> list[str]:
    """Those of longhaul's modules that the job will import. Users' code and plugins are left."""
    if job.stage in (PUBLISH, REPORT):
        return []
    stage, names = registry.stage(job.stage), ["longhaul.stages.allocation"]
    if has_torch or not stage.uses_gpu:
        names.append(stage.run)
    for spec in registry.built_in_models().values() if has_torch else ():
        stages = (step.STAGE for step in spec.steps if issubclass(step, StageStep))
        names += [each.run for each in stages if each.name == job.stage]
        if stage.versioned_by_model and spec is registry.model(
            job.options["usage"]["model"]["name"]
        ):
            names += [spec.build, *[spec.infer] * (job.stage == "infer")]
    return [name.partition(":")[0] for name in names]
