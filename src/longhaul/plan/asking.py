"""Which tasks a target stands on, whatever their kind."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from longhaul.config.messages import suggestion
from longhaul.config.resources import SiteResources
from longhaul.errors import LonghaulError
from longhaul.plan.jobs import Jobs
from longhaul.plan.targets import Plan
from longhaul.plan.task import Task
from longhaul.store.folders import Store

Target = Callable[[Plan], object]

EVERYTHING = ("all", "report")


def targets_of(plan: Plan) -> dict[str, Target]:
    """By the names that the rules give them."""
    of_a_dataset = {
        "download": Plan.download,
        "decompress": Plan.decompress,
        "prepare": Plan.prepare,
        "upsample": Plan.prepare,
        "shard": Plan.shard,
        "export": Plan.export,
    }
    of_an_experiment = {"train": Plan.train, "infer": Plan.infer}
    targets: dict[str, Target] = dict.fromkeys(EVERYTHING, Plan.report)
    for names, methods in ((plan.datasets, of_a_dataset), (plan.experiments, of_an_experiment)):
        for name in names:
            targets |= {f"{verb}_{name}": partial(_ask, f, name) for verb, f in methods.items()}
    return targets


def _ask(method: Callable[[Plan, str], object], name: str, plan: Plan) -> object:
    return method(plan, name)


def chosen(plan: Plan, names: Sequence[str]) -> list[Target]:
    targets = targets_of(plan)
    for name in names:
        if name not in targets:
            raise LonghaulError(f"{name} is no target of this config. {suggestion(name, targets)}")
    return [targets[name] for name in names or ["all"]]


class Asked(Jobs):
    """Stands in for a plan's jobs, and only notes what they are asked for."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, Path(), SiteResources(), dry_run=True)
        self.needed: list[Task] = []
        self.shown: list[Task] = []  # if they happen to be done

    def by(self, plan: Plan, targets: Iterable[Target]) -> "Asked":
        plan = copy.copy(plan)
        plan.jobs = self
        for target in targets:
            target(plan)
        return self

    def need(self, task: Task) -> str:
        self.needed.append(task)
        return ""

    def show(
        self, name: str, folder: Path, needed: Sequence[Task], shown: Sequence[Task], *_: Any
    ) -> str:
        self.needed += needed
        self.shown += shown
        return ""


def stands_on(task: Task) -> list[Task]:
    return task.earlier_tasks


def with_earlier(tasks: Iterable[Task]) -> list[Task]:
    """The tasks and all that they stand on, earliest first. One with two names comes twice."""
    seen: set[tuple[str, str]] = set()

    def walk(task: Task) -> Iterator[Task]:
        if (task.name, task.key) not in seen:
            seen.add((task.name, task.key))
            for earlier in stands_on(task):
                yield from walk(earlier)
            yield task

    return [each for task in tasks for each in walk(task)]
