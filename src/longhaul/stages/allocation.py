"""Runs a task within its job's ranks and time limit, and requeues the job."""

import argparse
import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from longhaul import cpus, slurm
from longhaul.cluster.clock import Clock
from longhaul.cluster.request import REQUEUE_EXIT_CODE, container_command
from longhaul.config.resources import Resources
from longhaul.preemption import Paused, RankLostError
from longhaul.stages.launch import Launch
from longhaul.stages.logs import log, log_to_file
from longhaul.stages.runner import run_task
from longhaul.store.description import Description


def run_in_allocation(args: argparse.Namespace, description: Description, clock: Clock) -> None:
    resources = Resources(**description.schedule["resources"])
    # A profile may request GPUs that the config does not mention.
    description.options["gpus"] = args.gpus or description.options.get("gpus", 0)
    description.options["is_batch"] = bool(args.batch)
    clock.watch_allocation(args.batch and 60 * args.batch)
    # Snakemake counts the machine's cores, whatever a container's or a login node's quota is.
    is_stated = args.batch or resources.threads
    launch = Launch(
        args.description,
        args.threads if is_stated else min(args.threads, cpus.available()),
        args.ranks,
        args.nodes if args.nodes <= int(os.environ.get("SLURM_JOB_NUM_NODES", 1)) else 1,
        container_command(resources, description.store) if args.batch else (),
        setup=resources.setup if args.batch or args.setup else (),
        gpus=description.options["gpus"],
        gpu_model=resources.gpu_model,
    )

    @cache
    def open_log(path: Path) -> None:
        # The task keeps one log over all its attempts. The rule's log is a link to it.
        log_to_file(path)
        with suppress(FileExistsError):
            args.log.symlink_to(os.path.abspath(path))

    while True:
        try:
            return run_task(description, launch, clock, open_log)
        except RankLostError as lost:
            # In a multi-node job a node may have failed, so SLURM must allocate them again.
            log.warning("%s", lost)
            if clock.cause or launch.nodes > 1:
                raise
        except Paused:
            if args.batch or clock.cause != "SIGUSR1":
                raise
            clock.cause = None


def requeue() -> int:
    """Requeue this job and return its exit code.

    A job that SLURM is already ending is not requeued, since that would undo an scancel.
    """
    job_id = str(slurm.own_job_id())
    with suppress(slurm.CommandError):
        job = slurm.find(job_id)
        if job and job.state == "RUNNING":
            slurm.run_command("scontrol", "requeue", job_id)
    return REQUEUE_EXIT_CODE
