"""List what in the store no project, command or job references, and remove it if you agree."""

import argparse
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from longhaul.cli.options import add_project_arguments, counted, open_project
from longhaul.errors import LonghaulError, format_problems
from longhaul.maintenance.garbage import THIS_CONFIG, UNFINISHED, UNREFERENCED, GcPlan, plan_gc
from longhaul.maintenance.gc import empty_trash, make_request, move_to_trash
from longhaul.maintenance.sizes import disk_usage, format_size, sizes_freed
from longhaul.store.folders import LABEL
from longhaul.store.ownership import trash_in

MAX_TASKS_LISTED = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser, "remove only earlier versions of these targets' tasks")
    parser.add_argument("--yes", "-y", action="store_true", help="remove without asking")
    parser.add_argument(
        "--unfinished",
        action="store_true",
        help="also remove the checkpoints and partial files of unreferenced tasks",
    )
    parser.add_argument(
        "--forget",
        action="append",
        default=[],
        metavar="ID",
        help="drop a GC root by its listed id, or a project's by its folder; may be repeated",
    )


def run(args: argparse.Namespace) -> None:
    project = open_project(args)
    root = project.root
    request, errors = make_request(project, args.targets, args.forget, unfinished=args.unfinished)
    for error in errors:
        print(f"Warning: {error} Until then, its earlier tasks are kept.", file=sys.stderr)
    plan = plan_gc(root, request, time.time())
    freed = sizes_freed(list(plan.remove))
    _show_kept(root, plan, freed)
    if not plan.remove:
        print("There is nothing to remove.")
        return
    _show_garbage(plan, freed)
    if not (args.yes or _confirm()):
        return
    removed, errors = move_to_trash(root, request, list(plan.remove))
    size = sum(sizes_freed(trash_in(root)).values())
    undeleted = empty_trash(root)
    if spared := [
        path for path in plan.remove.keys() - set(removed) if not errors and path.exists()
    ]:
        print(f"Kept {counted(len(spared), 'item')} that came into use meanwhile.")
    if not undeleted:
        print(f"Freed {format_size(size)}.")
    if errors or undeleted:
        problems = format_problems(errors + undeleted)
        raise LonghaulError(f"Some items could not be removed. Ask their owner:{problems}")


def _show_kept(root: Path, plan: GcPlan, freed: Mapping[Path, int]) -> None:
    # List this config first, so that each later line shows only the space that its owner adds.
    order = sorted(plan.keep, key=lambda path: plan.keep[path] != THIS_CONFIG)
    sizes = disk_usage(order)
    for path, size in freed.items():
        if path.parent in sizes:
            sizes[path.parent] -= size
    reasons = {path: plan.keep[path] for path in order}
    print(f"Kept in {root}: {format_size(sum(sizes.values()))}")
    for reason, paths in _grouped(reasons).items():
        print(
            f"{format_size(sum(sizes[path] for path in paths)):>10}  {_tasks(paths):>12}  {reason}"
        )


def _show_garbage(plan: GcPlan, freed: Mapping[Path, int]) -> None:
    print(f"Can be removed, which would free: {format_size(sum(freed.values()))}")
    for kind, paths in _grouped(plan.remove).items():
        are_tasks = kind in (UNREFERENCED, UNFINISHED)
        count = counted(len(paths), "task" if are_tasks else "item")
        print(f"{format_size(sum(freed[path] for path in paths)):>10}  {count:>12}  {kind}")
        if are_tasks:
            for path in sorted(paths, key=freed.__getitem__, reverse=True)[:MAX_TASKS_LISTED]:
                print(f"{'':26}{format_size(freed[path]):>9}  {path.parent.name}/{path.name}")
            if len(paths) > MAX_TASKS_LISTED:
                print(f"{'':37}and {len(paths) - MAX_TASKS_LISTED:,} smaller ones")


def _grouped(kinds: Mapping[Path, str]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path, kind in kinds.items():
        groups.setdefault(kind, []).append(path)
    return groups


def _tasks(paths: Iterable[Path]) -> str:
    count = sum(bool(LABEL.fullmatch(path.name)) for path in paths)
    return counted(count, "task") if count else ""


def _confirm() -> bool:
    with suppress(EOFError):
        if sys.stdin.isatty() and input("Remove it? [y/N] ").strip().lower() in ("y", "yes"):
            return True
    print("Nothing was removed. To remove it without being asked, add --yes.")
    return False
