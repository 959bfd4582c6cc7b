"""Check stored files against their receipts, and set damaged tasks aside to be made again."""

import argparse
from pathlib import Path

from longhaul.cli.options import add_project_arguments, counted, open_project
from longhaul.errors import format_problems
from longhaul.maintenance.repair import ASIDE_SUFFIX, Repaired, repair
from longhaul.maintenance.sizes import format_size
from longhaul.maintenance.verify import Damage, Findings, all_folders, verify_files
from longhaul.plan.selection import with_upstream
from longhaul.store.folders import DAMAGED, Store

PURGED_LISTED = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser, "by default, the whole store")


def run(args: argparse.Namespace) -> int:
    project = open_project(args)
    store = Store(project.root)
    if args.targets:
        tasks = with_upstream(project.tasks_for(args.targets).needed)
        folders = list(dict.fromkeys(store.folder(t.stage, t.name, t.key) for t in tasks))
        results = sorted({task.publish_to[0] for task in tasks if task.publish_to})
    else:
        folders, results = all_folders(store), project.results_folders()
    found = verify_files(store, folders, results, all_parts=not args.targets)
    _show_findings(found)
    if found.damaged or found.parts or found.copies:
        _show_repairs(found, repair(project.root, project.state, found), project.root)
        return 1
    print("Nothing is damaged" + " of what could be read" * bool(found.unread) + ".")
    return int(bool(found.unread))


def _show_findings(found: Findings) -> None:
    tasks, files = counted(found.tasks, "task"), counted(found.files, "file")
    print(f"Read {tasks}: {files}, {format_size(found.bytes)}.")
    for folder, gone in found.purged.items():
        files = format_problems(gone, PURGED_LISTED)
        print(f"{folder.path} lacks files, and is made again when it is needed:{files}")
    for line in found.unread:
        print(f"{line}, so it is not checked.")
    for folder, group in found.damaged.items():
        print(f"{folder.path} is damaged:{_listed(group, folder.path)}")
    if found.parts:
        print(f"Parts are damaged:{_listed(found.parts)}")
    for group in found.copies.values():
        print(f"Copies differ from their receipts:{_listed(group)}")


def _show_repairs(found: Findings, repaired: Repaired, root: Path) -> None:
    if count := len(found.damaged.keys() - repaired.skipped.keys() - repaired.rebuilt):
        print(f"Set aside {counted(count, 'task')}; the damaged files are in {root / DAMAGED}.")
    if found.copies:
        print(f"Renamed those copies to *{ASIDE_SUFFIX}.")
    for folder, cause in repaired.skipped.items():
        print(f"Left {folder.path} as it is, since {cause}. Run this again afterwards.")
    if kept := format_problems([str(folder.path) for folder in found.made_from_damaged]):
        print(f"These are kept, but may have been made from the damaged files:{kept}")
    print("Run snakemake to rebuild what is needed.")


def _listed(group: list[Damage], folder: Path | None = None) -> str:
    return format_problems(
        [
            f"{each.path.relative_to(folder) if folder else each.path} {each.problem}"
            for each in group
        ]
    )
