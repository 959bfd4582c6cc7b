"""The SLURM plugin's executor, taught to see longhaul's jobs through.

As it comes, the plugin starts a job under two more Snakemakes and srun, which pass no signal on;
counts an allocation's end as a failure; waits for ever for a job that was cancelled or preempted;
and knows only the jobs of its own command. Here it still makes the sbatch command from the job's
resources, and runs any rule that is not longhaul's in its own way.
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
from longhaul.cluster.follow import OUTPUT_SUFFIX, SCRIPT_SUFFIX, Follower
from longhaul.cluster.request import batch_script, for_sbatch, spread_of
from longhaul.errors import LonghaulError
from longhaul.stages.logs import title_of
from longhaul.store.description import FAULT_SUFFIX, thaw

# SLURM is asked soon after a change, and then ever more rarely.
SHORTEST_WAIT_S, LONGEST_WAIT_S, WAIT_SHARE = 1.0, 30.0, 0.1


class _Resources(dict[str, Any]):
    """The plugin reads resources both as items and as attributes."""

    def __getattr__(self, name: str) -> Any:
        return self.get(name)


class Executor(plugin.Executor):  # type: ignore[misc]
    def __init__(self, workflow: Any, logger: Any) -> None:
        self._followers: dict[Any, Follower] = {}
        self._plugin_waits_until_s = 0.0
        # Inside an allocation, the plugin deletes these with all other SLURM_ variables.
        site = {name: os.environ[name] for name in slurm.SITE_VARIABLES if name in os.environ}
        super().__init__(workflow, logger)
        os.environ.update(site)

    def run_jobs(self, jobs: list[Any]) -> None:
        super().run_jobs([job for job in jobs if not _is_ours(job)])
        for job in filter(_is_ours, jobs):
            self.run_job_pre(job)
            ticket = Path(job.output.ticket)
            self._followers[job] = Follower(ticket, partial(self._sbatch, job), self.logger.info)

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
            changed_s = max((f.changed_at_s for f in [*self._followers.values()]), default=began_s)
            wait_s = min(max(SHORTEST_WAIT_S, WAIT_SHARE * (began_s - changed_s)), LONGEST_WAIT_S)
            if time.monotonic() - began_s >= wait_s:
                return

    def cancel(self) -> None:
        # This also ends the thread that submits, so no job can come after the list below.
        super().cancel()
        if left := slurm.cancel(each.job_id for each in self._followers.values() if each.job_id):
            self.logger.warning(f"SLURM does not answer. Try later: scancel {' '.join(left)}")

    def _check_ours(self) -> None:
        # Listed first, so that the queue is no older than any of them.
        followers = list(self._followers.items())
        try:
            queue = slurm.my_jobs() if followers else []
        except slurm.NotHere as error:
            cure = "Run this on a cluster's login node, or without --profile slurm."
            for job, _ in followers:
                self._fail(job, f"This machine cannot submit to SLURM ({error}). {cure}")
            return
        except slurm.NoAnswer as error:
            self.logger.warning(f"SLURM does not answer ({error}). Waiting for it.")
            for _, follower in followers:
                follower.changed_at_s -= LONGEST_WAIT_S
            return
        for job, follower in followers:
            try:
                if self.wait and follower.is_done(queue):
                    del self._followers[job]
                    self.report_job_success(SubmittedJobInfo(job, follower.job_id))
            except OSError as error:
                self.logger.warning(f"{error}. Trying on.")
            except LonghaulError as error:
                self._fail(job, str(error))

    def _fail(self, job: Any, message: str) -> None:
        job_id = self._followers.pop(job).job_id
        fault = Path(job.output.ticket).with_suffix(FAULT_SUFFIX)
        fault.write_text(message, "utf-8", "backslashreplace")
        self.logger.info(f"[{title_of(Path(job.output.ticket))}] Failed: {message}")
        self.report_job_error(SubmittedJobInfo(job, job_id))

    def _sbatch(self, job: Any, name: str) -> str:
        ticket = Path(job.output.ticket)
        task, asked = thaw(ticket.with_suffix(".json")), dict(job.resources.items())
        resources = _Resources(for_sbatch(task.stage, asked, os.cpu_count() or 1))
        # Below 0, a profile's cpus_per_task has the plugin ask for none.
        spread, threads = spread_of(task.stage, asked), max(resources["cpus_per_task"], 1)
        options = [ticket, "--log", job.log[0], "--threads", threads * spread.ranks // spread.nodes]
        options += [*spread.options.split(), "--batch", resources["runtime"]]
        setup = [*self._site_setup(job), *task.schedule["resources"].get("setup", ())]
        command = f"{job.params.command} {shlex.join(map(str, options))}"
        script = ticket.with_suffix(SCRIPT_SUFFIX)
        # SLURM keeps a copy of the script, and these lines may export a token.
        lines = ticket.with_suffix(".setup")
        lines.touch(0o600)
        lines.write_bytes(os.fsencode("\n".join([*setup, ""])))
        script.write_bytes(os.fsencode(batch_script(setup, lines, threads, command)))

        request = SimpleNamespace(resources=resources, threads=threads, name=job.name)
        settings = self.workflow.executor_settings
        try:
            validate_slurm_extra(request)
            params = {
                "run_uuid": name,
                "slurm_logfile": ticket.with_suffix(OUTPUT_SUFFIX),
                "comment_str": f"rule_{job.name}_{ticket.stem}",
                "account": next(self.get_account_arg(request)) if resources.slurm_account else "",
                "partition": self.get_partition_arg(request),
                "workdir": os.getcwd(),
            }
            call = get_submit_command(request, params, settings, self._failed_nodes)
            sbatch, *words = shlex.split(call)
        except (WorkflowError, ValueError) as error:
            raise slurm.NoAnswer(" ".join(str(error).split()).rstrip(".")) from None
        # Should two commands submit one task at the same moment, only one job runs at a time.
        ours = ["--requeue", "--open-mode=append", "--dependency=singleton"]
        # The plugin would refuse a model such as v100-32.
        ours += [f"--gres={resources.gres}"] if resources.gres else []
        return slurm.submitted_id(slurm.ask(sbatch, *ours, *words, os.path.abspath(script)))

    def _site_setup(self, job: Any) -> list[str]:
        """What Snakemake would have done before the job's command."""
        lines = [self.workflow.remote_execution_settings.precommand]
        methods = self.workflow.deployment_settings.deployment_method
        if DeploymentMethod.CONDA in methods and job.conda_env:
            activate = Path(self.workflow.conda_base_path, "bin", "activate")
            lines.append(shlex.join(["source", str(activate), job.conda_env.address]))
        return [line for line in lines if line]


def _is_ours(job: Any) -> bool:
    """squeue would not show a job on another cluster, so that is left to the plugin."""
    if job.is_group() or job.output.get("ticket") is None or job.params.get("why") is None:
        return False
    return not any(job.resources.get(name) for name in ("cluster", "clusters", "slurm_cluster"))
