"""From a task's resources to what SLURM is asked for, and to the script that it runs."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from longhaul.config.resources import SPREAD, Resources
from longhaul.errors import LonghaulError

# A job's exit code for "I have saved; run me again". It is EX_TEMPFAIL.
AGAIN = 75
# Our names for resources, and those of Snakemake and its SLURM plugin.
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
# A login node may have far more cores than a job can use, or be given.
MOST_THREADS_UNASKED = 8


def stated(resources: Resources) -> dict[str, Any]:
    """What the config states, under Snakemake's names."""
    given = resources.given | ({"sbatch": shlex.join(resources.sbatch)} if resources.sbatch else {})
    return {NAMES[name]: value for name, value in given.items() if name in NAMES and value != ()}


class Spread(NamedTuple):
    ranks: int
    nodes: int
    gpus: int

    @property
    def options(self) -> str:
        return f"--ranks {self.ranks} --nodes {self.nodes} --gpus {self.gpus}"


def spread_of(stage: str, asked: Mapping[str, Any]) -> Spread:
    """`asked` is a job's resources as Snakemake has them, with a profile's defaults for all."""
    nodes, gpus = int(asked.get("nodes") or 1), int(asked.get("gpu") or 0)
    if stage not in SPREAD:
        return Spread(1, 1, min(gpus, 1) if stage == "infer" else 0)
    return Spread(int(asked.get("tasks") or gpus or nodes), nodes, gpus)


def for_sbatch(stage: str, asked: Mapping[str, Any], cores: int) -> dict[str, Any]:
    """The resources from which the plugin makes an equal share for each node and each rank."""
    ranks, nodes, gpus = spread_of(stage, asked)
    if ranks % nodes or gpus % nodes:
        raise LonghaulError(
            f"{ranks} ranks and {gpus} GPUs cannot be spread evenly over {nodes} nodes. Check "
            "`resources` in the config, and the profile."
        )
    per_node = ranks // nodes
    replaced = ("gpu", "gpu_model", "tasks", "tasks_per_node", "mpi")
    request = {name: value for name, value in asked.items() if name not in replaced}
    threads = asked.get("cpus_per_task") or max(1, min(cores // per_node, MOST_THREADS_UNASKED))
    request |= {"nodes": nodes, "cpus_per_task": threads, "tasks_per_gpu": 0}
    if gpus:
        # --gpus would let SLURM give the nodes unequal numbers.
        gres = ":".join(
            str(part) for part in ("gpu", asked.get("gpu_model"), gpus // nodes) if part
        )
        others = [each for each in str(asked.get("gres", "")).split(",") if each[:3] != "gpu"]
        request["gres"] = ",".join(filter(None, [gres, *others]))
    if ranks > 1:
        request |= {"mpi": "srun"} | ({"tasks_per_node": per_node} if per_node > 1 else {})
        request |= {"tasks": ranks} if per_node == 1 else {}
    return request


def batch_script(setup: Sequence[str], setup_file: Path, threads: int, command: str) -> str:
    """`exec`, since SLURM may signal only the script's own process."""
    lines = [
        "#!/usr/bin/env bash",
        # The `module` command is a shell function, which only a login shell is sure to have.
        *(["type module &>/dev/null || source /etc/profile"] if _loads_modules(setup) else []),
        "set -e",
        # Without this, srun in 22.05 and 23.02 gives each of a user's ranks one core.
        f'export SRUN_CPUS_PER_TASK="${{SLURM_CPUS_PER_TASK:-{threads}}}"',
        *([f"source {shlex.quote(os.path.abspath(setup_file))}"] if setup else []),
        *(f"export {library}_NUM_THREADS={threads}" for library in ("OMP", "MKL", "OPENBLAS")),
        f"exec {command}",
    ]
    return "\n".join(lines) + "\n"


def _loads_modules(setup: Sequence[str]) -> bool:
    return any(re.search(r"(?:^|[;&|])\s*(?:module|ml)\b", line, re.MULTILINE) for line in setup)


def container_command(resources: Resources, store: str) -> tuple[str, ...]:
    """What to put before `python`. One word is an image for Apptainer; more are a command."""
    words = resources.container
    if len(words) == 1 and not os.path.exists(words[0]):
        try:
            words = tuple(shlex.split(words[0]))
        except ValueError as error:
            raise LonghaulError(
                f"resources.container is no file, nor a command ({error}). Correct it."
            ) from None
    if len(words) != 1:
        return words
    is_older = shutil.which("singularity") and not shutil.which("apptainer")
    # The project, the store, and longhaul itself, which the image need not hold.
    folders = [os.path.realpath(path) for path in (".", store, str(Path(__file__).parents[1]))]
    return (
        "singularity" if is_older else "apptainer",
        "exec",
        *(["--nv"] if "CUDA_VISIBLE_DEVICES" in os.environ else []),
        *(f"--bind={folder}" for folder in folders),
        words[0],
    )
