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

from longhaul import registry
from longhaul.cluster import setup
from longhaul.cluster.clock import SIGNALS
from longhaul.models.stage_step import StageStep
from longhaul.stages.fork_server import SERVE
from longhaul.store.description import PUBLISH, REPORT, Description

RUNNER = "longhaul.stages.allocation"
# What Snakemake puts before a command, unless the user has a prefix or an environment to activate.
SHELL_PREFIX = "set -euo pipefail;  "
# Snakemake sets each to the job's threads.
THREAD_VARIABLES = (
    "OMP_NUM_THREADS", "GOTO_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS", "NUMEXPR_NUM_THREADS",
)  # fmt: skip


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
        """If the server was killed, the exit code is lost, and the job counts as failed."""
        with self.replies:
            return int(self.replies.readline() or 1)


@dataclass(frozen=True)
class _Server:
    process: subprocess.Popen[bytes]
    requests: socket.socket

    def fork(self, arguments: list[str]) -> ForkedJob | None:
        ours, theirs = os.pipe()
        with suppress(OSError):
            socket.send_fds(self.requests, [json.dumps(arguments).encode()], [theirs])
        os.close(theirs)
        replies = os.fdopen(ours, "rb")
        if pid := replies.readline():
            return ForkedJob(int(pid), replies)
        replies.close()
        return None

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self.requests.close()


class ForkServers:
    """Their methods take the keyword arguments of the `Popen` that they stand in for."""

    def __init__(self, words: Sequence[str]) -> None:
        """`words` start `scripts/job.py`."""
        self._program, self._lock = shlex.join(words), threading.Lock()
        self._servers: dict[tuple[Any, ...], _Server] = {}
        self._has_torch: dict[str, bool] = {}  # by the path of a job's description
        self._modules: dict[tuple[bool, str], dict[str, None]] = {}  # by torch and threads
        self._has_forked = False

    def start_early(self, models: Iterable[str], options: dict[str, Any]) -> None:
        """Import what these models infer with, before any job has been planned."""
        modules = {name: None for model in models for name in _modules_of("infer", model)}
        if modules:
            self._server(True, options, modules)

    def expect(self, jobs: Iterable[LocalJob]) -> None:
        """These are the jobs that will run on this machine."""
        for job in jobs:
            if setup.lines_of(job.description):
                continue  # It imports its libraries after those lines, and they set its variables.
            stage, usage = job.description.stage, job.description.options.get("usage")
            self._has_torch[str(job.path)] = has_torch = _preloads_torch(job.description)
            modules = self._modules.setdefault((has_torch, str(job.threads)), {})
            if stage not in (PUBLISH, REPORT):
                modules[RUNNER] = None
                if has_torch or not registry.stage(stage).uses_gpu:
                    modules |= dict.fromkeys(_modules_of(stage, usage and usage["model"]["name"]))

    def start(self, command: str, options: dict[str, Any]) -> ForkedJob | None:
        """None for a command that needs a shell of its own, and if its server has died."""
        before, _, rest = command.partition(f"{self._program} ")
        try:
            arguments = shlex.split(rest)
        except ValueError:
            return None
        is_plain = before == SHELL_PREFIX and rest and shlex.join(arguments) == rest
        if not (is_plain and arguments[0] in self._has_torch):
            return None
        with self._lock:
            server = self._server(self._has_torch[arguments[0]], options)
            is_first, self._has_forked = not self._has_forked, True
            if is_first:
                # Later jobs' libraries are imported while the first ones run. Torch takes longest.
                needed = [server, *self._expected(options, has_torch=True)]
                for key in [key for key, each in self._servers.items() if each not in needed]:
                    self._servers.pop(key).stop()
        job = server.fork(arguments)
        if is_first:
            with self._lock:
                self._expected(options, has_torch=False)
        return job

    def stop(self) -> None:
        while self._servers:
            self._servers.popitem()[1].stop()

    def _expected(self, options: dict[str, Any], *, has_torch: bool) -> list[_Server]:
        """Start the servers of that kind for all expected jobs, given the options of any job."""
        counts = (threads for kind, threads in self._modules if kind == has_torch)
        environments = (options["env"] | dict.fromkeys(THREAD_VARIABLES, n) for n in counts)
        return [self._server(has_torch, options | {"env": env}) for env in environments]

    def _server(
        self, has_torch: bool, options: dict[str, Any], modules: Iterable[str] = ()
    ) -> _Server:
        key = (has_torch, os.getcwd(), frozenset(options["env"].items()))
        if key not in self._servers:
            modules = modules or self._modules.get(
                (has_torch, options["env"][THREAD_VARIABLES[0]]), ()
            )
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            arguments = shlex.join([SERVE, str(theirs.fileno()), *modules])
            command = f"{SHELL_PREFIX}exec {self._program} {arguments}"
            # A child inherits the mask of the thread that starts it.
            before = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
            try:
                with theirs:
                    process = subprocess.Popen(command, **options, pass_fds=[theirs.fileno()])
                self._servers[key] = _Server(process, ours)
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, before)
        return self._servers[key]


def _preloads_torch(job: Description) -> bool:
    """Not for a job whose ranks import it for themselves, nor for one that may start CUDA."""
    if job.stage in (PUBLISH, REPORT) or job.copies or job.schedule["environment"] != "cpu":
        return False
    stage, resources = registry.stage(job.stage), job.schedule["resources"]
    has_ranks = (resources.get("ranks") or resources.get("nodes") or 1) > 1
    return stage.uses_gpu and not (stage.launches_itself or has_ranks)


def _modules_of(stage: str, model: str | None) -> list[str]:
    """Those of longhaul's modules that a stage imports. Users' code and plugins are left out."""
    declared, specs = registry.stage(stage), registry.built_in_models().values()
    steps = (step for spec in specs for step in spec.steps if issubclass(step, StageStep))
    names = [RUNNER, declared.run, *(step.STAGE.run for step in steps if step.STAGE.name == stage)]
    if model and declared.versioned_by_model and (spec := registry.model(model)) in specs:
        names += [spec.build, spec.infer] if stage == "infer" else [spec.build]
    return [name.partition(":")[0] for name in names]
