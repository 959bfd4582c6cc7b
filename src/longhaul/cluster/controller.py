"""Runs Snakemake itself as a chain of batch jobs, for `longhaul submit`.

Each job first submits its successor, which starts when the job ends for any reason. So the chain
needs no requeueing, and survives a node failure. The job in which Snakemake finishes cancels its
successor.
"""

import os
import shlex
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from longhaul import durable, slurm
from longhaul.cluster import submitted
from longhaul.cluster.clock import TIME, Clock
from longhaul.cluster.request import is_stated_otherwise
from longhaul.config.load import load_config
from longhaul.errors import LonghaulError
from longhaul.store.allocations import IDLE_LIMIT
from longhaul.store.versions import stamp, unstamp

VERSION = 1
FOLDER = Path(".snakemake", "longhaul", "submitted")
RECORD, SCRIPT, LOG = "command.json", "controller.sh", "log.txt"
STOPPED = "stopped"
SNAKEMAKE = (sys.executable, "-m", "snakemake")
MEM_MB = 2000
POLL_S = 0.2
# How long to wait for accounting to say why SLURM is ending a job.
END_STATE_TIMEOUT_S = 5.0


def submit(arguments: Sequence[str], sbatch_options: Sequence[str]) -> tuple[str, Path]:
    """Run the downloads on this node, then submit the rest. Returns the job's id and log."""
    folder = FOLDER / uuid.uuid4().hex[:8]
    # Private, since a URL in the config may hold a password.
    folder.mkdir(mode=0o700, parents=True)
    downloads = [*SNAKEMAKE, *arguments, "--until", "download"]
    if subprocess.run(downloads, env=_environment(folder)).returncode:
        raise LonghaulError("Nothing was submitted, since Snakemake failed on this node.")
    site = load_config(submitted.config_copies(folder)).resources
    sbatch_values = {
        "account": site.account,
        "partition": site.partition,
        "qos": site.qos,
        "constraint": site.constraint,
        "time": site.runtime,
        "mem": site.mem_mb and MEM_MB,
        "job-name": _job_name(folder),
        "output": folder / LOG,
    }
    for option, name in {"time": "runtime", "mem": "mem_mb"}.items():
        if name not in site.given and is_stated_otherwise(name, [*site.sbatch, *sbatch_options]):
            del sbatch_values[option]
    options = [f"--{name}={value}" for name, value in sbatch_values.items() if value]
    options += ["--open-mode=append", "--no-requeue", "--export=ALL", *site.sbatch, *sbatch_options]
    saved = [submitted.with_config_copy(argument, folder) for argument in arguments]
    _write(folder, {"arguments": saved, "sbatch": options, "deaths": 0})
    command = shlex.join([sys.executable, "-m", __name__, str(folder)])
    (folder / SCRIPT).write_text(f'#!/bin/sh\nexec {command} "$@"\n', encoding="utf-8")
    try:
        return _sbatch(folder, options), folder / LOG
    except slurm.CommandError as error:
        raise LonghaulError(
            f"SLURM refused the job: {error}. Check `resources` in the config, and --sbatch."
        ) from None


def stop(name: str | None) -> list[str]:
    """Cancel a submitted command, or all of this project's. Returns the cancelled job ids."""
    folders = [
        path.parent for path in FOLDER.glob(f"*/{RECORD}") if name in (None, path.parent.name)
    ]
    if not folders:
        raise LonghaulError(
            f"{FOLDER} has no such submitted command. Run this in the project's folder."
        )
    for folder in folders:
        (folder / STOPPED).touch()
    names, cancelled = set(map(_job_name, folders)), []
    try:
        # The second round catches jobs that were being submitted during the first.
        for _ in range(2):
            tasks = {job for folder in folders for job in submitted.jobs_in(folder)}
            alive = (job for job in slurm.my_jobs() if not job.has_ended)
            jobs = [job.id for job in alive if job.name in names or job.id in tasks]
            if slurm.cancel(jobs):
                raise slurm.CommandError("scancel failed")
            cancelled += jobs
    except slurm.CommandError as error:
        raise LonghaulError(f"SLURM is not responding ({error}). Try again later.") from None
    return sorted(set(cancelled))


def run_controller(folder: Path, predecessor: str | None) -> int:
    """Run Snakemake for one allocation, and return the exit code."""
    clock, job_id = Clock(), str(slurm.own_job_id())
    clock.catch_signals()
    record = unstamp(durable.read_json(folder / RECORD), "command", VERSION, folder / RECORD)
    if (folder / STOPPED).exists() or (predecessor and _state(predecessor) == "CANCELLED"):
        slurm.cancel(submitted.jobs_in(folder))
        return _print_status("The command has stopped.", 1)
    if record["deaths"] >= IDLE_LIMIT:
        return _print_status(
            f"Error: {IDLE_LIMIT} allocations in a row were killed. Submit it again.", 1
        )
    _write(folder, record | {"deaths": record["deaths"] + 1})
    clock.watch_allocation()
    successor = None
    try:
        options = [*record["sbatch"], f"--dependency=afterany:{job_id}"]
        successor = _sbatch(folder, options, job_id)
    except slurm.CommandError as error:
        _print_status(f"Warning: SLURM refused the job that would take over from this one: {error}")

    # Snakemake gets its own session, so that its local jobs can be killed with it.
    command = [*SNAKEMAKE, *record["arguments"]]
    snakemake = subprocess.Popen(command, env=_environment(folder), start_new_session=True)
    while snakemake.poll() is None and not clock.should_stop():
        time.sleep(POLL_S)
    is_cancelled = (folder / STOPPED).exists() or clock.cause == "SIGINT"
    is_cancelled = is_cancelled or (clock.cause == "SIGTERM" and _is_cancelled(job_id))
    is_over = is_cancelled or (clock.cause is None and snakemake.returncode >= 0)
    if is_over and successor:
        with suppress(slurm.CommandError):
            slurm.run_command("scancel", successor)
    # On SIGINT, Snakemake cancels its SLURM jobs. On SIGKILL, they keep running for the successor.
    with suppress(ProcessLookupError):
        os.killpg(snakemake.pid, signal.SIGINT if is_cancelled else signal.SIGKILL)
    code = snakemake.wait()
    if is_over:
        return _print_status(
            "The command has finished." if code == 0 else "The command has stopped.", code
        )
    if clock.cause:
        _write(folder, record | {"deaths": 0})
    why = (
        "its allocation is ending" if clock.cause == TIME else clock.cause or "Snakemake was killed"
    )
    return _print_status(f"Job {job_id} hands over to job {successor} ({why}).")


def _job_name(folder: Path) -> str:
    return f"longhaul.{folder.name}"


def _sbatch(folder: Path, options: Sequence[str], *arguments: str) -> str:
    reply = slurm.run_command("sbatch", "--parsable", *options, str(folder / SCRIPT), *arguments)
    return slurm.submitted_id(reply)


def _environment(folder: Path) -> dict[str, str]:
    """Drop this allocation's SLURM_ variables: new jobs would inherit them, and mislead srun."""
    site_variables = slurm.SITE_VARIABLES
    env = {k: v for k, v in os.environ.items() if k in site_variables or not k.startswith("SLURM_")}
    return env | {submitted.VARIABLE: os.path.abspath(folder)}


def _is_cancelled(job_id: str) -> bool:
    """Ask SLURM, since scancel, preemption and the time limit all arrive as SIGTERM."""
    deadline = time.monotonic() + END_STATE_TIMEOUT_S
    while (state := _state(job_id)) not in slurm.ENDED and time.monotonic() < deadline:
        time.sleep(1)
    return state == "CANCELLED"


def _state(job_id: str) -> str | None:
    with suppress(slurm.CommandError):
        job = slurm.find(job_id)
        if job and job.has_ended:
            return job.state
    return next((job.state for job in reversed(slurm.history([job_id]))), None)


def _write(folder: Path, record: dict[str, object]) -> None:
    durable.write_json(folder / RECORD, stamp("command", VERSION) | record)


def _print_status(message: str, code: int = 0) -> int:
    print(message, flush=True)
    return code


if __name__ == "__main__":
    sys.exit(run_controller(Path(sys.argv[1]), next(iter(sys.argv[2:]), None)))
