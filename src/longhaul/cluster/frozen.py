"""A command that runs as a batch job starts many times, and must read one config each time."""

import filecmp
import os
from collections.abc import Sequence
from pathlib import Path

from longhaul import durable

# Names the folder for the copies. Only `longhaul submit` sets it.
VARIABLE = "LONGHAUL_SUBMITTED"


def as_submitted(files: Sequence[str | Path]) -> Sequence[str | Path]:
    """The config files as they were at the first start. That start reads the files themselves."""
    if VARIABLE not in os.environ:
        return files
    folder = Path(os.environ[VARIABLE])
    if copies := copies_in(folder):
        return copies
    for number, file in enumerate(map(Path, files)):
        if file.is_file():
            with durable.replacing(folder / f"config-{number:03d}-{file.name}") as aside:
                aside.write_bytes(file.read_bytes())
    return files


def copies_in(folder: Path) -> list[Path]:
    return sorted(folder.glob("config-*"))


def copy_for(argument: str, folder: Path) -> str:
    """Snakemake reads each --configfile too, and would fail on one that is half edited or gone."""
    option, equals, name = argument.partition("=") if argument[:2] == "--" else ("", "", argument)
    for copy in copies_in(folder):
        is_namesake = copy.name.split("-", 2)[2] == os.path.basename(name)
        if is_namesake and os.path.isfile(name) and filecmp.cmp(name, copy, shallow=False):
            return f"{option}{equals}{copy}"
    return argument
