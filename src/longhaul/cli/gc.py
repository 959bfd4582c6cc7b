"""Show what in the store no project, command or job names, and remove it if you agree."""

import argparse
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from longhaul.cli.options import counted, declare_project, open_project
from longhaul.errors import LonghaulError, listed_faults
from longhaul.store.folders import LABEL
from longhaul.store.ownership import trash_in
from longhaul.upkeep.collecting import empty_trash, take_out, wish_of
from longhaul.upkeep.garbage import OWN, UNFINISHED, UNNAMED, Verdict, judge
from longhaul.upkeep.sizes import in_units, sizes_freed, sizes_once

TASKS_LISTED = 30


def declare(parser: argparse.ArgumentParser) -> None:
    declare_project(parser, "remove only earlier versions of these targets' tasks")
    parser.add_argument("--yes", "-y", action="store_true", help="remove without asking")
    parser.add_argument(
        "--unfinished",
        action="store_true",
        help="also checkpoints and partial files that nothing names",
    )
    parser.add_argument(
        "--forget",
        action="append",
        default=[],
        metavar="ID",
        help="drop a record that is listed, or a project's by its folder; may be repeated",
    )


def run(given: argparse.Namespace) -> None:
    project = open_project(given)
    root = project.root
    wish, faults = wish_of(project, given.targets, given.forget, unfinished=given.unfinished)
    for fault in faults:
        print(f"Warning: {fault} Until then, what it named before stays.", file=sys.stderr)
    verdict = judge(root, wish, time.time())
    freed = sizes_freed(list(verdict.goes))
    _show_kept(root, verdict, freed)
    if not verdict.goes:
        print("There is nothing to remove.")
        return
    _show_garbage(verdict, freed)
    if not (given.yes or _agrees()):
        return
    taken, faults = take_out(root, wish, list(verdict.goes))
    size = sum(sizes_freed(trash_in(root)).values())
    undeleted = empty_trash(root)
    if spared := [
        path for path in verdict.goes.keys() - set(taken) if not faults and path.exists()
    ]:
        print(f"Kept {counted(len(spared), 'item')} that came into use meanwhile.")
    if not undeleted:
        print(f"Freed {in_units(size)}.")
    if faults or undeleted:
        raise LonghaulError(
            f"Some could not go. Ask their owner:{listed_faults(faults + undeleted)}"
        )


def _show_kept(root: Path, verdict: Verdict, freed: Mapping[Path, int]) -> None:
    # What this config names comes first, so each line tells what its keeper alone adds.
    order = sorted(verdict.stays, key=lambda path: verdict.stays[path] != OWN)
    sizes = sizes_once(order)
    for path, size in freed.items():
        if path.parent in sizes:
            sizes[path.parent] -= size
    words = {path: verdict.stays[path] for path in order}
    print(f"Stays in {root}: {in_units(sum(sizes.values()))}")
    for keeper, paths in _grouped(words).items():
        print(f"{in_units(sum(sizes[path] for path in paths)):>10}  {_tasks(paths):>12}  {keeper}")


def _show_garbage(verdict: Verdict, freed: Mapping[Path, int]) -> None:
    print(f"Can go, and would free: {in_units(sum(freed.values()))}")
    for kind, paths in _grouped(verdict.goes).items():
        are_tasks = kind in (UNNAMED, UNFINISHED)
        count = counted(len(paths), "task" if are_tasks else "item")
        print(f"{in_units(sum(freed[path] for path in paths)):>10}  {count:>12}  {kind}")
        if are_tasks:
            for path in sorted(paths, key=freed.__getitem__, reverse=True)[:TASKS_LISTED]:
                print(f"{'':26}{in_units(freed[path]):>9}  {path.parent.name}/{path.name}")
            if len(paths) > TASKS_LISTED:
                print(f"{'':37}and {len(paths) - TASKS_LISTED:,} smaller ones")


def _grouped(kinds: Mapping[Path, str]) -> dict[str, list[Path]]:
    groups: dict[str, list[Path]] = {}
    for path, kind in kinds.items():
        groups.setdefault(kind, []).append(path)
    return groups


def _tasks(paths: Iterable[Path]) -> str:
    count = sum(bool(LABEL.fullmatch(path.name)) for path in paths)
    return counted(count, "task") if count else ""


def _agrees() -> bool:
    with suppress(EOFError):
        if sys.stdin.isatty() and input("Remove it? [y/N] ").strip().lower() in ("y", "yes"):
            return True
    print("Nothing was removed. To remove it without being asked, add --yes.")
    return False
