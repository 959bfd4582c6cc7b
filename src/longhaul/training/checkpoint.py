"""Saving a training's state, and finding it again."""

import logging
import pickle
import zipfile
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from longhaul import durable
from longhaul.store.versions import stamp, unstamp

log = logging.getLogger(__name__)

VERSION = 1


@dataclass(frozen=True)
class Checkpoints:
    folder: Path
    # The task's identity and its inputs' digests: a checkpoint resumes on those alone.
    belongs_to: Mapping[str, str]
    guard: Callable[[], None]

    @property
    def _path(self) -> Path:
        return self.folder / "checkpoint.pt"

    def save(self, state: dict[str, Any]) -> None:
        record = stamp("checkpoint", VERSION) | {"belongs_to": dict(self.belongs_to)}
        save_tensors(self._path, record | {"state": state}, self.guard)

    def adopt(self, folders: Iterable[Path]) -> None:
        """Lacking a checkpoint, take one from these folders that belongs to the same training."""
        for path in (folder / self._path.name for folder in folders):
            if not self._path.exists() and path.exists():
                stored = load_tensors(path)
                if stored and stored.get("belongs_to") == self.belongs_to:
                    durable.link_or_copy(path, self._path)

    def load(self) -> dict[str, Any] | None:
        if not self._path.exists():
            return None
        stored = load_tensors(self._path)
        if stored is None:
            log.warning("%s is damaged, so training starts again.", self._path)
            return None
        record = unstamp(stored, "checkpoint", VERSION, self._path)
        if record["belongs_to"] != self.belongs_to:
            log.warning("%s was made from other data, so training starts again.", self._path)
            return None
        return dict(record["state"])


def save_tensors(path: Path, value: Any, guard: Callable[[], None]) -> None:
    # Given a path, torch would write its temporary name into the file.
    with durable.replacing(path, guard) as aside, aside.open("wb") as stream:
        torch.save(value, stream)


def load_tensors(path: Path) -> Any:
    """What was saved, on the CPU; None if the file is damaged. It can run no code."""
    try:
        # The file is a zip with a CRC for each tensor, which torch itself does not check.
        with zipfile.ZipFile(path) as archive:
            if archive.testzip():
                return None
        return torch.load(path, map_location="cpu", weights_only=True)
    except (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, EOFError, ValueError):
        return None
