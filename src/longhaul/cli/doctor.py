"""Check what a Snakemake command's jobs would meet: SLURM, the store, their libraries and GPUs.

Nothing is submitted. The exit status is 1 if a check has failed, and otherwise 0.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from longhaul.cli.options import counted
from longhaul.maintenance.doctor.environment import check_environments
from longhaul.maintenance.doctor.findings import FAILED, OK, WARNING, Finding
from longhaul.maintenance.doctor.jobs import check_requests, plan
from longhaul.maintenance.doctor.store import check_shared, check_store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "longhaul doctor [--profile slurm] [TARGET ...] [SNAKEMAKE'S OPTIONS]"
    parser.set_defaults(passed_on=[])


def run(args: argparse.Namespace) -> int:
    states = Counter[str]()
    with tempfile.TemporaryDirectory() as scratch:
        for state, subject, detail in _findings(args.passed_on, Path(scratch)):
            start = f"{state:9}{subject:13}"
            print(start + detail.replace("\n", "\n" + " " * len(start)), flush=True)
            states[state] += 1
    print(f"{states[OK]} ok, {counted(states[WARNING], 'warning')}, {states[FAILED]} failed.")
    return 1 if states[FAILED] else 0


def _findings(arguments: Sequence[str], scratch: Path) -> Iterator[Finding]:
    jobs, stores = plan(arguments, scratch)
    if jobs:
        submitted = sum(job.is_remote for job in jobs)
        yield Finding(
            OK, "plan", f"{counted(len(jobs), 'task')} to run, {submitted:,} on a cluster."
        )
    else:
        yield Finding(WARNING, "plan", "No task has to run. To check them anyway, add --forceall.")
    for store in stores:
        yield from check_store(store)
    if any(job.is_remote for job in jobs):
        yield from check_shared([*stores, Path.cwd(), Path(sys.prefix)])
    yield from check_requests(jobs, scratch)
    if jobs:
        yield from check_environments(jobs, stores[0], scratch)
