"""Stop a submitted command. Its jobs save first."""

import argparse

from longhaul.cluster.controller import stop


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help="as `submit` printed it; by default, all")


def run(args: argparse.Namespace) -> None:
    jobs = stop(args.id)
    print(f"Cancelled jobs {', '.join(jobs)}." if jobs else "Nothing was running.")
