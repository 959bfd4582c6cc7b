"""A job's description, frozen before the job is submitted. A job reads nothing else."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.store.faults import writing_in
from longhaul.store.versions import stamp, unstamp

VERSION = 1
# A job that meets a fault leaves its message beside its description, with this ending.
FAULT_SUFFIX = ".fault"


@dataclass(frozen=True)
class Description:
    store: str
    state: str  # the project's own folder for remembered digests and locks
    stage: str
    name: str
    stage_version: int = 0
    scope: str = ""  # with the stage, it decides the version
    key: str = ""
    identity: str = ""
    settings: dict[str, Any] = field(default_factory=dict)  # in the key
    # Role → its identity, and a task's stage, name and key or a local file's path and sha256.
    inputs: dict[str, dict[str, str]] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)  # not in the key: mirrors, intervals
    schedule: dict[str, Any] = field(default_factory=dict)  # its resources and environment
    code: list[str] = field(default_factory=list)  # the digests of the copies that it runs from
    # A results folder, and a place in it, from which purged outputs can be brought back.
    copies: tuple[str, str] | None = None


def download_note(state: Path, key: str) -> Path:
    """Where a project notes what a download has brought."""
    return state / "downloads" / f"{key[:32]}.json"


def freeze(path: Path, description: Description) -> None:
    with writing_in(path.parent):
        # An address may hold a password, so the folder is its owner's alone.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        durable.write_json(path, stamp("job", VERSION) | asdict(description))


def thaw(path: Path) -> Description:
    record = durable.read_json(path)
    if record is None:
        raise LonghaulError(f"{path}, which describes this job, is gone. Run snakemake again.")
    return Description(**unstamp(record, "job", VERSION, path))
