"""What a command leaves beside its inputs is in no key, so no later stage may find it there."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.stages.job import Job, TaskInput
from longhaul.store.folders import TaskFolder, entries
from longhaul.store.lease import living_owner
from longhaul.store.ownership import ADDED, BESIDE_OUTPUTS, MARKER, remove_tree
from longhaul.store.versions import stamp, unstamp

log = logging.getLogger(__name__)

KIND, VERSION, NOTE = "beside-inputs", 1, "beside-inputs.json"


class Additions:
    """Of stages that read one input at once, the last to end takes away what all have left."""

    def __init__(self, job: Job) -> None:
        self._job, self._note = job, job.folder.work / NOTE
        tasks = (each for each in job.inputs.values() if isinstance(each, TaskInput))
        self._inputs = {task.path.name: task for task in tasks}
        # By input, what lay there before. An attempt that was killed may have added to it.
        self._before = _read(self._note)
        if self._inputs and not self._before:
            self._before = {name: sorted(_beside(task)) for name, task in self._inputs.items()}
            for theirs in self._of_running_jobs() if any(self._before.values()) else ():
                for name in theirs.keys() & self._before.keys():
                    self._before[name] = sorted({*self._before[name]} & {*theirs[name]})
            durable.write_json(self._note, stamp(KIND, VERSION) | {"inputs": self._before})

    def take_away(self) -> None:
        # First, so that of two jobs that end together, one finds itself alone.
        self._note.unlink(missing_ok=True)
        added = {
            name: sorted(_beside(task).difference(self._before.get(name, ())))
            for name, task in self._inputs.items()
        }
        if not any(added.values()):
            return
        in_use = {name for theirs in self._of_running_jobs() for name in theirs}
        for name, within in ((n, each) for n in added.keys() - in_use for each in added[n]):
            path, kept = (
                self._inputs[name].path / within,
                self._job.folder.path / ADDED / name / within,
            )
            kept.parent.mkdir(parents=True, exist_ok=True)
            remove_tree(kept)
            with suppress(FileNotFoundError):
                shutil.move(path, kept)
                log.info("%s was left among its inputs, and is now %s.", path, kept)

    def _of_running_jobs(self) -> Iterator[dict[str, Any]]:
        store = self._job.store
        for note in store.root.glob(f"*/*/work/{NOTE}"):
            if note != self._note and living_owner(
                store.lock(TaskFolder(note.parents[1]).short_key)
            ):
                yield _read(note)


def _read(note: Path) -> dict[str, Any]:
    stored = durable.read_json(note)
    return dict(unstamp(stored, KIND, VERSION, note)["inputs"]) if stored else {}


def _beside(task: TaskInput) -> set[str]:
    """All among its outputs that is none, and none of ours."""
    outputs = set(map(Path, task.receipt.outputs))
    folders = {folder for output in outputs for folder in output.parents}
    found = {folder / name for folder in folders for name in entries(task.path / folder)}
    others = (path for path in found - outputs - folders if path.name != "__pycache__")
    return set(map(str, others)) - BESIDE_OUTPUTS - {MARKER}
