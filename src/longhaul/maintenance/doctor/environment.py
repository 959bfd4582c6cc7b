"""Starts Python on this machine as each job would, and judges its libraries and GPUs."""

import json
import os
import shlex
import subprocess
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

import longhaul
from longhaul import registry
from longhaul.cluster import setup
from longhaul.cluster.request import batch_script, container_command
from longhaul.config.resources import Resources
from longhaul.maintenance.doctor.findings import FAILED, OK, WARNING, Finding, listed
from longhaul.maintenance.doctor.jobs import SCRIPTS, PlannedJob
from longhaul.maintenance.doctor.probe import PREFIX
from longhaul.store.logs import LINES
from longhaul.store.redaction import without_secrets

TIMEOUT_S = 300
# Only Snakemake's own process and this command import these.
NOT_FOR_JOBS = ("snakemake", "packaging")
# Models that are still common on clusters, and that recent builds of torch have no kernels for.
OLD_GPUS = {"p100": "sm_60", "v100": "sm_70"}
BUILDS = "installing.md, under GPUs, lists the builds of torch"


def check_environments(jobs: Sequence[PlannedJob], store: Path, scratch: Path) -> Iterator[Finding]:
    alike = defaultdict(list)
    for job in jobs:
        # Without shell lines, it makes no difference who starts the job.
        is_batch = bool(job.setup and job.sbatch)
        entered = tuple(job.container), bool(job.container) and _is_shell_stage(job)
        alike[tuple(job.setup), is_batch, entered].append(job)
    for group in alike.values():
        yield from _check(group, store, scratch)


def _check(jobs: Sequence[PlannedJob], store: Path, scratch: Path) -> Iterator[Finding]:
    first, titles = jobs[0], listed([job.title for job in jobs])
    if first.conda_env and not os.path.isdir(first.conda_env):
        detail = "Its conda environment is not built yet. Run snakemake --conda-create-envs-only."
        yield Finding(WARNING, "environment", f"{titles}\n{detail}")
        return
    required = _requirements()
    on_gpu = [
        job for job in jobs if _demands_gpu(job) or (job.device == "auto" and not job.is_remote)
    ]
    request = {
        "packages": [each.name for each in required],
        "modules": sorted({registry.stage(job.stage).run.partition(":")[0] for job in jobs}),
        "gpu": bool(on_gpu),
    }
    report = _probe(first, request, store, scratch)
    versions = report.get("versions", {})
    if missing := [str(each) for each in required if versions and each.name not in versions]:
        report["error"] = f"{report['python']} lacks {', '.join(missing)}. Install them there."
    if "error" in report:
        yield Finding(FAILED, "environment", f"{titles}\n{without_secrets(report['error'])}")
        return
    untested = [
        f"{each.name} is {versions[each.name]}, and longhaul is tested with {each.specifier}."
        for each in required
        if not each.specifier.contains(versions[each.name], prereleases=True)
    ]
    detail = "\n".join([titles, f"{report['python']} has the libraries.", *untested])
    yield Finding(WARNING if untested else OK, "environment", detail)
    verdicts = defaultdict(list)
    for job in on_gpu:
        state, detail = judge_gpus(job, report["gpu"])
        if state == FAILED and _is_shell_stage(job):
            state, detail = WARNING, f"{detail}\nA command that does not use this torch may work."
        verdicts[state, detail].append(job.title)
    for (state, detail), names in verdicts.items():
        yield Finding(state, "GPU", f"{listed(names)}\n{detail}")


def judge_gpus(job: PlannedJob, found: dict[str, Any]) -> tuple[str, str]:
    """`found` is the probe's report. A login node need not have the GPUs that a job will get."""
    names, fault = found["names"], found["fault"]
    if fault and not _demands_gpu(job):
        return OK, f"It asks for no GPU, and runs on the CPU: {fault}."
    if not found["is_built"]:
        return FAILED, f"It asks for a GPU, and none can be used: {fault}."
    for model, architecture in OLD_GPUS.items():
        if model in (job.gpu_model or "").lower() and architecture not in found["architectures"]:
            return FAILED, f"torch {found['torch']} cannot run on a {model.upper()}. {BUILDS}."
    if fault and job.is_remote and not found["is_allocated"]:
        return WARNING, (
            f"torch {found['torch']} is built for GPUs. This node has none: {fault}.\n"
            "To try a compute node's driver, run this command under srun --gpus=1."
        )
    if fault:
        return FAILED, f"It asks for a GPU, and none can be used: {fault}."
    seen = ", ".join(f"{count} × {name}" for name, count in Counter(names).items())
    if not job.is_remote and len(names) < job.gpus:
        return FAILED, f"It asks for {job.gpus} GPUs, and this machine has {seen}."
    return OK, f"torch {found['torch']} works on this node's {seen}."


def _is_shell_stage(job: PlannedJob) -> bool:
    return registry.stage(job.stage).launches_itself


def _demands_gpu(job: PlannedJob) -> bool:
    return bool(job.gpus) or job.device == "cuda"


def _requirements() -> list[Requirement]:
    every = map(Requirement, metadata.requires("longhaul") or ())
    return [each for each in every if not (each.marker or each.name.startswith(NOT_FOR_JOBS))]


def _probe(job: PlannedJob, request: dict[str, Any], store: Path, scratch: Path) -> dict[str, Any]:
    # A bind of a store that is yet to be made would fail.
    bound = str(store) if store.is_dir() else "."
    container = container_command(Resources(container=tuple(job.container)), bound)
    before = job.setup
    if container and _is_shell_stage(job):  # Only its command runs in there, and needs only bash.
        before, container = [*before, shlex.join([*container, "bash", "-c", "true"])], ()
    python = [*container, "python"] if container or job.conda_env else [sys.executable]
    package = str(Path(longhaul.__file__).parent)
    command = shlex.join([*python, "-B", str(SCRIPTS / "probe.py"), package, json.dumps(request)])
    lines = scratch / "setup"
    setup.write_lines(before, lines)
    if job.sbatch:
        script = batch_script(before, lines, 1, command)
    else:
        script = "\n".join([*setup.sourcing(before, lines), f"exec {command}"])
    # A file and not a pipe, which a daemon that the lines have started would hold open.
    with (scratch / "output").open("w+", encoding="utf-8", errors="replace") as output:
        try:
            code = subprocess.run(
                ["bash", "-c", script],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                timeout=TIMEOUT_S,
            ).returncode
            ending = f"stopped with exit code {code}"
        except subprocess.TimeoutExpired:
            ending = f"took more than {TIMEOUT_S} s"
        output.seek(0)
        _, prefix, report = output.read().rpartition(PREFIX)
    if prefix:
        return dict(json.loads(report.partition("\n")[0]))
    last = report.replace(f"{lines}: ", "setup: ").splitlines()[-LINES:]
    fix = "Check resources.setup, resources.container and the profile's precommand"
    return {"error": "\n".join([f"Starting Python {ending}. {fix}.", *last])}
