"""Stop a submitted command. Its jobs save first."""

import argparse

from longhaul.cluster.controller import stop


def declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", nargs="?", help="as `submit` printed it; by default, all")


def run(given: argparse.Namespace) -> None:
    jobs = stop(given.id)
    print(f"Cancelled jobs {', '.join(jobs)}." if jobs else "Nothing was running.")
