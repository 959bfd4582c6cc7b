"""Taking damaged bytes out of use, so that the next command makes them again.

Only the damaged files go. A task keeps its sound ones, as after a purge, so a list fetches one
pack again and a model comes back from its last state. No file's content is ever changed.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from longhaul import durable
from longhaul.pacing import Paused
from longhaul.store import names, ownership
from longhaul.store.folders import DAMAGED, LOCKS, Store, TaskFolder
from longhaul.store.lease import Lease, file_system_time_s, holder, leased
from longhaul.store.results import changing
from longhaul.store.versions import stamp
from longhaul.upkeep.sizes import files_in, inode_of
from longhaul.upkeep.use import look_at_use
from longhaul.upkeep.verifying import Damage, Findings, all_folders

KIND, VERSION = "damage", 1
ASIDE_SUFFIX = ".damaged"


@dataclass
class Mended:
    # The tasks that were left as they are, each with the reason.
    left: dict[TaskFolder, str] = field(default_factory=dict)
    # Those that a job made anew while they were being read.
    made_anew: set[TaskFolder] = field(default_factory=set)


def mend(root: Path, state: Path, found: Findings) -> Mended:
    """What leads to other damage goes last, so that a second call finds all that a kill leaves."""
    mended = Mended()
    for results, group in found.copies.items():
        with changing(results, state):
            # Kept, since its owner may have changed it on purpose.
            for each in _still_there(group):
                ownership.rename_aside(each.path, ASIDE_SUFFIX)
    if not (found.damaged or found.parts):
        return mended
    with names.naming(root):
        store = Store(root)
        use = look_at_use(store, file_system_time_s(root / LOCKS))
        for folder, links in _links_in_unfinished(store, found):
            with _noting_failure(folder, store, mended), _lease_now(folder, store):
                for link in links:
                    link.unlink(missing_ok=True)
        for each in _still_there(found.parts):
            each.path.unlink()
        for folder, group in found.damaged.items():
            if reader := use.reader_of(folder.short_key):
                mended.left[folder] = f"{reader} is reading it"
                continue
            with _noting_failure(folder, store, mended), _lease_now(folder, store):
                if group := _still_there(group):
                    _set_aside(folder, group, root)
                else:
                    mended.made_anew.add(folder)
    return mended


def _set_aside(folder: TaskFolder, group: list[Damage], root: Path) -> None:
    files = [each.path.relative_to(folder.path).as_posix() for each in group]
    durable.write_json(folder.damage_path, stamp(KIND, VERSION) | {"files": files})
    ownership.mark(root / DAMAGED / folder.stage / folder.path.name)
    for name in files:
        aside = root / DAMAGED / folder.stage / folder.path.name / name
        aside.parent.mkdir(parents=True, exist_ok=True)
        durable.rename(folder.path / name, aside)
    # A download that has no pin is held to the bytes that this names.
    if folder.receipt_path.exists():
        durable.rename(folder.receipt_path, folder.former_receipt_path)
    durable.flush(folder.path)


def _links_in_unfinished(store: Store, found: Findings) -> Iterator[tuple[TaskFolder, list[Path]]]:
    """A task that carries on trusts the files that it has."""
    groups = [found.parts, *found.damaged.values()]
    inodes = {each.inode for group in groups for each in group}
    for folder in all_folders(store):
        if folder not in found.damaged and not folder.receipt_path.exists():
            links = [Path(path) for path, s in files_in(folder.path) if inode_of(s) in inodes]
            if links:
                yield folder, links


def _lease_now(folder: TaskFolder, store: Store) -> AbstractContextManager[Lease]:
    return leased(store.lock(folder.short_key), must_stop=lambda: True)


@contextmanager
def _noting_failure(folder: TaskFolder, store: Store, mended: Mended) -> Iterator[None]:
    try:
        yield
    except Paused:
        mended.left[folder] = f"{holder(store.lock(folder.short_key)) or 'a job'} is at work on it"
    except OSError as error:
        mended.left[folder] = f"{error.filename} cannot be changed ({error.strerror})"


def _still_there(group: list[Damage]) -> list[Damage]:
    return [each for each in group if each.is_still_there]
