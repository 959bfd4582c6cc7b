"""The task that joins the shards of an experiment's datasets."""

from collections.abc import Sequence
from typing import Any

from longhaul.config.resources import Resources
from longhaul.config.settings import ExperimentSettings
from longhaul.plan.datasets import DatasetTasks
from longhaul.plan.task import Task
from longhaul.prepare.origin import WHILE_LOADING
from longhaul.prepare.samples import LABELS
from longhaul.prepare.splits import is_grouped
from longhaul.schema import key_settings


def plan_join(name: str, settings: ExperimentSettings, datasets: Sequence[DatasetTasks]) -> Task:
    model, first = settings.model, datasets[0]
    by_role = {f"samples {number}": each for number, each in enumerate(datasets, 1)}
    needed = {LABELS, *model.truths, *(field for choice in model.inputs for field in choice)}
    needed |= {field for step in settings.while_loading for field in step.reads}
    own: dict[str, Any] = {"needed": sorted(needed)} | model.join_settings()
    if WHILE_LOADING in first.shard.settings:
        own[WHILE_LOADING] = first.shard.settings[WHILE_LOADING]
    return Task(
        "join",
        name,
        own,
        {role: each.shard for role, each in by_role.items()},
        layout={
            "shards": [each.shard.layout for each in datasets],
            # The job only checks that these agree.
            "geometry": [key_settings(each.settings.geometry) for each in datasets],
        },
        options={
            "experiment": name,
            "datasets": [[role, each.name] for role, each in by_role.items()],
            "group_splits": {
                each.name: each.shard.settings["split"]
                for each in datasets
                if is_grouped(each.settings.split)
            },
        },
        resources=Resources(threads=first.settings.workers),
    )
