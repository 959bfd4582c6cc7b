"""A worker process: runs the stage as one rank of a job, controlled by launch.py."""

import json
import logging
import os
import sys
import threading
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

from longhaul import registry
from longhaul.cluster.clock import Clock
from longhaul.job import Job, open_inputs, run_stage
from longhaul.preemption import Paused, Preemption, RankLostError
from longhaul.stages.determinism import refused_operation
from longhaul.stages.launch import MESSAGE_PREFIX
from longhaul.stages.logs import error_message, log_to_file, log_to_terminal, title_of
from longhaul.store.description import read_description
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.lease import Lease


class _WorkerPreemption(Preemption):
    def __init__(self, clock: Clock) -> None:
        self._clock, self._is_starting = clock, False

    def begin(self, done: int, unit: str) -> None:
        _report(begin=[done, unit])
        self._is_starting = True

    def should_stop(self, needed_s: float = 0.0) -> bool:
        if self._is_starting:
            self._is_starting = False
            _report(working=True)
        if should_stop := self._clock.should_stop(needed_s):
            _report(cause=self._clock.cause)
        return should_stop

    def saved(self, done: int) -> None:
        _report(saved=done)


def main(path: Path, rank_option: str, clock: Clock) -> NoReturn:
    rank = int(os.environ["SLURM_PROCID"] if rank_option == "srun" else rank_option)
    start = _receive(clock)
    _report(started=rank)
    threading.Thread(target=_receive_forever, args=[clock], daemon=True).start()
    per_node = start["ranks"] // start["nodes"]
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(start["ranks"]),
        LOCAL_RANK=str(rank % per_node),
        LOCAL_WORLD_SIZE=str(per_node),
        MASTER_ADDR=start["address"],
        MASTER_PORT=str(start["port"]),
    )
    _send_native_errors_to_launcher()
    log_to_terminal(path, logging.WARNING if rank else logging.INFO)
    try:
        job = _open_job(path, start, clock)
        outcome = run_stage(registry.stage(job.description.stage), job)
        if rank == 0:
            outputs = {str(path): sha256 for path, sha256 in outcome.outputs.items()}
            _report(outcome=asdict(outcome) | {"outputs": outputs})
    except (Paused, KeyboardInterrupt):
        if rank == 0:
            _report(paused=True)
    except RankLostError as error:
        _report(lost=f"Rank {rank} got: {error}")
    except Exception as error:
        # The launcher starts the ranks again for such an operation, so it is no internal error.
        is_refusal = refused_operation(error)
        _report(error=str(error) if is_refusal else error_message(error, title_of(path)))
    # Skip exit handlers, which may hang waiting for a rank that has died.
    os._exit(0)


def _send_native_errors_to_launcher() -> None:
    """The launcher logs what NCCL and gloo print. Python's own stderr stays on the terminal."""
    descriptor = sys.stderr.fileno()
    sys.stderr = os.fdopen(os.dup(descriptor), "w", buffering=1, errors="backslashreplace")
    os.dup2(sys.stdout.fileno(), descriptor)


def _open_job(path: Path, start: dict[str, Any], clock: Clock) -> Job:
    description = read_description(path)
    description.options.update(start["options"])
    store = Store(Path(description.store))
    folder = TaskFolder(place := Path(start["folder"]), Store(place.parents[1]))
    log_to_file(description.folder(store).log)
    lease = Lease(store.lock(description.key), start["attempt"])
    inputs = open_inputs(description, store)
    return Job(
        description, store, folder, inputs, lease, start["threads"], _WorkerPreemption(clock)
    )


def _receive(clock: Clock) -> dict[str, Any]:
    line = sys.stdin.readline()
    if not line:  # The job has ended, or died.
        os._exit(0)
    control: dict[str, Any] = json.loads(line)
    clock.cause, clock.stop_at = clock.cause or control["cause"], control["stop_at"]
    return control


def _receive_forever(clock: Clock) -> None:
    while True:
        _receive(clock)


def _report(**report: Any) -> None:
    # In one write, so that threads do not mix their lines.
    sys.stdout.write(f"{MESSAGE_PREFIX}{json.dumps(report)}\n")
    sys.stdout.flush()
