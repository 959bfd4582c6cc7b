"""Garbage collection: removes what a store no longer needs.

Each item is moved to the trash by one rename, so a kill leaves it either whole or gone. A command
that starts meanwhile waits only for the renames, and not for the deletion.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.maintenance.garbage import GcRequest, plan_gc
from longhaul.maintenance.gc_roots import labels_with_upstream
from longhaul.maintenance.in_use import key_in
from longhaul.maintenance.project import Project
from longhaul.plan.selection import Source, targets_of, with_upstream
from longhaul.schema import flattened
from longhaul.store import gc_roots, ownership
from longhaul.store.folders import LOCKS, Store
from longhaul.store.gc_roots import GcRoots
from longhaul.store.lease import file_system_time_s

ENVIRONMENT_SETTINGS = re.compile(r"^environment\.|\.code\.\$|\.version$")


def make_request(
    project: Project, targets: Sequence[str], forget: Sequence[str], *, unfinished: bool
) -> tuple[GcRequest, list[str]]:
    """Returns the request, and any planning errors. Targets with errors keep their old roots."""
    only = None
    if targets:
        only = frozenset(
            (t.stage, t.name) for t in with_upstream(project.tasks_for(targets).needed)
        )
    roots, errors = _current_roots(project)
    forgotten = frozenset(id for given in forget for id in _ids_for(given, project.root))
    return GcRequest(roots, forgotten - {roots.id}, unfinished, only), errors


def _current_roots(project: Project) -> tuple[GcRoots, list[str]]:
    tasks: list[Source] = []
    unplanned: dict[str, str] = {}
    for name, target in targets_of(project.plan).items():
        try:
            tasks += project.tasks_for_targets([target]).needed
        except LonghaulError as error:
            unplanned.setdefault(name.partition("_")[2], str(error))
    blank, asked = project.config_source.blank_record(project.root), labels_with_upstream(tasks)
    errors, store = [], Store(project.root)
    for title, labels in (gc_roots.read_roots(project.root, blank.id) or blank).asked.items():
        message = unplanned.get(title.partition(" ")[2].partition(".")[0])
        if message and title not in asked:
            asked[title] = labels
            errors.append(message)
        elif title in asked and any(
            _depends_on_environment(store, n) for n in {*labels} - {*asked[title]}
        ):
            asked[title] = sorted({*asked[title], *labels})
    return replace(blank, asked=asked), list(dict.fromkeys(errors))


def _depends_on_environment(store: Store, label: str) -> bool:
    """Returns whether a key includes a variable or package version, which may differ in this
    shell."""
    receipt = store.find(key_in(label), [label.partition("/")[0]])
    return receipt is not None and any(
        map(ENVIRONMENT_SETTINGS.search, flattened(receipt.settings))
    )


def _ids_for(given: str, root: Path) -> list[str]:
    """Resolves --forget: a record's id, or a project's folder for all its configs' records."""
    ids = gc_roots.recorded_ids(root)
    if given in ids:
        return [given]
    records = [record for id in ids if (record := gc_roots.read_roots(root, id))]
    folder = Path(os.path.realpath(given))
    if found := [r.id for r in records if r.kind == gc_roots.CONFIG and r.folder(root) == folder]:
        return found
    raise LonghaulError(
        f"--forget {given}: {root} has no record of that id, nor of a project in that folder. "
        "`longhaul gc` lists them."
    )


def move_to_trash(
    root: Path, request: GcRequest, listed: Sequence[Path]
) -> tuple[list[Path], list[str]]:
    """Moves the listed paths that are still unused to the trash. Returns them, and any errors."""
    moved, errors = [], []
    with gc_roots.roots_lease(root) as lease:
        still = plan_gc(root, request, file_system_time_s(root / LOCKS)).remove
        request.roots.write(root)
        trash = ownership.new_trash_folder(root)
        for number, path in enumerate(path for path in listed if path in still):
            lease.check()
            try:
                if path.parent != trash.parent:
                    durable.rename(path, trash / f"{number}-{path.name}"[:200])
                moved.append(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                errors.append(f"{path} cannot be removed ({error.strerror})")
        return moved, errors


def empty_trash(root: Path) -> list[str]:
    """Deletes the trash, and returns any errors. Another gc may be deleting the same files."""
    for trash in ownership.trash_in(root):
        with suppress(OSError):
            ownership.remove_tree(trash)
    return [f"{trash} cannot be fully deleted" for trash in ownership.trash_in(root)]
