"""Launches workers: one for each rank of a distributed job, or one inside a container.

The job's own process holds the lease, watches the time limit and records progress. It tells the
workers when to stop on their standard input, and they report on their standard output, one JSON
object per line. Both streams pass through srun and containers, and no shared file system delays
them. worker.py is the other end.
"""

import json
import logging
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from longhaul import slurm
from longhaul.cluster.clock import TIME
from longhaul.errors import LonghaulError
from longhaul.job import Job, Outcome
from longhaul.preemption import Paused, RankLostError
from longhaul.schema import checksum
from longhaul.stages.attempts import JobPreemption, LaunchError
from longhaul.store.receipt import NONDETERMINISTIC

log = logging.getLogger(__name__)

# Distinguishes a worker's reports from what a container or a library prints.
MESSAGE_PREFIX = "@longhaul "
POLL_S = 0.1
# How long a worker gets to exit before it is sent SIGTERM, and again before SIGKILL.
EXIT_TIMEOUT_S = 5.0
# What NCCL, gloo and torch's process groups print, apart from C++ stacks and gloo's greeting.
BACKEND_LINE = re.compile(
    r"(?!frame #|.* is connected to \d+ peer).*(NCCL|RCCL|\b[Gg]loo\b|c10d|ProcessGroup|TCPStore)"
)
# How C++ begins an uncaught exception's text. NCCL's watchdog ends a process that way.
UNCAUGHT = "what():"


@dataclass(frozen=True)
class Launch:
    description: Path  # the job's JSON file
    threads: int = 1  # on each node
    ranks: int = 1
    nodes: int = 1
    container: Sequence[str] = ()
    setup: Sequence[str] = ()
    gpus: int = 0
    gpu_model: str | None = None

    @property
    def rounding(self) -> dict[str, Any]:
        """The launch settings for the receipt. `setup` is hashed, since it may export a token."""
        optional = {
            "container": list(self.container),
            "gpus": self.gpus,
            "gpu_model": self.gpu_model,
            "setup_sha256": self.setup and checksum(list(self.setup)),
        }
        return {"ranks": self.ranks, "nodes": self.nodes} | {k: v for k, v in optional.items() if v}

    @property
    def threads_per_rank(self) -> int:
        return max(1, self.threads * self.nodes // self.ranks)

    @property
    def in_process(self) -> bool:
        return self.ranks == 1 and not self.container


def run_ranks(job: Job, launch: Launch, preemption: JobPreemption) -> Outcome:
    start = {
        "attempt": job.lease.attempt,
        "folder": str(job.folder.path),
        "threads": job.threads,
        "options": {k: v for k, v in job.options.items() if k in ("gpus", NONDETERMINISTIC)},
        "ranks": launch.ranks,
        "nodes": launch.nodes,
    } | _rendezvous(launch)
    reports: queue.Queue[dict[str, Any]] = queue.Queue()
    processes = [_spawn(command, job.threads, reports) for command in _commands(launch)]
    try:
        return _supervise(processes, start, reports, preemption)
    finally:
        _stop_workers(processes)


def _supervise(
    processes: list[subprocess.Popen[str]],
    start: dict[str, Any],
    reports: queue.Queue[dict[str, Any]],
    preemption: JobPreemption,
) -> Outcome:
    clock, last_sent, running = preemption.clock, None, len(processes)
    losses: list[dict[str, Any]] = []
    give_up_at_s, has_begun = None, False
    while give_up_at_s is None or time.monotonic() < give_up_at_s:
        control = {"cause": clock.cause, "stop_at": clock.stop_at}
        if control != last_sent:
            _send(processes, start | control)
            last_sent = control
        try:
            report = reports.get(timeout=POLL_S)
        except queue.Empty:
            continue
        match report:
            case {"started": _}:
                has_begun = True
            case {"begin": [done, unit]}:
                preemption.begin(done, unit)
            case {"working": _}:
                preemption.should_stop()
            case {"saved": done}:
                preemption.saved(done)
            case {"error": message}:
                raise LonghaulError(message)
            case {"outcome": outcome}:
                outputs = {Path(path): sha256 for path, sha256 in outcome["outputs"].items()}
                return Outcome(**outcome | {"outputs": outputs})
            case {"cause": cause}:
                clock.cause = clock.cause or cause
            case {"paused": _}:
                clock.cause = clock.cause or TIME
                raise Paused
            case {"exit": code} if not has_begun and (0 <= code < 128 or code == 255):
                raise LaunchError(code, may_be_transient=start["nodes"] > 1)
            case {"exit": 0} if (running := running - 1) > 0:
                pass
            case _:
                # Wait a moment: another rank may be about to report the real error.
                losses.append(report)
                give_up_at_s = give_up_at_s or time.monotonic() + 1
    raise RankLostError(_describe_losses(losses))


def _describe_losses(reports: list[dict[str, Any]]) -> str:
    """How the first rank to fail exited, and the first error that gloo or NCCL gave."""
    code = next((each["exit"] for each in reports if each.get("exit")), 0)
    number = -code if code < 0 else code - 128
    how = f"it was killed by signal {number}" if number > 0 else f"its exit code was {code}"
    sentences = [f"A rank was lost: {how}." if code else "The ranks lost contact."]
    sentences += [f"{each['lost'].rstrip('.')}." for each in reports if "lost" in each][:1]
    sentences += ["If it ran out of memory, raise resources.mem_mb."] * (number == signal.SIGKILL)
    return " ".join(sentences)


def _commands(launch: Launch) -> list[list[str]]:
    # The same script, package and description as this process.
    python = [*launch.container, "python"] if launch.container else [sys.executable]
    rank = [*python, *sys.argv[:2], str(launch.description), "--rank"]
    if launch.nodes == 1:
        return [[*rank, str(number)] for number in range(launch.ranks)]
    srun = [
        "srun",
        f"--nodes={launch.nodes}",
        f"--ntasks={launch.ranks}",
        f"--ntasks-per-node={launch.ranks // launch.nodes}",
        f"--cpus-per-task={launch.threads_per_rank}",
        "--distribution=block",
        "--kill-on-bad-exit=1",
        "--export=ALL",
        "--input=all",
    ]
    return [[*srun, *rank, "srun"]]


def _rendezvous(launch: Launch) -> dict[str, Any]:
    """MASTER_ADDR and MASTER_PORT: the site's, or else this node and a free port.

    SLURM runs rank 0 on the first node, like this process. So a site's values can be tried here,
    where torch would wait for minutes.
    """
    site = os.environ if launch.ranks > 1 else {}
    address, port = site.get("MASTER_ADDR", ""), site.get("MASTER_PORT") or "0"
    if launch.nodes > 1 and address in ("localhost", "127.0.0.1", "::1"):
        raise LonghaulError(
            f"MASTER_ADDR is {address}, where the job's other nodes cannot reach rank 0. Name the "
            "job's first node, or unset it to have longhaul choose."
        )
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((address, int(port)))
            return {"address": address or _own_address(launch), "port": probe.getsockname()[1]}
    except (OSError, ValueError, OverflowError) as error:
        given = [f"{name}={site[name]}" for name in ("MASTER_ADDR", "MASTER_PORT") if name in site]
        raise LonghaulError(
            f"Rank 0 cannot listen on {socket.gethostname()} with {' and '.join(given)}: {error}. "
            "Name the job's first node and a free port, or unset them to have longhaul choose."
        ) from None


def _own_address(launch: Launch) -> str:
    if launch.nodes == 1:
        return "127.0.0.1"
    with suppress(slurm.CommandError, KeyError, IndexError):
        node = f"--nodes={os.environ['SLURMD_NODENAME']}"
        return slurm.run_command("sinfo", "--noheader", "--all", node, "--format=%o").split()[0]
    return socket.gethostname()


def _spawn(
    command: list[str], threads: int, reports: queue.Queue[dict[str, Any]]
) -> subprocess.Popen[str]:
    try:
        process = subprocess.Popen(
            command,
            env=os.environ | {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            errors="replace",
        )
    except OSError as error:
        raise LonghaulError(
            f"{command[0]} cannot be run: {error.strerror}. Check resources.container, and load "
            "its module in resources.setup."
        ) from None

    def listen(stream: IO[str]) -> None:
        for line in stream:
            other_output, prefix, report = line.partition(MESSAGE_PREFIX)
            if BACKEND_LINE.match(other_output):
                log.info("%s", other_output.strip())
                if UNCAUGHT in other_output:
                    reports.put({"lost": other_output.partition(UNCAUGHT)[2].strip()})
            else:
                sys.stderr.write(other_output)
            # A rank may be killed in the middle of a line.
            with suppress(ValueError):
                if prefix:
                    reports.put(json.loads(report))
        reports.put({"exit": process.wait()})

    threading.Thread(target=listen, args=[process.stdout], daemon=True).start()
    return process


def _send(processes: list[subprocess.Popen[str]], control: dict[str, Any]) -> None:
    for process in processes:
        assert process.stdin
        with suppress(OSError):
            print(json.dumps(control), file=process.stdin, flush=True)


def _stop_workers(processes: list[subprocess.Popen[str]]) -> None:
    """A worker exits as soon as its standard input closes, even if it is blocked."""
    for process in processes:
        assert process.stdin
        with suppress(OSError):
            process.stdin.close()
    for process in processes:
        # SIGTERM first: srun then kills its ranks, whereas SIGKILL would orphan them.
        for escalate in (process.terminate, process.kill):
            try:
                process.wait(EXIT_TIMEOUT_S)
            except subprocess.TimeoutExpired:
                escalate()
