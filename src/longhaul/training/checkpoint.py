"""Saves and loads checkpoints, and finds a shorter run's checkpoint to continue from."""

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

VERSION, LINEAGE_VERSION = 2, 1
LATEST, PREVIOUS = CHECKPOINT, "checkpoint.previous.pt"
# These two are kept when the work folder is deleted. They are not in the receipt, so results/ gets
# no copy of them, and deleting them reruns nothing.
FINAL, LINEAGE = "state.pt", "lineage.json"


class Checkpoints:
    def __init__(
        self,
        folder: TaskFolder,
        lineage: Mapping[str, str],
        guard: Callable[[], None],
        *,
        skip_distributed_v1: bool = False,
    ) -> None:
        """Runs with the same `lineage` take the same steps, and differ only in when they stop.

        Up to format 1, each rank computed a user's loss on its own samples alone. With
        `skip_distributed_v1`, such a run is not continued.
        """
        self._skip_distributed_v1 = skip_distributed_v1
        self._folder, self._lineage, self._guard = folder, dict(lineage), guard
        self._latest, self._previous = folder.work / LATEST, folder.work / PREVIOUS
        self._latest_is_intact = False

    def save(self, state: dict[str, Any]) -> None:
        if not self._latest_is_intact:
            durable.write_json(self._folder.path / LINEAGE, self._label, self._guard)
        record = stamp("checkpoint", VERSION) | {"lineage": self._lineage, "state": state}
        with durable.replacing(self._latest, self._guard) as aside:
            write_sealed(aside, record)
            # By a link and not a rename, so that there is no moment without a latest one.
            if self._latest_is_intact and self._latest.exists():
                self._guard()
                durable.link_or_copy(self._latest, self._previous)
        self._latest_is_intact = True

    def load(self) -> dict[str, Any] | None:
        """The newest checkpoint that is intact and belongs to this run."""
        for path in filter(Path.exists, (self._latest, self._previous)):
            record = _read(path)
            if record and record["lineage"] == self._lineage:
                self._latest_is_intact = path == self._latest
                if path == self._previous:
                    log.warning("Training goes back to the checkpoint before the last, %s.", path)
                return dict(record["state"])
            fault = "was made from other data" if record else "is damaged"
            log.warning("%s %s, and is not used.", path, fault)
        return None

    def keep_final(self) -> None:
        """Keeps the latest checkpoint outside the work folder, for a longer run to continue."""
        self._guard()
        durable.link_or_copy(self._latest, self._folder.path / FINAL)

    def of_related_runs(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the folder's name and the state of each run of this lineage, finished or not."""
        for folder in map(TaskFolder, sorted(self._folder.path.parent.iterdir())):
            for path in (folder.path / FINAL, folder.work / LATEST, folder.work / PREVIOUS):
                # It may be another user's or a newer release's, or be deleted as it is read.
                with suppress(OSError, LonghaulError):
                    if durable.read_json(folder.path / LINEAGE) != self._label:
                        break
                    if (record := _read(path)) and record["lineage"] == self._lineage:
                        is_distributed = record["state"]["standing"]["rank_counts"] != [1]
                        if not (self._skip_distributed_v1 and record["is_v1"] and is_distributed):
                            yield folder.path.name, record["state"]
                        break

    @property
    def _label(self) -> dict[str, Any]:
        return stamp("lineage", LINEAGE_VERSION) | self._lineage


def _read(path: Path) -> dict[str, Any] | None:
    stored = read_sealed(path)
    if stored is None:
        return None
    record = unstamp(stored, "checkpoint", VERSION, path)
    if is_v1 := stored["format_version"] == 1:
        state = record["state"]
        state |= {"optimizers": [state.pop("optimiser")], "schedulers": [None], "buffers": {}}
        state |= {"ema": None, "metrics": {}}
        state["standing"]["elapsed_s"] = sum(row["seconds"] for row in state["standing"]["history"])
    return record | {"is_v1": is_v1}
