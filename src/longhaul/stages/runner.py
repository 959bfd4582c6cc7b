"""Runs one task: takes its lease, runs its stage, and writes its receipt last."""

import logging
import os
import shutil
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from longhaul import __version__, durable, registry
from longhaul.cluster.clock import Clock
from longhaul.errors import LonghaulError
from longhaul.formats.members import MEMBERS_FOLDER
from longhaul.job import Job, TaskInput, open_inputs, run_stage
from longhaul.prepare.origin import WHILE_LOADING
from longhaul.stages.attempts import JobPreemption, attempt
from longhaul.stages.determinism import as_deterministic_as_possible
from longhaul.stages.forcing import replace_with_scratch, scratch_folder
from longhaul.stages.launch import Launch, run_ranks
from longhaul.store import ownership
from longhaul.store.allocations import Allocations, explained, timestamp
from longhaul.store.description import Description
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.lease import Lease, leased
from longhaul.store.receipt import Receipt, write_receipt
from longhaul.store.redaction import redacted_receipt
from longhaul.store.results import Results, copy_outputs
from longhaul.store.staleness import FILES_READ, SOURCES, Ancestry, files_read
from longhaul.store.superseding import supersede

log = logging.getLogger(__name__)

# If a job waited longer than this for the lease, saving nothing does not mean that its time limit
# is too short.
SHORT_WAIT_S = 5.0


def run_task(
    description: Description, launch: Launch, clock: Clock, open_log: Callable[[Path], None]
) -> None:
    root, requested_s = Path(description.store), time.monotonic()
    with leased(Store(root).lock(description.key), should_stop=clock.should_stop) as lease:
        has_waited = time.monotonic() - requested_s > SHORT_WAIT_S
        replace_with_scratch(description.folder(), Store(root))
        # List the store only now: another project may have made the folder during the wait.
        store = Store(root)
        folder = description.folder(store)
        if description.is_done(store):
            log.info("%s is up to date.", folder.path)
            return
        is_forced = folder.finished() is not None
        in_scratch = is_forced and registry.stage(description.stage).relocatable
        output_folder = scratch_folder(folder) if in_scratch else folder
        superseded = _prepare_folder(output_folder, store, is_forced)
        open_log(folder.log)
        if superseded:
            why = "This task is forced" if is_forced else "This task's inputs have changed"
            log.info("%s. Its earlier outputs are in %s.", why, superseded)
        if description.copies:
            receipt = _restore(description, folder, lease)
            write_receipt(folder.receipt_path, receipt, lease.check)
        else:
            record = Allocations(folder.work, lease.check)
            title = f"{description.stage} {description.name}"
            with attempt(title, launch.description.parents[1].name, record, clock, has_waited):
                inputs, preemption = open_inputs(description, store), JobPreemption(clock, record)
                job = Job(
                    description,
                    store,
                    output_folder,
                    inputs,
                    lease,
                    launch.threads_per_rank,
                    preemption,
                )
                receipt = _run(job, launch, preemption, record)
                write_receipt(output_folder.receipt_path, receipt, job.guard)
        shutil.rmtree(output_folder.work, ignore_errors=True)
        replace_with_scratch(folder, store)


def _prepare_folder(folder: TaskFolder, store: Store, is_forced: bool) -> Path | None:
    """Make the folder ready for a run. Returns where its earlier outputs were moved, if any."""
    receipt, superseded = folder.receipt(), None
    if receipt and receipt.outputs and (is_forced or store.outdates(receipt)):
        superseded = supersede(folder, receipt, store)
    ownership.mark(folder.path)
    folder.work.mkdir(exist_ok=True)
    if folder.receipt_path.exists():
        # Otherwise, after a kill, the old receipt could match new files of the same sizes.
        durable.rename(folder.receipt_path, folder.previous_receipt_path)
        durable.flush(folder.path)
    for parent, subfolders, _ in os.walk(folder.path):
        durable.remove_unfinished(Path(parent))
        if Path(parent) == folder.work:
            subfolders.clear()  # The stage cleans up its own subfolders.
    return superseded


def _restore(description: Description, folder: TaskFolder, lease: Lease) -> Receipt:
    """Copy a purged task back from results/."""
    assert description.copies
    results, place = Path(description.copies[0]), description.copies[1]
    receipt = Results(results).receipt_of(place, description.key)
    if receipt is None:
        raise LonghaulError(f"{results} has changed since this job was planned. Run it again.")
    # A failed attempt may have left files that later stages would take for outputs.
    ownership.remove_tree(folder.path / MEMBERS_FOLDER)
    copy_outputs(receipt, results / place, folder.path, lease.check, back=True)
    return receipt


def _run(job: Job, launch: Launch, preemption: JobPreemption, record: Allocations) -> Receipt:
    description, stage = job.description, registry.stage(job.description.stage)
    if description.stage_version != registry.stage_version(description.stage, description.scope):
        raise LonghaulError(
            f"longhaul's {description.stage} stage has been upgraded since this job was planned. "
            "Run the same command again."
        )
    started, began_s = timestamp(), time.perf_counter()
    # A user's command launches its own ranks, and enters the container without a worker.
    in_process = launch.in_process or "twin" in job.options or stage.launches_itself
    job.options["container"] = launch.container
    outcome = as_deterministic_as_possible(
        job, lambda: run_stage(stage, job) if in_process else run_ranks(job, launch, preemption)
    )
    outputs = {
        path.relative_to(job.folder.path).as_posix(): {
            "size": path.stat().st_size,
            "sha256": sha256 or durable.file_digest(path),
        }
        for path, sha256 in sorted(outcome.outputs.items())
    }
    record.close("finished")
    run = {
        "started": started,
        "finished": timestamp(),
        "seconds": round(time.perf_counter() - began_s, 3),
        "attempt": job.lease.attempt,
        "host": socket.gethostname(),
        "threads": job.threads,
        "longhaul": __version__,
        "allocations": explained(record.rows),
    } | launch.rounding
    receipt = Receipt(
        stage=description.stage,
        stage_version=description.stage_version,
        name=description.name,
        key=description.key,
        identity=description.identity,
        settings=description.settings,
        inputs=outcome.inputs or {role: _input_record(job, role) for role in job.inputs},
        outputs=outputs,
        facts=outcome.facts,
        run=run | outcome.rounding,
    )
    redacted = redacted_receipt(receipt)
    # Later jobs run these steps, so they are not redacted. The shards' manifest has them too.
    steps = {name: value for name, value in receipt.settings.items() if name == WHILE_LOADING}
    return replace(redacted, settings=redacted.settings | steps)


def _input_record(job: Job, role: str) -> dict[str, Any]:
    source = job.description.inputs[role]
    key = source.get("key", source["identity"])
    read = job.inputs[role]
    record: dict[str, Any] = {
        "identity": source["identity"],
        "key": key,
        "digest": read.digest,
        SOURCES: {},
    }
    if isinstance(read, TaskInput):
        record[SOURCES] = Ancestry(job.store.find).passed_on(read.receipt, job.description.stage)
        record |= {FILES_READ: files} if (files := files_read(read.receipt)) else {}
    return record
