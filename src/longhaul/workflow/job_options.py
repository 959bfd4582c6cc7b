"""What the rules tell Snakemake of a job: its command, message, environment and resources."""

import shlex
import sys
from functools import cache
from pathlib import Path
from typing import Any

import longhaul
from longhaul.cluster import request
from longhaul.config.resources import Resources
from longhaul.errors import LonghaulError
from longhaul.plan.invocation import Invocation
from longhaul.store.description import Description, read_description
from longhaul.workflow.adapter import Snakemake, with_signature

# The files in envs/ for jobs that may use a GPU. The first is the default.
GPU_ENVS = ("cuda", "cuda12", "rocm")


class JobOptions:
    """Snakemake also asks about jobs that are up to date. Those have no description."""

    def __init__(self, snakemake: Snakemake, invocation: Invocation) -> None:
        self._snakemake, self._invocation = snakemake, invocation
        self._workflow = snakemake.rules_folder.parent
        # It is one value for the whole site, so it has no job to be evaluated for.
        gpu_env = snakemake.resource("gpu_env", lambda _: {}, GPU_ENVS[0])
        self._gpu_env = gpu_env(None, input=None, attempt=1, threads=1, rulename="", async_run=None)
        if self._gpu_env not in GPU_ENVS:
            raise LonghaulError(
                f"default-resources has gpu_env={self._gpu_env}. Use one of {', '.join(GPU_ENVS)}."
            )
        self._resources = cache(self._resources_of)
        snakemake.replace_slurm_executor(self._workflow / "scripts" / "executor.py")
        # A plain dry run shows only each job's message, and all else is slow to work out.
        self._is_brief = snakemake.is_dry_run and not (
            snakemake.prints_commands or snakemake.deploys_software
        )

    def words(self, python: str) -> list[str]:
        package = Path(longhaul.__file__).parent
        return [python, str(self._workflow / "scripts" / "job.py"), str(package)]

    @property
    def params(self) -> dict[str, Any]:
        # Under --sdm conda the libraries are the environment's, but longhaul is always this one.
        command = shlex.join(self.words("python" if self._snakemake.uses_conda else sys.executable))

        def why(wildcards: Any, output: Any) -> str:
            job = self._invocation.jobs.get(output[0])
            return job.message if job else str(output[0])

        def description(wildcards: Any, output: Any) -> str:
            return str(self._path(output[0]))

        def spread(wildcards: Any, output: Any, resources: Any) -> str:
            return request.rank_layout(Path(output[0]).parent.name, dict(resources.items())).options

        if self._is_brief:
            return {"why": with_signature(why), "command": "", "description": "", "spread": ""}
        functions = {"why": why, "description": description, "spread": spread}
        functions["command"] = lambda wildcards: command  # A string's braces would be expanded.
        return {name: with_signature(function) for name, function in functions.items()}

    @property
    def resources(self) -> dict[str, Any]:
        """Each comes from the config, the profile's default-resources, or else our default."""
        stated = cache(lambda task: request.stated(self._resources(task)))
        return {
            name: self._snakemake.resource(
                name, lambda wildcards: stated(wildcards.task), request.DEFAULTS.get(name)
            )
            for name in (() if self._is_brief else request.NAMES.values())
        }

    @property
    def threads(self) -> Any:
        """For all ranks together, since a local run puts them all on this machine."""

        def threads(wildcards: Any) -> int:
            asked = self._resources(wildcards.task)
            ranks = asked.ranks or asked.gpus or asked.nodes
            # A workflow that has these rules as a module may run on a cluster with no --cores.
            return asked.threads * ranks if asked.threads else self._snakemake.cores or 1

        return 1 if self._is_brief else with_signature(threads)

    def environment(self, wildcards: Any) -> str:
        """The conda environment's file."""
        job = self._task(wildcards.task) if hasattr(wildcards, "task") else None
        name = self._gpu_env if job and job.schedule["environment"] == "cuda" else "cpu"
        path = self._workflow / "envs" / f"{name}.yaml"
        # Snakemake fills wildcards into the path.
        return str(path).replace("{", "{{").replace("}", "}}")

    @property
    def descriptions(self) -> list[Description]:
        """In the order in which they were planned."""
        return list(self._invocation.jobs.values())

    def _resources_of(self, task: str) -> Resources:
        job = self._task(task)
        return Resources(**job.schedule["resources"] if job else {})

    def _path(self, output: str) -> Path:
        if output in self._invocation.jobs:
            return self._invocation.description_path(output)
        return self._invocation.folder.joinpath(*Path(output).parts[-2:])

    def _task(self, label: str) -> Description | None:
        if self._snakemake.is_main_process:
            return self._invocation.by_name.get(label)
        paths = self._invocation.folder.glob(f"*/{label}.json")
        return next(map(read_description, paths), None)
