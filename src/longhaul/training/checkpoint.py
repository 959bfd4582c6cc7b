"""Saving a training's state, and finding it again: its own, or that of a shorter training."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.store.folders import CHECKPOINT, TaskFolder
from longhaul.store.versions import stamp, unstamp
from longhaul.training.tensors import read_sealed, write_sealed

log = logging.getLogger(__name__)

VERSION = 1
LATEST, PREVIOUS = CHECKPOINT, "checkpoint.previous.pt"
# These two outlast the work folder, but are in no receipt: results/ gets no copy of them, and
# their purge makes nothing run again.
FINAL, LINEAGE = "state.pt", "lineage.json"


class Checkpoints:
    def __init__(
        self, folder: TaskFolder, lineage: Mapping[str, str], guard: Callable[[], None]
    ) -> None:
        """Trainings of one `lineage` take the same steps, for as long as each of them lasts."""
        self._folder, self._lineage, self._guard = folder, dict(lineage), guard
        self._latest, self._previous = folder.work / LATEST, folder.work / PREVIOUS
        self._latest_is_sound = False

    def save(self, state: dict[str, Any]) -> None:
        if not self._latest_is_sound:
            durable.write_json(self._folder.path / LINEAGE, self._label, self._guard)
        record = stamp("checkpoint", VERSION) | {"lineage": self._lineage, "state": state}
        with durable.replacing(self._latest, self._guard) as aside:
            write_sealed(aside, record)
            # By a link and not a rename, so that there is no moment without a latest one.
            if self._latest_is_sound and self._latest.exists():
                self._guard()
                durable.link_or_copy(self._latest, self._previous)
        self._latest_is_sound = True

    def load(self) -> dict[str, Any] | None:
        """The newest state that is sound."""
        for path in filter(Path.exists, (self._latest, self._previous)):
            record = _read(path)
            if record and record["lineage"] == self._lineage:
                self._latest_is_sound = path == self._latest
                if path == self._previous:
                    log.warning("Training goes back to the checkpoint before the last, %s.", path)
                return dict(record["state"])
            fault = "was made from other data" if record else "is damaged"
            log.warning("%s %s, and is not used.", path, fault)
        return None

    def keep_final(self) -> None:
        """Keep the latest state when the work folder goes, for a longer training to start from."""
        self._guard()
        durable.link_or_copy(self._latest, self._folder.path / FINAL)

    def of_relatives(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The store's other states of this lineage, finished or not, by their folders' names."""
        for folder in map(TaskFolder, sorted(self._folder.path.parent.iterdir())):
            for path in (folder.path / FINAL, folder.work / LATEST, folder.work / PREVIOUS):
                # It may be another user's or a newer release's, or be deleted as it is read.
                with suppress(OSError, LonghaulError):
                    if durable.read_json(folder.path / LINEAGE) != self._label:
                        break
                    if (record := _read(path)) and record["lineage"] == self._lineage:
                        yield folder.path.name, record["state"]
                        break

    @property
    def _label(self) -> dict[str, Any]:
        return stamp("lineage", VERSION) | self._lineage


def _read(path: Path) -> dict[str, Any] | None:
    stored = read_sealed(path)
    return None if stored is None else unstamp(stored, "checkpoint", VERSION, path)
