"""Check stored files against their receipts, and set damaged tasks aside to be made again."""

import argparse
from pathlib import Path

from longhaul.cli.options import counted, declare_project, open_project
from longhaul.errors import listed_faults
from longhaul.plan.asking import with_earlier
from longhaul.store.folders import DAMAGED, Store
from longhaul.upkeep.mending import ASIDE_SUFFIX, Mended, mend
from longhaul.upkeep.sizes import in_units
from longhaul.upkeep.verifying import Damage, Findings, all_folders, examine

PURGED_LISTED = 3


def declare(parser: argparse.ArgumentParser) -> None:
    declare_project(parser, "by default, the whole store")


def run(given: argparse.Namespace) -> int:
    project = open_project(given)
    store = Store(project.root)
    if given.targets:
        tasks = with_earlier(project.asked(given.targets).needed)
        folders = list(dict.fromkeys(store.folder(t.stage, t.name, t.key) for t in tasks))
        results = sorted({task.shown_in[0] for task in tasks if task.shown_in})
    else:
        folders, results = all_folders(store), project.results_folders()
    found = examine(store, folders, results, all_parts=not given.targets)
    _show_findings(found)
    if found.damaged or found.parts or found.copies:
        _show_mending(found, mend(project.root, project.state, found), project.root)
        return 1
    print("Nothing is damaged" + " of what could be read" * bool(found.unread) + ".")
    return int(bool(found.unread))


def _show_findings(found: Findings) -> None:
    tasks, files = counted(found.tasks, "task"), counted(found.files, "file")
    print(f"Read {tasks}: {files}, {in_units(found.bytes)}.")
    for folder, gone in found.purged.items():
        files = listed_faults(gone, PURGED_LISTED)
        print(f"{folder.path} lacks files, and is made again when it is needed:{files}")
    for line in found.unread:
        print(f"{line}, so it is not checked.")
    for folder, group in found.damaged.items():
        print(f"{folder.path} is damaged:{_listed(group, folder.path)}")
    if found.parts:
        print(f"Parts are damaged:{_listed(found.parts)}")
    for group in found.copies.values():
        print(f"Copies differ from their receipts:{_listed(group)}")


def _show_mending(found: Findings, mended: Mended, root: Path) -> None:
    if count := len(found.damaged.keys() - mended.left.keys() - mended.made_anew):
        print(f"Set aside {counted(count, 'task')}; the damaged files are in {root / DAMAGED}.")
    if found.copies:
        print(f"Renamed those copies to *{ASIDE_SUFFIX}.")
    for folder, cause in mended.left.items():
        print(f"Left {folder.path} as it is, since {cause}. Run this again afterwards.")
    if kept := listed_faults([str(folder.path) for folder in found.made_from_damaged]):
        print(f"These stay, though they may have been made after the damage:{kept}")
    print("Run snakemake to make again what is needed.")


def _listed(group: list[Damage], folder: Path | None = None) -> str:
    return listed_faults(
        [f"{each.path.relative_to(folder) if folder else each.path} {each.fault}" for each in group]
    )
