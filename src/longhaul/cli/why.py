"""Say why each task of the targets has to run: what differs from the nearest finished one."""

import argparse
from collections.abc import Iterator

from longhaul.cli.options import declare_project, open_project
from longhaul.cli.status import local_time
from longhaul.plan.asking import with_earlier
from longhaul.plan.reasons import own_history
from longhaul.plan.success import SUCCESS
from longhaul.plan.task import Task
from longhaul.store import libraries
from longhaul.store.folders import Store
from longhaul.upkeep.foresight import CANNOT_START, reasons_to_run
from longhaul.upkeep.nearest import Nearest


def declare(parser: argparse.ArgumentParser) -> None:
    declare_project(parser)


def run(given: argparse.Namespace) -> None:
    project = open_project(given)
    needed, store = project.asked(given.targets).needed, Store(project.root)
    reasons, nearest = reasons_to_run(needed, store), Nearest(store)
    for task in with_earlier(needed):
        if task.key in reasons:
            print(f"{task.stage} {task.name}")
            for line in _lines(task, reasons[task.key], store, nearest):
                print("  " + line.replace("\n", "\n  "))
    if not reasons:
        print("Nothing has to run: every task that is needed is done.")
    for task in with_earlier(needed):
        receipt = store.folder(task.stage, task.name, task.key).receipt()
        if receipt and task.key not in reasons and (others := libraries.differences(receipt.run)):
            print(f"{task.stage} {task.name} stays as it was made, with {', '.join(others)}")


def _lines(task: Task, reason: str, store: Store, nearest: Nearest) -> Iterator[str]:
    folder, match = store.folder(task.stage, task.name, task.key), nearest.to(task)
    has_been_done = match is not None and match.receipt.key == task.key
    if has_been_done or own_history(folder) or reason.startswith(CANNOT_START):
        yield reason
    if has_been_done or folder.former_receipt_path.exists():
        return
    if match is None and task.stage == SUCCESS:
        yield "its conditions are to be checked"
        return
    if match is None:
        yield f"no {task.stage} task has finished in this store"
        return
    other = match.receipt
    path = store.folder(other.stage, other.name, other.key).path
    where = path if path.exists() or not task.shown_in else task.shown_in[0] / task.shown_in[1]
    yield f"differs from {where}, of {local_time(other.run['finished'])}:"
    for change in match.changes:
        root = "" if change.task == f"{task.stage} {task.name}" else f"in {change.task}, "
        yield f"  {root}{change.in_words()}"
