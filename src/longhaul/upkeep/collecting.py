"""Removing what a store no longer needs.

Each thing leaves by one rename into the trash, so a kill leaves it whole or gone. Only the renames
hold up a command that starts meanwhile; the deleting does not.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.plan.asking import Source, targets_of, with_earlier
from longhaul.schema import flattened
from longhaul.store import names, ownership
from longhaul.store.folders import LOCKS, Store
from longhaul.store.lease import file_system_time_s
from longhaul.store.names import Names
from longhaul.upkeep.garbage import Wish, judge
from longhaul.upkeep.naming import all_the_way_up
from longhaul.upkeep.project import Project
from longhaul.upkeep.use import key_in

OF_THE_SHELL = re.compile(r"^environment\.|\.code\.\$|\.version$")


def wish_of(
    project: Project, targets: Sequence[str], forget: Sequence[str], *, unfinished: bool
) -> tuple[Wish, list[str]]:
    """And the faults for which some tasks stay as the config last named them."""
    only = None
    if targets:
        only = frozenset((t.stage, t.name) for t in with_earlier(project.asked(targets).needed))
    own, faults = _named_now(project)
    forgotten = frozenset(id for given in forget for id in _ids_for(given, project.root))
    return Wish(own, forgotten - {own.id}, unfinished, only), faults


def _named_now(project: Project) -> tuple[Names, list[str]]:
    tasks: list[Source] = []
    unplanned: dict[str, str] = {}
    for name, target in targets_of(project.plan).items():
        try:
            tasks += project.asked_by([target]).needed
        except LonghaulError as error:
            unplanned.setdefault(name.partition("_")[2], str(error))
    blank, asked = project.variant.blank_record(project.root), all_the_way_up(tasks)
    faults, store = [], Store(project.root)
    for title, labels in (names.read_names(project.root, blank.id) or blank).asked.items():
        fault = unplanned.get(title.partition(" ")[2].partition(".")[0])
        if fault and title not in asked:
            asked[title] = labels
            faults.append(fault)
        elif title in asked and any(
            _follows_the_shell(store, n) for n in {*labels} - {*asked[title]}
        ):
            asked[title] = sorted({*asked[title], *labels})
    return replace(blank, asked=asked), list(dict.fromkeys(faults))


def _follows_the_shell(store: Store, label: str) -> bool:
    """Whether a task's key holds a variable or a package's version, which this shell may lack."""
    receipt = store.find(key_in(label), [label.partition("/")[0]])
    return receipt is not None and any(map(OF_THE_SHELL.search, flattened(receipt.settings)))


def _ids_for(given: str, root: Path) -> list[str]:
    """A record by its id, or all of a project's configs by its folder."""
    ids = names.recorded_ids(root)
    if given in ids:
        return [given]
    records = [record for id in ids if (record := names.read_names(root, id))]
    folder = Path(os.path.realpath(given))
    if found := [r.id for r in records if r.kind == names.CONFIG and r.folder(root) == folder]:
        return found
    raise LonghaulError(
        f"--forget {given}: {root} has no record of that id, nor of a project in that folder. "
        "`longhaul gc` lists them."
    )


def take_out(root: Path, wish: Wish, shown: Sequence[Path]) -> tuple[list[Path], list[str]]:
    """Move to the trash what was shown and is still unused. Returns that, and what would not go."""
    taken, faults = [], []
    with names.naming(root) as lease:
        still = judge(root, wish, file_system_time_s(root / LOCKS)).goes
        wish.own.write(root)
        bin = ownership.new_trash_folder(root)
        for number, path in enumerate(path for path in shown if path in still):
            lease.check()
            try:
                if path.parent != bin.parent:
                    durable.rename(path, bin / f"{number}-{path.name}"[:200])
                taken.append(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                faults.append(f"{path} cannot be removed ({error.strerror})")
        return taken, faults


def empty_trash(root: Path) -> list[str]:
    """Returns the faults. Another clean-up may be deleting the same files."""
    for bin in ownership.trash_in(root):
        with suppress(OSError):
            ownership.remove_tree(bin)
    return [f"{bin} cannot be deleted whole" for bin in ownership.trash_in(root)]
