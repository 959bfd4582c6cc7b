"""Running one task: take its lease, do its stage, and write its receipt last."""

import logging
import os
import shutil
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from longhaul import __version__, durable
from longhaul.cluster.clock import Clock
from longhaul.errors import LonghaulError
from longhaul.plan.runs import RUN
from longhaul.plan.task import stage_version
from longhaul.prepare.origin import WHILE_LOADING
from longhaul.stages.attempts import JobPace, attempt
from longhaul.stages.job import Job, TaskInput, open_inputs, run_stage
from longhaul.stages.ranks import Launch, run_ranks
from longhaul.store import ownership
from longhaul.store.allocations import Allocations, explained, timestamp
from longhaul.store.description import Description
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.lease import Lease, leased
from longhaul.store.outdating import FILES_READ, SOURCES, Ancestry, files_read
from longhaul.store.receipt import Receipt, write_receipt
from longhaul.store.redaction import redacted_receipt
from longhaul.store.results import Results, copy_outputs
from longhaul.store.superseding import supersede

log = logging.getLogger(__name__)

# A wait for the lease that is no excuse for an idle allocation.
BRIEF_S = 5.0


def run_task(
    description: Description, launch: Launch, clock: Clock, open_log: Callable[[Path], None]
) -> None:
    root, asked_s = Path(description.store), time.monotonic()
    with leased(Store(root).lock(description.key), must_stop=clock.must_stop) as lease:
        has_waited = time.monotonic() - asked_s > BRIEF_S
        # Looked up only now: another project may have made the folder while we waited.
        store = Store(root)
        folder = store.folder(description.stage, description.name, description.key)
        if folder.finished():
            log.info("%s has been finished by another job.", folder.path)
            return
        aside = _reopen(folder, store)
        open_log(folder.log)
        if aside:
            log.info("What it was made from has changed. Its earlier outputs are in %s.", aside)
        if description.copies:
            receipt = _bring_back(description, folder, lease)
            write_receipt(folder.receipt_path, receipt, lease.check)
        else:
            record = Allocations(folder.work, lease.check)
            title = f"{description.stage} {description.name}"
            with attempt(title, launch.ticket.parents[1].name, record, clock, has_waited):
                inputs, pace = open_inputs(description, store), JobPace(clock, record)
                job = Job(description, store, folder, inputs, lease, launch.threads_each, pace)
                write_receipt(folder.receipt_path, _do(job, launch, pace, record), job.guard)
        shutil.rmtree(folder.work, ignore_errors=True)


def _reopen(folder: TaskFolder, store: Store) -> Path | None:
    """Returns where the outputs have gone, if the task was outdated."""
    receipt, aside = folder.receipt(), None
    if receipt and receipt.outputs and store.outdates(receipt):
        aside = supersede(folder, receipt, store)
    ownership.mark(folder.path)
    folder.work.mkdir(exist_ok=True)
    if folder.receipt_path.exists():
        # Or a kill could leave it vouching for new files of the old sizes.
        durable.rename(folder.receipt_path, folder.former_receipt_path)
        durable.flush(folder.path)
    for place, below, _ in os.walk(folder.path):
        durable.remove_unfinished(Path(place))
        if Path(place) == folder.work:
            below.clear()  # Its folders are the stage's to tidy.
    return aside


def _bring_back(description: Description, folder: TaskFolder, lease: Lease) -> Receipt:
    assert description.copies
    results, place = Path(description.copies[0]), description.copies[1]
    receipt = Results(results).holding(place, description.key)
    if receipt is None:
        raise LonghaulError(f"{results} has changed since this job was planned. Run it again.")
    copy_outputs(receipt, results / place, folder.path, lease.check, back=True)
    return receipt


def _do(job: Job, launch: Launch, pace: JobPace, record: Allocations) -> Receipt:
    description = job.description
    if description.stage_version != stage_version(description.stage, description.scope):
        raise LonghaulError(
            f"longhaul's {description.stage} stage has been upgraded since this job was planned. "
            "Run the same command again."
        )
    started, began_s = timestamp(), time.perf_counter()
    # A user's command starts its own ranks, and goes into the container without us.
    is_plain = launch.is_plain or "twin" in job.options or description.stage == RUN
    job.options["container"] = launch.container
    outcome = run_stage(job) if is_plain else run_ranks(job, launch, pace)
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
    shown = redacted_receipt(receipt)
    # Later jobs run these steps, which the shards' manifest holds too.
    steps = {name: value for name, value in receipt.settings.items() if name == WHILE_LOADING}
    return replace(shown, settings=shown.settings | steps)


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
