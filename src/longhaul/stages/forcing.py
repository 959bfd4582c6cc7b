"""Running a finished task again, for --forcerun, so that its old outputs serve until the end.

The job works in an empty store inside the task's work folder. There it finds no checkpoints, parts
or downloads to reuse but its own, so it repeats all the work and can still resume after a kill.
"""

from contextlib import suppress
from pathlib import Path

from longhaul import durable
from longhaul.store.folders import SUPERSEDED, Store, TaskFolder
from longhaul.store.superseding import supersede


def scratch_folder(folder: TaskFolder) -> TaskFolder:
    root = folder.work / "forced"
    return TaskFolder(root / folder.stage / folder.path.name, Store(root))


def replace_with_scratch(folder: TaskFolder, store: Store) -> None:
    """If a forced run is whole, put it in the task's place. The caller holds the task's lease.

    That takes three renames. After a kill between them, the task's next job does the rest.
    """
    scratch, waiting = scratch_folder(folder), _staging_path(folder, store)
    if scratch.receipt_path.exists() and not waiting.exists():
        with suppress(FileNotFoundError):
            durable.link_or_copy(folder.log, scratch.log)
        waiting.parent.mkdir(parents=True, exist_ok=True)
        durable.rename(scratch.path, waiting)
    if receipt := TaskFolder(waiting).receipt():
        if folder.path.exists():
            supersede(folder, folder.receipt() or receipt, store)
        folder.path.parent.mkdir(exist_ok=True)
        durable.rename(waiting, folder.path)
        durable.flush(folder.path.parent)


def _staging_path(folder: TaskFolder, store: Store) -> Path:
    return store.root / SUPERSEDED / folder.stage / f"{folder.path.name}.new"
