"""Copying tasks' outputs into a results folder. This job is no task: it has no key or receipt."""

from pathlib import Path

from longhaul.store.description import Description
from longhaul.store.folders import Store
from longhaul.store.results import Results, changing


def show(description: Description) -> None:
    folder = Path(description.options["folder"])
    with changing(folder, Path(description.state)) as lease:
        store = Store(Path(description.store))
        tasks = {
            (task["place"], task["key"]): store.folder(task["stage"], task["name"], task["key"])
            for task in description.options["tasks"]
        }
        Results(folder).show(tasks, lease.check)
