"""Show how each task of the targets stands. It writes nothing."""

import argparse
import json
import sys
from collections import Counter
from dataclasses import asdict
from datetime import datetime

from longhaul.cli.options import declare_project, open_project
from longhaul.store.folders import Store
from longhaul.store.versions import stamp
from longhaul.upkeep.sizes import in_units
from longhaul.upkeep.status import DONE, FAILED, QUEUED, RUNNING, STATES, Headway, Standing, Status

KIND, VERSION = "status", 1
WIDEST_TITLE = 40


def declare(parser: argparse.ArgumentParser) -> None:
    declare_project(parser)
    parser.add_argument("--json", action="store_true", help="for scripts")


def run(given: argparse.Namespace) -> None:
    project = open_project(given)
    status = Status(project.asked(given.targets).needed, Store(project.root), project.state)
    if status.queue.silence:
        print(f"Warning: SLURM's queue cannot be seen ({status.queue.silence}).", file=sys.stderr)
    counts = Counter(task.state for task in status.tasks)
    if given.json:
        body = {"counts": {s: counts[s] for s in STATES}, "tasks": list(map(asdict, status.tasks))}
        print(json.dumps(stamp(KIND, VERSION) | body, indent=2))
        return
    titles = [f"{task.stage} {task.name}" for task in status.tasks]
    width = min(max(map(len, titles), default=0), WIDEST_TITLE)
    for title, task in zip(titles, status.tasks, strict=True):
        detail = _detail(task).replace("\n", "\n    ")
        print(f"{title:{width}}  {task.state:{max(map(len, counts))}}  {detail}")
    print(", ".join(f"{counts[s]:,} {s}" for s in STATES if counts[s]) or "There is no task.")


def _detail(task: Standing) -> str:
    if task.state == DONE:
        return local_time(task.finished)
    if task.state == FAILED:
        return f"{task.reason}" + (f"\nIts log: {task.log}" if task.log else "")
    saved = [f"{_amount(task.saved)} saved"] if task.saved and task.saved.done else []
    place, headway = task.allocation, task.progress
    if task.state == QUEUED and place:
        return "; ".join([f"allocation {place.number}: job {place.job} ({task.reason})", *saved])
    if task.state != RUNNING or not place:
        return "; ".join([str(task.reason), *saved])
    doing = _amount(headway) if headway else "starting"
    doing += f", about {_duration(headway.left_s)} to go" if headway and headway.left_s else ""
    where = (
        f"allocation {place.number}: job {place.job}" if place.job else f"attempt {place.number}"
    )
    where += f" on {place.node}" if place.node else ""
    where += f", {_duration(place.left_s)} left" if place.left_s is not None else ""
    return f"{doing}; {where}"


def local_time(timestamp: str | None) -> str:
    return f"{datetime.fromisoformat(timestamp).astimezone():%Y-%m-%d %H:%M}" if timestamp else ""


def _amount(headway: Headway) -> str:
    numbers = [headway.done, *([headway.total] if headway.total else [])]
    if headway.unit == "bytes":
        return " of ".join(map(in_units, numbers))
    return " of ".join(f"{number:,}" for number in numbers) + f" {headway.unit}"


def _duration(seconds: float) -> str:
    hours, minutes = divmod(round(seconds / 60), 60)
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
