"""The arguments that commands share with Snakemake."""

import argparse
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from longhaul.errors import LonghaulError
from longhaul.maintenance.gc_roots import ConfigSource
from longhaul.maintenance.project import Project


def add_project_arguments(
    parser: argparse.ArgumentParser, targets: str = "by default, `all`"
) -> None:
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=targets)
    parser.add_argument(
        "--configfile",
        nargs="+",
        default=[],
        metavar="FILE",
        help="merged into config/config.yaml, in order",
    )
    parser.add_argument(
        "--config", nargs="*", default=[], metavar="KEY=VALUE", help="overrides the config files"
    )


def open_project(args: argparse.Namespace) -> Project:
    for file in args.configfile[1:]:
        if re.fullmatch(r"[\w-]+", file) and not Path(file).exists():
            raise LonghaulError(
                f"{file} is not a file. If it is a target, put it before --configfile."
            )
    return Project(ConfigSource(args.configfile, overrides_in(args.config)))


def overrides_in(entries: Sequence[str]) -> dict[str, Any]:
    """Parses --config as Snakemake does: each value is YAML, in which every scalar is a string."""
    overrides: dict[str, Any] = {}
    for entry in entries:
        key, equals, text = entry.partition("=")
        if not equals:
            raise LonghaulError(f"--config {entry} is not KEY=VALUE. Put targets before --config.")
        value: Any = text.strip("'\"")
        try:
            # A bad escape such as \U99999999 raises ValueError or OverflowError, not YAMLError.
            with suppress(yaml.YAMLError, ValueError, OverflowError):
                value = yaml.load(value, yaml.BaseLoader)
            overrides = _merged(overrides, {key: value})
        except RecursionError:
            raise LonghaulError(f"--config {key} is nested too deeply. Correct it.") from None
    return overrides


def _merged(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return base if over == {} and base is not None else over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
