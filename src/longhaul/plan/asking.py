"""The targets by name, and which tasks each stands on, whatever their kind."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from longhaul.config.messages import suggestion
from longhaul.config.resources import SiteResources
from longhaul.errors import LonghaulError
from longhaul.plan.jobs import Jobs
from longhaul.plan.targets import Plan
from longhaul.plan.task import LocalFile, Task
from longhaul.store.folders import Store

Source = Task | LocalFile
Target = Callable[[Plan], list[str]]


def targets_of(plan: Plan) -> dict[str, Target]:
    """Those of one dataset or experiment."""
    of_a_dataset = {
        "download": Plan.download,
        "decompress": Plan.decompress,
        "prepare": Plan.prepare,
        "upsample": Plan.prepare,
        "shard": Plan.shard,
        "export": Plan.export,
    }
    groups: list[tuple[Iterable[str], Mapping[str, Callable[[Plan, str], list[str]]]]] = [
        (plan.datasets, of_a_dataset),
        # With no model, an experiment's stages are its training and its inference.
        (plan.runs, {"train": Plan.results, "infer": Plan.results}),
        (plan.experiments, {"train": Plan.train, "infer": Plan.infer}),
        (plan.with_stages, {"run": Plan.run}),
    ]
    return {
        f"{verb}_{name}": partial(_ask, method, name)
        for names, methods in groups
        for name in names
        for verb, method in methods.items()
    }


def _ask(method: Callable[[Plan, str], list[str]], name: str, plan: Plan) -> list[str]:
    return method(plan, name)


def sweep_targets(plan: Plan) -> dict[str, Target]:
    """`Plan.run` knows sweeps itself, since a dataset with stages may share the name."""
    return {
        f"{verb}_{sweep}": partial(_ask_each, [f"{verb}_{point}" for point in points])
        for sweep, points in plan.sweeps.items()
        for verb in ("train", "infer")
    }


def _ask_each(names: Sequence[str], plan: Plan) -> list[str]:
    targets = targets_of(plan)
    return [file for name in names for file in targets[name](plan)]


def _all_results(plan: Plan) -> list[str]:
    """The report's page is no task."""
    return [file for name in {**plan.experiments, **plan.runs} for file in plan.results(name)]


def chosen(plan: Plan, names: Sequence[str]) -> list[Target]:
    targets = targets_of(plan) | dict.fromkeys(("all", "report"), _all_results)
    targets |= sweep_targets(plan)
    for name in names:
        if name not in targets:
            raise LonghaulError(
                f"{name} is no target of this config. {suggestion(name, targets)} "
                "If another file defines it, add that with --configfile."
            )
    return [targets[name] for name in names or ["all"]]


class Asked(Jobs):
    """Stands in for a plan's jobs, and only notes what they are asked for."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, Path(), SiteResources(), dry_run=True)
        self.needed: list[Source] = []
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

    def ready(self, source: Source) -> list[str]:
        self.needed.append(source)
        return []

    def show(
        self, name: str, folder: Path, needed: Sequence[Task], shown: Sequence[Task], *_: Any
    ) -> str:
        self.needed += needed
        self.shown += shown
        return ""

    def show_if_made(self, name: str, task: Task) -> list[str]:
        """What it is shown beside stands on it already."""
        return []


def with_earlier(sources: Iterable[Source]) -> list[Task]:
    """The tasks and all that they stand on, earliest first, each followed by its gate.

    One with two names comes twice.
    """
    found: dict[tuple[str, str], Task] = {}
    walked: set[int] = set()

    def walk(source: Source) -> None:
        if id(source) in walked:
            return
        walked.add(id(source))
        if isinstance(source, Task):
            for earlier in source.inputs.values():
                walk(earlier)
            found.setdefault((source.name, source.key), source)
        if source.gate:
            walk(source.gate)

    for source in sources:
        walk(source)
    return list(found.values())
