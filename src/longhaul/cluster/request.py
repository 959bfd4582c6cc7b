"""Turns a task's resources into sbatch options and a batch script."""

import os
import shlex
import shutil
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from longhaul import registry
from longhaul.cluster.setup import finding_modules
from longhaul.config.resources import Resources
from longhaul.errors import LonghaulError

# The exit code of a job that has saved its work and should run again. It is EX_TEMPFAIL.
REQUEUE_EXIT_CODE = 75
# Maps the config's resource names to those of Snakemake and its SLURM plugin.
NAMES = {
    "runtime": "runtime",
    "mem_mb": "mem_mb",
    "threads": "cpus_per_task",
    "account": "slurm_account",
    "partition": "slurm_partition",
    "qos": "qos",
    "constraint": "constraint",
    "sbatch": "slurm_extra",
    "gpus": "gpu",
    "gpu_model": "gpu_model",
    "nodes": "nodes",
    "ranks": "tasks",
}
DEFAULTS = {"runtime": Resources().runtime, "mem_mb": Resources().mem_mb}
# The other ways to state what has a default. sbatch's options would override its variables, and it
# refuses two kinds of request for memory.
OTHER_SPELLINGS = {
    "runtime": (["SBATCH_TIMELIMIT"], ()),
    "mem_mb": (
        ["SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU"],
        ("--mem-per-gpu",),
    ),
}
# A login node may have far more cores than a job can use, or be given.
MAX_DEFAULT_THREADS = 8
AMD_DRIVER, NVIDIA_DRIVER = Path("/dev/kfd"), Path("/dev/nvidiactl")


def stated(resources: Resources) -> dict[str, Any]:
    """The resources that the config sets, under Snakemake's names."""
    given = resources.given | ({"sbatch": shlex.join(resources.sbatch)} if resources.sbatch else {})
    return {NAMES[name]: value for name, value in given.items() if name in NAMES and value != ()}


def is_stated_otherwise(name: str, sbatch_options: Iterable[str]) -> bool:
    """Whether one of `DEFAULTS` must give way to a variable or an extra option of the user's."""
    variables, options = OTHER_SPELLINGS[name]
    return any(map(os.environ.get, variables)) or any(o.startswith(options) for o in sbatch_options)


class RankLayout(NamedTuple):
    ranks: int
    nodes: int
    gpus: int

    @property
    def options(self) -> str:
        return f"--ranks {self.ranks} --nodes {self.nodes} --gpus {self.gpus}"


def rank_layout(stage: str, resources: Mapping[str, Any]) -> RankLayout:
    """`resources` are the job's Snakemake resources, including a profile's defaults."""
    nodes, gpus = int(resources.get("nodes") or 1), int(resources.get("gpu") or 0)
    declared = registry.stages().get(stage)  # None for a job that is not a task
    if not (declared and declared.distributed):
        return RankLayout(1, 1, min(gpus, 1) if declared and declared.uses_gpu else 0)
    return RankLayout(int(resources.get("tasks") or gpus or nodes), nodes, gpus)


def for_sbatch(stage: str, resources: Mapping[str, Any], cores: int) -> dict[str, Any]:
    """Resources for the SLURM plugin, divided equally among the nodes and ranks."""
    ranks, nodes, gpus = rank_layout(stage, resources)
    if ranks % nodes or gpus % nodes:
        raise LonghaulError(
            f"{ranks} ranks and {gpus} GPUs cannot be spread evenly over {nodes} nodes. Check "
            "`resources` in the config, and the profile."
        )
    per_node = ranks // nodes
    replaced = ("gpu", "gpu_model", "tasks", "tasks_per_node", "mpi")
    request = {name: value for name, value in resources.items() if name not in replaced}
    per_gpu = int(resources.get("cpus_per_gpu") or 0) * gpus // ranks
    usual = per_gpu or max(1, min(cores // per_node, MAX_DEFAULT_THREADS))
    threads = resources.get("cpus_per_task") or usual
    request |= {"nodes": nodes, "cpus_per_task": threads, "tasks_per_gpu": 0}
    if gpus:
        # --gpus would let SLURM give the nodes unequal numbers.
        gres = ":".join(
            str(part) for part in ("gpu", resources.get("gpu_model"), gpus // nodes) if part
        )
        others = [each for each in str(resources.get("gres", "")).split(",") if each[:3] != "gpu"]
        request["gres"] = ",".join(filter(None, [gres, *others]))
    if ranks > 1:
        request |= {"mpi": "srun"} | ({"tasks_per_node": per_node} if per_node > 1 else {})
        request |= {"tasks": ranks} if per_node == 1 else {}
    return request


def batch_script(setup: Sequence[str], setup_file: Path, threads: int, command: str) -> str:
    """The script ends in `exec`, since SLURM may signal only the script's own process."""
    lines = [
        "#!/usr/bin/env bash",
        *finding_modules(setup),
        "set -e",
        # Without this, srun in 22.05 and 23.02 gives each of a user's ranks one core.
        f'export SRUN_CPUS_PER_TASK="${{SLURM_CPUS_PER_TASK:-{threads}}}"',
        *([f"source {shlex.quote(os.path.abspath(setup_file))}"] if setup else []),
        *(f"export {library}_NUM_THREADS={threads}" for library in ("OMP", "MKL", "OPENBLAS")),
        f"exec {command}",
    ]
    return "\n".join(lines) + "\n"


def container_command(resources: Resources, store: str) -> tuple[str, ...]:
    """The command prefix for `python`. A single word is an Apptainer image; more are a command."""
    words = resources.container
    if len(words) == 1 and not os.path.exists(words[0]):
        try:
            words = tuple(shlex.split(words[0]))
        except ValueError as error:
            raise LonghaulError(
                f"resources.container is neither a file nor a valid command ({error}). Correct it."
            ) from None
    if len(words) != 1:
        return words
    only_singularity = shutil.which("singularity") and not shutil.which("apptainer")
    # Bind the project, the store and longhaul itself, so the image need not have longhaul.
    folders = [os.path.realpath(path) for path in (".", store, str(Path(__file__).parents[1]))]
    return (
        "singularity" if only_singularity else "apptainer",
        "exec",
        *_gpu_options(),
        *(f"--bind={folder}" for folder in folders),
        words[0],
    )


def _gpu_options() -> list[str]:
    """SLURM may set every vendor's variable, so the node's driver says which GPUs these are."""
    if not any(f"{vendor}_VISIBLE_DEVICES" in os.environ for vendor in ("CUDA", "ROCR")):
        return []
    return ["--rocm" if AMD_DRIVER.exists() and not NVIDIA_DRIVER.exists() else "--nv"]
