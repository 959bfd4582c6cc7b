"""Say why each task has to run, by showing what differs from the most similar finished task."""

import argparse
from collections.abc import Iterator

from longhaul.cli.options import add_project_arguments, open_project
from longhaul.cli.status import local_time
from longhaul.maintenance.dry_run import CANNOT_START, reasons_to_run
from longhaul.maintenance.nearest import Nearest
from longhaul.plan.reasons import rerun_reason
from longhaul.plan.selection import with_upstream
from longhaul.plan.success import SUCCESS
from longhaul.plan.task import Task
from longhaul.store import libraries
from longhaul.store.folders import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser)


def run(args: argparse.Namespace) -> None:
    project = open_project(args)
    needed, store = project.tasks_for(args.targets).needed, Store(project.root)
    reasons, nearest = reasons_to_run(needed, store), Nearest(store)
    tasks = list(with_upstream(needed))
    for task in tasks:
        if task.key in reasons:
            print(f"{task.stage} {task.name}")
            for line in _lines(task, reasons[task.key], store, nearest):
                print("  " + line.replace("\n", "\n  "))
    if not reasons:
        print("Nothing has to run: every task that is needed is done.")
    for task in tasks:
        receipt = store.folder(task.stage, task.name, task.key).receipt()
        if receipt and task.key not in reasons and (others := libraries.differences(receipt.run)):
            print(f"{task.stage} {task.name} stays as it was made, with {', '.join(others)}")


def _lines(task: Task, reason: str, store: Store, nearest: Nearest) -> Iterator[str]:
    folder, match = store.folder(task.stage, task.name, task.key), nearest.to(task)
    has_been_done = match is not None and match.receipt.key == task.key
    if has_been_done or rerun_reason(folder) or reason.startswith(CANNOT_START):
        yield reason
    if has_been_done or folder.previous_receipt_path.exists():
        return
    if match is None and task.stage == SUCCESS:
        yield "its conditions are to be checked"
        return
    if match is None:
        yield f"no {task.stage} task has finished in this store"
        return
    other = match.receipt
    path = store.folder(other.stage, other.name, other.key).path
    where = (
        path if path.exists() or not task.publish_to else task.publish_to[0] / task.publish_to[1]
    )
    yield f"differs from {where}, of {local_time(other.run['finished'])}:"
    for change in match.changes:
        root = "" if change.task == f"{task.stage} {task.name}" else f"in {change.task}, "
        yield f"  {root}{change.describe()}"
