"""Compare the finished experiments: the settings that differ, the metrics and the time."""

import argparse
import sys

from longhaul.cli.options import add_project_arguments, open_project
from longhaul.compare import current_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser)
    parser.add_argument("--csv", action="store_true", help="print CSV, with unrounded numbers")
    parser.add_argument(
        "--each", action="store_true", help="a row for each seed and fold, in place of their mean"
    )


def run(args: argparse.Namespace) -> None:
    table = current_table(open_project(args), args.targets, each=args.each)
    sys.stdout.write(table.as_csv() if args.csv else table.as_text())
