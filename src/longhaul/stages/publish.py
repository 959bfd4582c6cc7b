"""The job that copies tasks' outputs from the store to a results folder."""

import os
from collections.abc import Iterable
from pathlib import Path

from longhaul.errors import LonghaulError
from longhaul.report.manifest import ReportManifest
from longhaul.store import ownership
from longhaul.store.description import REPORT, Description
from longhaul.store.folders import Store
from longhaul.store.results import Results, originals, outdated_error, results_lease


def publish(description: Description) -> None:
    folder, key = Path(description.options["folder"]), description.options.get("key")
    with results_lease(folder, Path(description.state)) as lease:
        store, results = Store(Path(description.store)), Results(folder)
        results.publish(originals(store, description.options["tasks"]), store, lease.check)
    if key and key not in results.keys:
        if (receipt := store.find(key)) and store.outdates(receipt):
            raise outdated_error(receipt)
        raise LonghaulError(
            f"A result for {folder} has been purged from the store since this command began. Run "
            "the same command again."
        )


def unpublish(description: Description) -> list[Path]:
    """Delete what a job has written in results/, for --delete-all-output, and return those files.

    A last copy goes back to the store, and an edited one is renamed.
    """
    folder, state = Path(description.options["folder"]), Path(description.state)
    if not folder.exists():
        return []
    if description.stage == REPORT:
        with results_lease(folder, state, print_waiting=True) as lease:
            return ReportManifest(folder).remove(lease.check)
    return _remove(folder, description.options.get("key"), Path(description.store), state)


def published_by(description: Description) -> list[Path]:
    """The copies that `unpublish` would remove for a publish job."""
    key, results = description.options.get("key"), Results(Path(description.options["folder"]))
    return sorted(path for path, its in results.keys_by_file().items() if key in (None, its))


def clear_names(paths: Iterable[Path], results: Path, store: Path, state: Path) -> list[Path]:
    """Snakemake is about to delete whatever has these names, even if `unpublish` has left it.

    So another config's copies are removed like this one's, and a file of the user's is renamed.
    """
    deleted = []
    for path in filter(os.path.lexists, paths):
        folder = results / path.relative_to(results).parts[0]
        if folder.is_dir() and path in Results(folder).files:
            deleted += _remove(folder, None, store, state)
        ownership.keep_edited(path)
    return deleted


def _remove(folder: Path, key: str | None, store: Path, state: Path) -> list[Path]:
    with results_lease(folder, state, print_waiting=True) as lease:
        results = Results(folder)
        before = results.files
        results.remove(key, Store(store), lease.check)
    return sorted(before - results.files)
