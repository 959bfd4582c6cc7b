"""The `longhaul` command."""

import argparse
import sys

from longhaul import __version__
from longhaul.cluster.controller import submit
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
    given, for_snakemake = parser.parse_known_args()
    try:
        _check(for_snakemake)
        job_id, log = submit(for_snakemake, given.sbatch)
    except (LonghaulError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 1
    print(f"Submitted as job {job_id}. Its log is {log}.")
    print(f"To stop it and its jobs: scancel --name=longhaul.{log.parent.name}")
    return 0


def _check(arguments: list[str]) -> None:
    options = {argument.partition("=")[0] for argument in arguments}
    if not options & {"--profile", "--executor", "-e"}:
        raise LonghaulError("Add --profile slurm, or all the work would run in one small job.")
    if unfit := options & {"-n", "--dry-run", "--dryrun", "-U", "--until", "-d", "--directory"}:
        raise LonghaulError(f"longhaul submit cannot take {min(unfit)}. Run snakemake itself.")


if __name__ == "__main__":
    sys.exit(main())
