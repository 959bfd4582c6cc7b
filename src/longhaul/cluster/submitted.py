"""What a command that runs as a batch job keeps from one of its starts to the next.

Each start must read the same config, and know which of its tasks have failed or been cancelled.
"""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from longhaul import durable
from longhaul.store.versions import stamp, unstamp

VERSION = 1
# Names the command's folder. Only `longhaul submit` sets it.
VARIABLE = "LONGHAUL_SUBMITTED"


@dataclass(frozen=True)
class Note:
    """How a task stands."""

    job: str | None = None
    ticket: str = ""
    done_before: int = 0
    idle: list[str] = field(default_factory=list)
    error: str | None = None


def remember(tag: str, note: Note) -> None:
    if folder := os.environ.get(VARIABLE):
        durable.write_json(Path(folder, f"task-{tag}.json"), stamp("note", VERSION) | asdict(note))


def recall(tag: str) -> Note:
    folder = os.environ.get(VARIABLE)
    return _read(Path(folder, f"task-{tag}.json")) if folder else Note()


def jobs_in(folder: Path) -> list[str]:
    return [note.job for note in map(_read, folder.glob("task-*.json")) if note.job]


def _read(path: Path) -> Note:
    record = durable.read_json(path)
    return Note(**unstamp(record, "note", VERSION, path)) if record else Note()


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
