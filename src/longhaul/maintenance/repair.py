"""Moves damaged files aside, so that the next command rebuilds them.

A task keeps its intact files, as after a purge. So a URL list fetches only the damaged pack again,
and a model is restored from its last state. No file's content is ever changed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from longhaul import durable
from longhaul.maintenance.in_use import current_usage
from longhaul.maintenance.sizes import files_in, inode_of
from longhaul.maintenance.verify import Damage, Findings, all_folders
from longhaul.preemption import Paused
from longhaul.store import gc_roots, ownership
from longhaul.store.folders import DAMAGED, LOCKS, Store, TaskFolder
from longhaul.store.lease import Lease, file_system_time_s, holder, leased
from longhaul.store.results import results_lease
from longhaul.store.versions import stamp

KIND, VERSION = "damage", 1
ASIDE_SUFFIX = ".damaged"


@dataclass
class Repaired:
    # The tasks that could not be repaired, each with the reason.
    skipped: dict[TaskFolder, str] = field(default_factory=dict)
    # The tasks that a job rebuilt while they were being verified.
    rebuilt: set[TaskFolder] = field(default_factory=set)


def repair(root: Path, state: Path, found: Findings) -> Repaired:
    """Sets damage aside.

    Files that lead to other damage go last, so a rerun after a kill finds all.
    """
    repaired = Repaired()
    for results, group in found.copies.items():
        with results_lease(results, state):
            # Rename rather than delete: the user may have edited it on purpose.
            for each in _still_there(group):
                ownership.rename_aside(each.path, ASIDE_SUFFIX)
    if not (found.damaged or found.parts):
        return repaired
    with gc_roots.roots_lease(root):
        store = Store(root)
        usage = current_usage(store, file_system_time_s(root / LOCKS))
        for folder, links in _links_in_unfinished(store, found):
            with _recording_failure(folder, store, repaired), _lease_now(folder, store):
                for link in links:
                    link.unlink(missing_ok=True)
        for each in _still_there(found.parts):
            each.path.unlink()
        for folder, group in found.damaged.items():
            if reader := usage.reader_of(folder.short_key):
                repaired.skipped[folder] = f"{reader} is reading it"
                continue
            with _recording_failure(folder, store, repaired), _lease_now(folder, store):
                if group := _still_there(group):
                    _set_aside(folder, group, root)
                else:
                    repaired.rebuilt.add(folder)
    return repaired


def _set_aside(folder: TaskFolder, group: list[Damage], root: Path) -> None:
    files = [each.path.relative_to(folder.path).as_posix() for each in group]
    durable.write_json(folder.damage_path, stamp(KIND, VERSION) | {"files": files})
    ownership.mark(root / DAMAGED / folder.stage / folder.path.name)
    for name in files:
        aside = root / DAMAGED / folder.stage / folder.path.name / name
        aside.parent.mkdir(parents=True, exist_ok=True)
        durable.rename(folder.path / name, aside)
    # Keep the receipt, since an unpinned download must match its digests when fetched again.
    if folder.receipt_path.exists():
        durable.rename(folder.receipt_path, folder.previous_receipt_path)
    durable.flush(folder.path)


def _links_in_unfinished(store: Store, found: Findings) -> Iterator[tuple[TaskFolder, list[Path]]]:
    """Finds hard links to damaged files in unfinished tasks, which would trust them on resuming."""
    groups = [found.parts, *found.damaged.values()]
    inodes = {each.inode for group in groups for each in group}
    for folder in all_folders(store):
        if folder not in found.damaged and not folder.receipt_path.exists():
            links = [Path(path) for path, s in files_in(folder.path) if inode_of(s) in inodes]
            if links:
                yield folder, links


def _lease_now(folder: TaskFolder, store: Store) -> AbstractContextManager[Lease]:
    return leased(store.lock(folder.short_key), should_stop=lambda: True)


@contextmanager
def _recording_failure(folder: TaskFolder, store: Store, repaired: Repaired) -> Iterator[None]:
    try:
        yield
    except Paused:
        repaired.skipped[folder] = (
            f"{holder(store.lock(folder.short_key)) or 'a job'} is at work on it"
        )
    except OSError as error:
        repaired.skipped[folder] = f"{error.filename} cannot be changed ({error.strerror})"


def _still_there(group: list[Damage]) -> list[Damage]:
    return [each for each in group if each.is_still_there]
