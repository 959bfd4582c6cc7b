"""Moves files that a command wrote into its input folders out of them.

Such files, like an index that a tool writes next to its data, are in no key, so later stages must
not see them.
"""

import logging
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.job import Job, TaskInput
from longhaul.store.folders import TaskFolder, entries
from longhaul.store.lease import living_owner
from longhaul.store.ownership import ADDED, BESIDE_OUTPUTS, MARKER, remove_tree
from longhaul.store.versions import stamp, unstamp

log = logging.getLogger(__name__)

KIND, VERSION, RECORD = "beside-inputs", 1, "beside-inputs.json"


class AddedFiles:
    """Tracks files added to a job's inputs.

    If several jobs share an input, the last to finish moves what all of them added.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._record = job, job.folder.work / RECORD
        tasks = (each for each in job.inputs.values() if isinstance(each, TaskInput))
        self._inputs = {task.path.name: task for task in tasks}
        # The extra files in each input before the first attempt. A killed attempt may have added
        # more.
        self._before = _read(self._record)
        if self._inputs and not self._before:
            self._before = {name: sorted(_extra_files(task)) for name, task in self._inputs.items()}
            for theirs in self._records_of_running_jobs() if any(self._before.values()) else ():
                for name in theirs.keys() & self._before.keys():
                    self._before[name] = sorted({*self._before[name]} & {*theirs[name]})
            durable.write_json(self._record, stamp(KIND, VERSION) | {"inputs": self._before})

    def move_out(self) -> None:
        # Remove the record first, so that if two jobs finish together, one sees no other.
        self._record.unlink(missing_ok=True)
        added = {
            name: sorted(_extra_files(task).difference(self._before.get(name, ())))
            for name, task in self._inputs.items()
        }
        if not any(added.values()):
            return
        in_use = {name for theirs in self._records_of_running_jobs() for name in theirs}
        for name, relative in ((n, each) for n in added.keys() - in_use for each in added[n]):
            path, target = (
                self._inputs[name].path / relative,
                self._job.folder.path / ADDED / name / relative,
            )
            target.parent.mkdir(parents=True, exist_ok=True)
            remove_tree(target)
            with suppress(FileNotFoundError):
                shutil.move(path, target)
                log.info(
                    "%s was written into an input folder, and has been moved to %s.", path, target
                )

    def _records_of_running_jobs(self) -> Iterator[dict[str, Any]]:
        store = self._job.store
        for record in store.root.glob(f"*/*/work/{RECORD}"):
            if record != self._record and living_owner(
                store.lock(TaskFolder(record.parents[1]).short_key)
            ):
                yield _read(record)


def _read(record: Path) -> dict[str, Any]:
    stored = durable.read_json(record)
    return dict(unstamp(stored, KIND, VERSION, record)["inputs"]) if stored else {}


def _extra_files(task: TaskInput) -> set[str]:
    """Returns the paths in a task's folder that are neither its outputs nor longhaul's files."""
    outputs = set(map(Path, task.receipt.outputs))
    folders = {folder for output in outputs for folder in output.parents}
    found = {folder / name for folder in folders for name in entries(task.path / folder)}
    others = (path for path in found - outputs - folders if path.name != "__pycache__")
    return set(map(str, others)) - BESIDE_OUTPUTS - {MARKER}
