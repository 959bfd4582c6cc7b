"""For `longhaul doctor`: list_jobs.py OUTPUT [SNAKEMAKE'S OPTIONS].

Snakemake reads the profile and plans as in a dry run. Where it would start to schedule, this
writes out what each of longhaul's jobs would be started with, and exits.
"""

import json
import logging
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any, NoReturn

import snakemake.cli
import snakemake.workflow
from executor import Executor
from snakemake.persistence import PersistenceBase
from snakemake_executor_plugin_slurm.partitions import read_partition_file
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from longhaul import registry, slurm
from longhaul.cluster.monitor import job_name
from longhaul.cluster.request import rank_layout
from longhaul.errors import LonghaulError
from longhaul.maintenance.doctor.jobs import PlannedJob
from longhaul.store.description import Description
from longhaul.workflow.adapter import NAME


class IdleExecutor(Executor):
    """Builds requests as the executor does, but starts no thread and submits nothing."""

    def __init__(self, workflow: Any, args: Any) -> None:
        self.workflow, self.logger = workflow, logging.getLogger(__name__)
        settings = ExecutorPluginRegistry().get_plugin("slurm").get_settings(args)
        workflow.executor_settings = settings
        file = settings.partition_config or os.environ.get("SNAKEMAKE_SLURM_PARTITIONS")
        self._partitions = read_partition_file(Path(file)) if file else None
        self._failed_nodes = {*(settings.exclude_failed_nodes or "").replace(",", " ").split()}
        self.guess_nothing()


def planned(job: Any, task: Description, executor: IdleExecutor, name: str) -> PlannedJob:
    """`name` is that of the executor that the user has chosen."""
    stage, resources = registry.stage(task.stage), task.schedule["resources"]
    is_remote = not ExecutorPluginRegistry().get_plugin(name).common_settings.local_exec
    is_remote = is_remote and job.name not in executor.workflow._localrules
    activation = executor.activation_of(job)
    setup = [*filter(None, [activation]), *(() if stage.local else resources.get("setup", ()))]
    sbatch, refusal = None, None
    if is_remote and name == "slurm":
        try:
            sbatch = executor.options_for(job, job_name(task), executor.resources_of(job, task))
        except (slurm.CommandError, LonghaulError, OSError) as error:
            refusal = str(error)
    return PlannedJob(
        title=f"{task.stage} {task.name}",
        stage=task.stage,
        is_remote=is_remote,
        sbatch=sbatch,
        refusal=refusal,
        setup=executor.setup_of(job, task) if is_remote else setup,
        conda_env=job.conda_env.address if activation else None,
        container=resources.get("container", []) if sbatch else [],
        gpus=rank_layout(task.stage, dict(job.resources.items())).gpus,
        gpu_model=job.resources.get("gpu_model"),
        device=task.options.get("device", "cpu"),
    )


def keep_state_in(folder: Path) -> None:
    """Even a dry run writes to .snakemake/. Only the conda environments there are needed."""
    original, conda = PersistenceBase.__init__, Path(".snakemake", "conda")

    def init(self: Any, **options: Any) -> None:
        prefix = options.get("conda_prefix") or (conda if conda.is_dir() else None)
        original(self, **options | {"path": folder, "conda_prefix": prefix})

    PersistenceBase.__init__ = init


def main(output: str, *arguments: str) -> None:
    sys.argv[0] = "snakemake"  # For its messages.
    # A dry run works out each job's resources only if it prints the commands.
    parser, args = snakemake.cli.parse_args(["--dry-run", "--printshellcmds", *arguments])

    def write_jobs(workflow: Any, *_: Any) -> NoReturn:
        executor, pipelines = IdleExecutor(workflow, args), vars(workflow).get(NAME, {}).values()
        to_run = {str(job.output[0]): job for job in workflow.dag.needrun_jobs() if job.output}
        jobs = [
            asdict(planned(to_run[task.output], task, executor, args.executor))
            for pipeline in pipelines
            for task in pipeline.job.descriptions
            if task.key and task.output in to_run
        ]
        stores = sorted({os.path.abspath(each.plan.jobs.store.root) for each in pipelines})
        Path(output).write_text(json.dumps({"jobs": jobs, "stores": stores}), "utf-8")
        sys.exit(0)

    keep_state_in(Path(output).with_name("snakemake"))
    snakemake.workflow.JobScheduler = write_jobs
    snakemake.cli.args_to_api(args, parser)
    sys.exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
