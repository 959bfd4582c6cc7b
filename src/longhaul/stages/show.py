"""Copying tasks' outputs into a results folder. This job is no task: it has no key or receipt."""

from pathlib import Path

from longhaul.store.description import Description
from longhaul.store.folders import Store
from longhaul.store.results import Results, changing, originals


def show(description: Description) -> None:
    folder = Path(description.options["folder"])
    with changing(folder, Path(description.state)) as lease:
        store = Store(Path(description.store))
        Results(folder).show(originals(store, description.options["tasks"]), store, lease.check)
