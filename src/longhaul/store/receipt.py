"""A receipt is the only proof that a task is done."""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.schema import checksum
from longhaul.store.versions import stamp, unstamp

RECEIPT = "receipt.json"
VERSION = 1
# This output holds timings, so it differs even when a training is repeated bit for bit.
TIMED = ("train", "history.csv")
# In a job's options and a receipt's `run`, if an operation had no deterministic kernel.
NONDETERMINISTIC = "nondeterministic"


@dataclass(frozen=True)
class Receipt:
    stage: str
    stage_version: int
    name: str
    key: str
    identity: str  # the key without the settings that only affect the file layout
    settings: dict[str, Any]
    inputs: dict[str, dict[str, Any]]  # role → its key, identity, files' digest, and sources
    outputs: dict[str, dict[str, Any]]  # path in the task's folder → its size and sha256
    facts: dict[str, Any]  # what the stage measured or found, for later stages
    run: dict[str, Any]  # what ran where, and for how long

    @property
    def digest(self) -> str:
        """One checksum for the outputs' bytes."""
        return checksum({n: each for n, each in self.outputs.items() if (self.stage, n) != TIMED})

    def missing(self, folder: Path) -> list[str]:
        """Returns the outputs that are not in `folder` at their recorded sizes."""
        return [
            name
            for name, output in self.outputs.items()
            if not durable.has_size(folder / name, output["size"])
        ]


def read_receipt(path: Path) -> Receipt | None:
    """Returns None if the receipt is missing or damaged."""
    record = durable.read_json(path)
    try:
        return None if record is None else Receipt(**unstamp(record, "receipt", VERSION, path))
    except (KeyError, TypeError):
        return None


def write_receipt(path: Path, receipt: Receipt, guard: Callable[[], None]) -> None:
    durable.write_json(path, stamp("receipt", VERSION) | asdict(receipt), guard)
