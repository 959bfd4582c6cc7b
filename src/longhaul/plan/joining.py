"""The task that joins the shards of an experiment's datasets."""

from collections.abc import Sequence
from typing import Any

from longhaul.config.resources import Resources
from longhaul.config.settings import ExperimentSettings
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.models.unet.settings import UNetSettings
from longhaul.plan.datasets import DatasetTasks
from longhaul.plan.task import Task
from longhaul.prepare.origin import WHILE_LOADING
from longhaul.prepare.samples import IMAGE, LABELS
from longhaul.schema import decisive


def plan_join(name: str, settings: ExperimentSettings, datasets: Sequence[DatasetTasks]) -> Task:
    model, first = settings.model, datasets[0]
    by_role = {f"samples {number}": each for number, each in enumerate(datasets, 1)}
    needed = {LABELS, *model.truths, *(field for choice in model.inputs for field in choice)}
    needed |= {field for step in settings.while_loading for field in step.reads}
    own: dict[str, Any] = {"needed": sorted(needed)}
    if isinstance(model, PtychoNNSettings):
        own["match_flux"] = True  # Its amplitude follows a frame's counts.
    if isinstance(model, UNetSettings) and model.normalise != "standard_score":
        own["scaled_by_type"] = [IMAGE]
    if WHILE_LOADING in first.shard.settings:
        own[WHILE_LOADING] = first.shard.settings[WHILE_LOADING]
    return Task(
        "join",
        name,
        own,
        {role: each.shard for role, each in by_role.items()},
        layout={
            "shards": [each.shard.layout for each in datasets],
            # It is only checked.
            "geometry": [decisive(each.settings.geometry) for each in datasets],
        },
        options={
            "experiment": name,
            "datasets": [[role, each.name] for role, each in by_role.items()],
        },
        resources=Resources(threads=first.settings.workers),
    )
