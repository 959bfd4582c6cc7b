"""Asks Snakemake which jobs a command would start, and SLURM whether it would take them."""

import json
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from longhaul import SNAKEFILE, slurm
from longhaul.errors import LonghaulError
from longhaul.maintenance.doctor.findings import FAILED, OK, Finding, listed

SCRIPTS = Path(SNAKEFILE).parent / "scripts"
# The values of these differ from job to job, and do not decide whether SLURM takes it.
NAMING_OPTIONS = ("--job-name", "--output", "--comment", "-D")
SNAKEMAKE_CHATTER = re.compile(
    r"^(Using .*profile|Assuming |Building DAG|host:|usage:(.*\n +\[)*).*\n", re.MULTILINE
)


@dataclass(frozen=True)
class PlannedJob:
    title: str
    stage: str
    is_remote: bool
    sbatch: list[str] | None  # the options, if longhaul's executor submits it
    refusal: str | None  # why those options could not be worked out
    setup: list[str]  # all shell lines that run before it, including a profile's and conda's
    conda_env: str | None
    container: list[str]
    gpus: int
    gpu_model: str | None
    device: str


def plan(arguments: Sequence[str], scratch: Path) -> tuple[list[PlannedJob], list[Path]]:
    """The jobs that `snakemake` would start with these arguments, and the stores they write to."""
    output = scratch / "jobs.json"
    done = subprocess.run(
        [sys.executable, "-B", "-Wignore", SCRIPTS / "list_jobs.py", output, *arguments],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    if not output.exists():
        said = SNAKEMAKE_CHATTER.sub("", done.stdout).strip().removeprefix("Error: ")
        raise LonghaulError(said or "These options start no job. Give a profile and targets.")
    found = json.loads(output.read_text("utf-8"))
    return [PlannedJob(**job) for job in found["jobs"]], list(map(Path, found["stores"]))


def check_requests(jobs: Sequence[PlannedJob], scratch: Path) -> Iterator[Finding]:
    """Try each different request once, with the options of the first job that makes it."""
    script = scratch / "job.sh"
    script.write_text("#!/usr/bin/env bash\ntrue\n")
    alike = defaultdict(list)
    for job in jobs:
        if job.sbatch or job.refusal:
            alike[job.refusal, _request(job.sbatch or [])].append(job)
    for (refusal, request), group in alike.items():
        state, titles = FAILED, listed([job.title for job in group])
        try:
            reply = refusal or slurm.will_run(*group[0].sbatch or [], str(script))
            state = FAILED if refusal else OK
        except slurm.NotInstalledError as error:
            yield Finding(FAILED, "sbatch", f"{error}. Run this on a cluster's login node.")
            return
        except slurm.CommandError as error:
            reply = str(error)
        fix = ["Check `resources` in the config, and the profile."] * (state == FAILED)
        yield Finding(state, "sbatch", "\n".join(filter(None, [titles, request, reply, *fix])))


def _request(options: Sequence[str]) -> str:
    """The options without those that only name the job and its files."""
    pairs = pairwise(["", *options])
    return shlex.join(word for before, word in pairs if {before, word}.isdisjoint(NAMING_OPTIONS))
