"""The SLURM plugin's executor, extended to monitor and resubmit longhaul's jobs.

The stock plugin starts a job under two more Snakemake processes and srun, which forward no signals;
treats the end of an allocation as a failure; waits forever for a cancelled or preempted job; and
knows only the jobs of its own command. Here the plugin still builds the sbatch command from the
job's resources, and runs rules that are not longhaul's as it normally does.
"""

import asyncio
import os
import shlex
import time
from collections.abc import AsyncIterator
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import snakemake_executor_plugin_slurm as plugin
from snakemake_executor_plugin_slurm.submit_string import get_submit_command
from snakemake_executor_plugin_slurm.validation import validate_slurm_extra
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.settings import DeploymentMethod

from longhaul import slurm
from longhaul.cluster import setup
from longhaul.cluster.monitor import OUTPUT_SUFFIX, SCRIPT_SUFFIX, JobMonitor
from longhaul.cluster.request import (
    DEFAULTS,
    batch_script,
    for_sbatch,
    is_stated_otherwise,
    rank_layout,
)
from longhaul.errors import LonghaulError
from longhaul.stages.logs import title_of
from longhaul.store.description import ERROR_SUFFIX, Description, read_description

# Poll SLURM soon after a change, and then back off.
SHORTEST_WAIT_S, LONGEST_WAIT_S, WAIT_FRACTION = 1.0, 30.0, 0.1


class _Resources(dict[str, Any]):
    """The plugin reads resources both as items and as attributes."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)


class Executor(plugin.Executor):  # type: ignore[misc]
    def __init__(self, workflow: Any, logger: Any) -> None:
        self._monitors: dict[Any, JobMonitor] = {}
        self._plugin_waits_until_s = 0.0
        # Inside an allocation, the plugin deletes these with all other SLURM_ variables.
        site = {name: os.environ[name] for name in slurm.SITE_VARIABLES if name in os.environ}
        super().__init__(workflow, logger)
        os.environ.update(site)
        self.guess_nothing()

    def guess_nothing(self) -> None:
        """Name no account or partition that the user has not, for users' own rules either.

        The plugin would take the last job's account and the default partition. As options they
        override SBATCH_ACCOUNT and SBATCH_PARTITION, and a site that routes by QOS refuses them.
        """
        self._fallback_account_arg = self._fallback_partition = ""

    def run_jobs(self, jobs: list[Any]) -> None:
        super().run_jobs([job for job in jobs if not _is_ours(job)])
        for job in filter(_is_ours, jobs):
            self.run_job_pre(job)
            path = Path(job.params.description)
            self._monitors[job] = JobMonitor(path, partial(self._sbatch, job), self.logger.info)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        self._check_ours()
        if active_jobs and time.monotonic() >= self._plugin_waits_until_s:
            active_jobs = [job async for job in super().check_active_jobs(active_jobs)]
            self._plugin_waits_until_s = time.monotonic() + self.next_seconds_between_status_checks
        for job in active_jobs:
            yield job

    async def sleep(self) -> None:
        began_s = time.monotonic()
        while self.wait:
            await asyncio.sleep(0.1)
            changed_s = max((f.changed_at_s for f in [*self._monitors.values()]), default=began_s)
            wait_s = min(
                max(SHORTEST_WAIT_S, WAIT_FRACTION * (began_s - changed_s)), LONGEST_WAIT_S
            )
            if time.monotonic() - began_s >= wait_s:
                return

    def cancel(self) -> None:
        # This also ends the submitting thread, so no job is submitted after those cancelled below.
        super().cancel()
        if left := slurm.cancel(each.job_id for each in self._monitors.values() if each.job_id):
            self.logger.warning(f"SLURM is not responding. Try later: scancel {' '.join(left)}")

    def _check_ours(self) -> None:
        # List the monitors first, so that the queue is read after all their jobs were submitted.
        monitors = list(self._monitors.items())
        try:
            queue = slurm.my_jobs() if monitors else []
        except slurm.NotInstalledError as error:
            fix = "Run this on a cluster's login node, or without --profile slurm."
            for job, _ in monitors:
                self._fail(job, f"This machine cannot submit to SLURM ({error}). {fix}")
            return
        except slurm.CommandError as error:
            self.logger.warning(f"SLURM is not responding ({error}). Waiting for it.")
            for _, monitor in monitors:
                monitor.changed_at_s -= LONGEST_WAIT_S
            return
        for job, monitor in monitors:
            try:
                if self.wait and monitor.is_done(queue):
                    # Another project's job may have done the work.
                    monitor.task.write_output()
                    del self._monitors[job]
                    self.report_job_success(SubmittedJobInfo(job, monitor.job_id))
            except OSError as error:
                self.logger.warning(f"{error}. Retrying.")
            except LonghaulError as error:
                self._fail(job, str(error))

    def _fail(self, job: Any, message: str) -> None:
        job_id = self._monitors.pop(job).job_id
        error_file = Path(job.params.description).with_suffix(ERROR_SUFFIX)
        error_file.write_text(message, "utf-8", "backslashreplace")
        self.logger.info(f"[{title_of(Path(job.params.description))}] Failed: {message}")
        self.report_job_error(SubmittedJobInfo(job, job_id))

    def _sbatch(self, job: Any, name: str) -> str:
        path = Path(job.params.description)
        task = read_description(path)
        resources = self.resources_of(job, task)
        layout, threads = rank_layout(task.stage, dict(job.resources.items())), _threads(resources)
        options = [path, "--log", job.log[0], "--threads", threads * layout.ranks // layout.nodes]
        options += [*layout.options.split(), "--batch", job.resources.runtime]
        command = f"{job.params.command} {shlex.join(map(str, options))}"
        lines, script = self.setup_of(job, task), path.with_suffix(SCRIPT_SUFFIX)
        setup_file = path.with_suffix(setup.LINES_SUFFIX)
        setup.write_lines(lines, setup_file)
        script.write_bytes(os.fsencode(batch_script(lines, setup_file, threads, command)))
        words = self.options_for(job, name, resources)
        return slurm.submitted_id(slurm.run_command("sbatch", *words, os.path.abspath(script)))

    def resources_of(self, job: Any, task: Description) -> _Resources:
        resources = for_sbatch(task.stage, dict(job.resources.items()), os.cpu_count() or 1)
        settings = self.workflow.resource_settings
        given = {*task.schedule["resources"], *settings.overwrite_resources.get(job.name, ())}
        # Snakemake's own guess at memory has no `raw` text.
        given |= {name for name, each in settings.default_resources.items() if each.raw is not None}
        extra = str(resources.get("slurm_extra") or "").split()
        unwanted = {name for name in DEFAULTS.keys() - given if is_stated_otherwise(name, extra)}
        return _Resources({name: each for name, each in resources.items() if name not in unwanted})

    def options_for(self, job: Any, name: str, resources: _Resources) -> list[str]:
        """All that sbatch is given before the script. `longhaul doctor` tries the same."""
        path = Path(job.params.description)
        request = SimpleNamespace(resources=resources, threads=_threads(resources), name=job.name)
        settings = self.workflow.executor_settings
        try:
            validate_slurm_extra(request)
            params = {
                "run_uuid": name,
                "slurm_logfile": path.with_suffix(OUTPUT_SUFFIX),
                "comment_str": f"rule_{job.name}_{path.stem}",
                "account": next(self.get_account_arg(request)),
                "partition": self.get_partition_arg(request),
                "workdir": os.getcwd(),
            }
            _, *words = shlex.split(
                get_submit_command(request, params, settings, self._failed_nodes)
            )
        except (WorkflowError, ValueError) as error:
            raise slurm.CommandError(" ".join(str(error).split()).rstrip(".")) from None
        ours = [] if "SBATCH_NO_REQUEUE" in os.environ else ["--requeue"]
        # With singleton, if two commands submit the same task at once, only one job runs at a time.
        ours += ["--open-mode=append", "--dependency=singleton"]
        # The plugin would refuse a model such as v100-32.
        ours += [f"--gres={resources.gres}"] if resources.gres else []
        return [*ours, *words]

    def setup_of(self, job: Any, task: Description) -> list[str]:
        """The shell lines that Snakemake would run before the job's command, then the config's."""
        lines = [self.workflow.remote_execution_settings.precommand, self.activation_of(job)]
        return [line for line in (*lines, *task.schedule["resources"].get("setup", ())) if line]

    def activation_of(self, job: Any) -> str | None:
        methods = self.workflow.deployment_settings.deployment_method
        if DeploymentMethod.CONDA not in methods or not job.conda_env:
            return None
        activate = Path(self.workflow.conda_base_path, "bin", "activate")
        return shlex.join(["source", str(activate), job.conda_env.address])


def _threads(resources: _Resources) -> int:
    """If a profile sets cpus_per_task below 0, the plugin requests no number of CPUs."""
    return int(max(resources["cpus_per_task"], 1))


def _is_ours(job: Any) -> bool:
    """squeue would not show a job on another cluster, so that is left to the plugin."""
    if job.is_group() or job.params.get("description") is None or job.params.get("why") is None:
        return False
    return not any(job.resources.get(name) for name in ("cluster", "clusters", "slurm_cluster"))
