"""The targets by name, and the tasks that each depends on."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from longhaul.config.messages import suggestion
from longhaul.config.resources import SiteResources
from longhaul.errors import LonghaulError
from longhaul.plan.invocation import Invocation
from longhaul.plan.jobs import Jobs
from longhaul.plan.publishing import Publisher
from longhaul.plan.targets import Plan
from longhaul.plan.task import LocalFile, Task
from longhaul.store.folders import Store

Source = Task | LocalFile
Target = Callable[[Plan], list[str]]


def targets_of(plan: Plan) -> dict[str, Target]:
    """The targets that name one dataset or experiment, such as `shard_star`."""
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
        # In an experiment with no model, train and infer both mean its `run` stages.
        (plan.runs, {"train": Plan.results, "infer": Plan.results}),
        (plan.experiments, {"train": Plan.train, "infer": Plan.infer}),
        (plan.with_stages, {"run": Plan.run}),
    ]
    return {
        f"{verb}_{name}": partial(_plan_target, method, name)
        for names, methods in groups
        for name in names
        for verb, method in methods.items()
    }


def _plan_target(method: Callable[[Plan, str], list[str]], name: str, plan: Plan) -> list[str]:
    return method(plan, name)


def sweep_targets(plan: Plan) -> dict[str, Target]:
    """The sweeps' train and infer targets.

    `Plan.run` handles sweeps itself, since a dataset with stages may have a sweep's name.
    """
    return {
        f"{verb}_{sweep}": partial(_plan_targets, [f"{verb}_{point}" for point in points])
        for sweep, points in plan.sweeps.items()
        for verb in ("train", "infer")
    }


def _plan_targets(names: Sequence[str], plan: Plan) -> list[str]:
    targets = targets_of(plan)
    return [file for name in names for file in targets[name](plan)]


def _all_results(plan: Plan) -> list[str]:
    """All that `report` needs, other than the page itself, which is not a task."""
    return [file for name in {**plan.experiments, **plan.runs} for file in plan.results(name)]


def select_targets(plan: Plan, names: Sequence[str]) -> list[Target]:
    targets = targets_of(plan) | dict.fromkeys(("all", "report"), _all_results)
    targets |= sweep_targets(plan)
    for name in names:
        if name not in targets:
            raise LonghaulError(
                f"{name} is not a target of this config. {suggestion(name, targets)} "
                "If another file defines it, add that with --configfile."
            )
    return [targets[name] for name in names or ["all"]]


def task_target(label: str) -> Target:
    """The target for one task. `label` is its name and short key, as in a receipt's path."""

    def target(plan: Plan) -> list[str]:
        for each in targets_of(plan).values():
            with suppress(LonghaulError):
                for task in with_upstream(TaskCollector(plan.jobs.store).by(plan, [each]).needed):
                    if task.label == label:
                        return plan.jobs.ready(task)
        raise LonghaulError(f"This config has no task {label}. Ask for a target, such as `all`.")

    return target


class TaskCollector(Jobs, Publisher):
    """Replaces a plan's jobs and publisher, to list the tasks that targets need."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, SiteResources(), Invocation(Path(), dry_run=True))
        self.needed: list[Source] = []
        self.publishable: list[Task] = []  # published if they are already finished

    def by(self, plan: Plan, targets: Iterable[Target]) -> "TaskCollector":
        plan = copy.copy(plan)
        plan.jobs = plan.publisher = self
        for target in targets:
            target(plan)
        return self

    def ready(self, source: Source) -> list[str]:
        self.needed.append(source)
        return []

    def publish(self, folder: Path, needed: Sequence[Task], allowed: Sequence[Task]) -> list[str]:
        self.needed += needed
        self.publishable += allowed
        return []

    def publish_if_made(self, task: Task) -> list[str]:
        """Nothing to add: the tasks downstream of it are already listed."""
        return []


def with_upstream(sources: Iterable[Source]) -> list[Task]:
    """The tasks and all upstream ones, in dependency order, each followed by its success check.

    A task that has two names is listed twice.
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
        if source.success_check:
            walk(source.success_check)

    for source in sources:
        walk(source)
    return list(found.values())
