"""The state that `longhaul submit` keeps between the allocations in which Snakemake runs.

Each restart must read the same config, and know which tasks have failed or been cancelled.
"""

import filecmp
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from longhaul import durable
from longhaul.store.versions import stamp, unstamp

VERSION = 1
# The environment variable that holds the command's folder. Only `longhaul submit` sets it.
VARIABLE = "LONGHAUL_SUBMITTED"


@dataclass(frozen=True)
class TaskState:
    """A task's SLURM job, its progress, and its error if it has failed."""

    job: str | None = None
    description: str = ""  # the path of the job's description
    done_before: int = 0  # units of work saved before this job
    idle: list[str] = field(default_factory=list)  # why each recent job ended without progress
    error: str | None = None


def save_state(tag: str, state: TaskState) -> None:
    if folder := os.environ.get(VARIABLE):
        durable.write_json(Path(folder, f"task-{tag}.json"), stamp("note", VERSION) | asdict(state))


def load_state(tag: str) -> TaskState:
    folder = os.environ.get(VARIABLE)
    return _read(Path(folder, f"task-{tag}.json")) if folder else TaskState()


def jobs_in(folder: Path) -> list[str]:
    return [state.job for state in map(_read, folder.glob("task-*.json")) if state.job]


def _read(path: Path) -> TaskState:
    record = durable.read_json(path)
    return TaskState(**unstamp(record, "note", VERSION, path)) if record else TaskState()


def as_submitted(files: Sequence[str | Path]) -> Sequence[str | Path]:
    """Return the config files to read: the originals at the first start, then their copies."""
    if VARIABLE not in os.environ:
        return files
    folder = Path(os.environ[VARIABLE])
    if copies := config_copies(folder):
        return copies
    for number, file in enumerate(map(Path, files)):
        if file.is_file():
            with durable.replacing(folder / f"config-{number:03d}-{file.name}") as temporary:
                temporary.write_bytes(file.read_bytes())
    return files


def config_copies(folder: Path) -> list[Path]:
    return sorted(folder.glob("config-*"))


def with_config_copy(argument: str, folder: Path) -> str:
    """If the argument names a config file, point it at the file's copy.

    Snakemake reads each --configfile too, and would fail on one that is half edited or deleted.
    """
    option, equals, name = argument.partition("=") if argument[:2] == "--" else ("", "", argument)
    for copy in config_copies(folder):
        has_same_name = copy.name.split("-", 2)[2] == os.path.basename(name)
        if has_same_name and os.path.isfile(name) and filecmp.cmp(name, copy, shallow=False):
            return f"{option}{equals}{copy}"
    return argument
