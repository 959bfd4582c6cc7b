"""The `longhaul` command."""

import argparse
import re
import sys

from longhaul import __version__
from longhaul.cluster.controller import stop, submit
from longhaul.errors import LonghaulError


def main() -> int:
    parser = argparse.ArgumentParser(prog="longhaul", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    submitting = commands.add_parser(
        "submit",
        allow_abbrev=False,
        usage="longhaul submit [--sbatch=OPTION] --profile slurm TARGET [SNAKEMAKE'S OPTIONS]",
        help="run a Snakemake command as a batch job, so that you can log out",
        description="Download on this node, then run the rest of a Snakemake command as a batch "
        "job that outlasts its allocations.",
    )
    submitting.add_argument(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="for Snakemake's own job, as in --sbatch=--partition=long; may be repeated",
    )
    stopping = commands.add_parser("stop", help="stop what was submitted; its jobs save first")
    stopping.add_argument("id", nargs="?", help="as `submit` printed it; by default, all")
    given, for_snakemake = parser.parse_known_args()
    try:
        if given.command == "stop":
            jobs = stop(parser.parse_args().id)
            print(f"Cancelled jobs {', '.join(jobs)}." if jobs else "Nothing was running.")
        else:
            _check(for_snakemake)
            job_id, log = submit(for_snakemake, given.sbatch)
            print(f"Submitted as job {job_id}. Its log is {log}.")
            print(f"To stop it and its jobs: longhaul stop {log.parent.name}")
    except (LonghaulError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1
    return 0


def _check(arguments: list[str]) -> None:
    where = re.search(r"(?:^| )(?:--profile|--executor|-e)[ =](\S+)", " ".join(arguments))
    if not where or where[1].rstrip("/").endswith("local"):
        raise LonghaulError("Add --profile slurm, or all the work would run in one small job.")
    for option in (argument.partition("=")[0] for argument in arguments):
        if re.fullmatch(r"--dry-?run|--until|--directory|-[a-zA-Z]*[nUd][a-zA-Z]*", option):
            raise LonghaulError(f"longhaul submit cannot take {option}. Run snakemake itself.")


if __name__ == "__main__":
    sys.exit(main())
