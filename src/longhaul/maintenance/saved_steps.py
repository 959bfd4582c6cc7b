"""Reads the step count from a training checkpoint, without importing torch.

The record of attempts is written after the checkpoint, and less often, so it can lag after a kill.
"""

import pickle
import zipfile
from contextlib import suppress
from typing import Any

from longhaul.store.folders import CHECKPOINT, TaskFolder


class _WithoutTensors(pickle.Unpickler):
    """Unpickles a checkpoint without importing or running anything that it refers to."""

    def find_class(self, module: str, name: str) -> Any:
        return _Anything

    def persistent_load(self, _: Any) -> None:
        return None


class _Anything(dict[Any, Any]):
    def __init__(self, *_: Any) -> None:
        super().__init__()


def saved_steps(folder: TaskFolder) -> int | None:
    """Returns None if there is no readable checkpoint."""
    with suppress(Exception), zipfile.ZipFile(folder.work / CHECKPOINT) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        with archive.open(name) as stream:
            return int(_WithoutTensors(stream).load()["state"]["standing"]["done"])
    return None
