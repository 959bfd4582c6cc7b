"""Show the state of each task that the targets need. Nothing is written."""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from datetime import datetime

from longhaul.cli.options import add_project_arguments, open_project
from longhaul.maintenance.sizes import format_size
from longhaul.maintenance.status import (
    DONE,
    FAILED,
    QUEUED,
    RUNNING,
    STATES,
    Status,
    TaskProgress,
    TaskStatus,
)
from longhaul.store.folders import Store
from longhaul.store.versions import stamp

KIND, VERSION = "status", 1
MAX_TITLE_WIDTH = 40


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_project_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def run(args: argparse.Namespace) -> None:
    project = open_project(args)
    status = Status(project.tasks_for(args.targets).needed, Store(project.root), project.state)
    if status.queue.error:
        print(f"Warning: SLURM's queue cannot be seen ({status.queue.error}).", file=sys.stderr)
    counts = Counter(task.state for task in status.tasks)
    if args.json:
        body = {"counts": {s: counts[s] for s in STATES}, "tasks": list(map(asdict, status.tasks))}
        print(json.dumps(stamp(KIND, VERSION) | body, indent=2))
        return
    titles = [f"{task.stage} {task.name}" for task in status.tasks]
    width = min(max(map(len, titles), default=0), MAX_TITLE_WIDTH)
    for title, task in zip(titles, status.tasks, strict=True):
        detail = _detail(task).replace("\n", "\n    ")
        print(f"{title:{width}}  {task.state:{max(map(len, counts))}}  {detail}")
    print(", ".join(f"{counts[s]:,} {s}" for s in STATES if counts[s]) or "There is no task.")


def _detail(task: TaskStatus) -> str:
    if task.state == DONE:
        return local_time(task.finished)
    if task.state == FAILED:
        return f"{task.reason}" + (f"\nIts log: {task.log}" if task.log else "")
    saved = [f"{_amount(task.saved)} saved"] if task.saved and task.saved.done else []
    allocation, progress = task.allocation, task.progress
    if task.state == QUEUED and allocation:
        return "; ".join(
            [f"allocation {allocation.number}: job {allocation.job} ({task.reason})", *saved]
        )
    if task.state != RUNNING or not allocation:
        return "; ".join([str(task.reason), *saved])
    doing = _amount(progress) if progress else "starting"
    doing += f", about {_duration(progress.left_s)} to go" if progress and progress.left_s else ""
    where = (
        f"allocation {allocation.number}: job {allocation.job}"
        if allocation.job
        else f"attempt {allocation.number}"
    )
    where += f" on {allocation.node}" if allocation.node else ""
    where += f", {_duration(allocation.left_s)} left" if allocation.left_s is not None else ""
    return f"{doing}; {where}"


def local_time(timestamp: str | None) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M}" if timestamp else ""


def _amount(progress: TaskProgress) -> str:
    numbers = [progress.done, *([progress.total] if progress.total else [])]
    if progress.unit == "bytes":
        return " of ".join(map(format_size, numbers))
    return " of ".join(f"{number:,}" for number in numbers) + f" {progress.unit}"


def _duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
