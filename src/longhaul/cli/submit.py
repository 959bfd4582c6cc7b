"""Download here, then run the rest of a Snakemake command as a batch job that requeues itself."""

import argparse
import re

from longhaul.cluster.controller import submit
from longhaul.errors import LonghaulError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "longhaul submit [--sbatch=OPTION] --profile slurm TARGET [SNAKEMAKE'S OPTIONS]"
    parser.add_argument(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="for Snakemake's own job, as in --sbatch=--partition=long; may be repeated",
    )
    parser.set_defaults(passed_on=[])


def run(args: argparse.Namespace) -> None:
    _check(args.passed_on, args.sbatch)
    job_id, log = submit(args.passed_on, args.sbatch)
    print(f"Submitted as job {job_id}. Its log is {log}.")
    print(f"To stop it and its jobs: longhaul stop {log.parent.name}")


def _check(arguments: list[str], sbatch_options: list[str]) -> None:
    for option in sbatch_options:
        # sbatch would take a bare word for the script to run.
        if not option.startswith("-") or " " in option.partition("=")[0]:
            raise LonghaulError(f"--sbatch has `{option}`. Write each as --sbatch=--name=value.")
    where = re.search(r"(?:^| )(?:--profile|--executor|-e)[ =](\S+)", " ".join(arguments))
    if not where or where[1].rstrip("/").endswith("local"):
        raise LonghaulError("Add --profile slurm, or all the work would run in one small job.")
    for option in (argument.partition("=")[0] for argument in arguments):
        if re.fullmatch(r"--force(run|all)?|-(?=.*[fFR])[a-zA-Z]+", option):
            raise LonghaulError(
                f"longhaul submit cannot take {option}, since each of its allocations would force "
                "the work again. Run snakemake itself."
            )
        if re.fullmatch(r"--dry-?run|--until|--directory|-(?=.*[nUd])[a-zA-Z]+", option):
            raise LonghaulError(f"longhaul submit cannot take {option}. Run snakemake itself.")
