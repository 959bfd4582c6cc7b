"""Plans an inference that reads a scan from its own files, without `prepare` and its shards."""

from dataclasses import dataclass, replace
from typing import Any

from longhaul import registry
from longhaul.formats.members import FILE_ROLE
from longhaul.formats.plain_npz import stored_arrays
from longhaul.models.settings import IN_PLACE, MEASURED
from longhaul.models.stage_step import StageStep
from longhaul.plan.datasets import SCAN, DatasetTasks
from longhaul.plan.task import LocalFile, Task
from longhaul.prepare.fields import MembersField
from longhaul.prepare.step import FieldStep
from longhaul.schema import key_settings


@dataclass(frozen=True)
class InPlace:
    """What the `infer` task takes over from the `prepare` task."""

    settings: dict[str, Any]
    inputs: dict[str, Task | LocalFile]
    options: dict[str, Any]


def plan_in_place(data: DatasetTasks, measured: tuple[FieldStep, ...] | None) -> InPlace | None:
    """None unless a sample is quick to read and to prepare, and no check needs the shards.

    `measured` are the steps of `ModelSettings.measured_steps`.
    """
    prepare, recipe = data.prepare, data.whole_recipe
    steps = [
        step for step in (*recipe.prepare, *(measured or ())) if not isinstance(step, StageStep)
    ]
    if (
        prepare.scope != SCAN
        or prepare.success_check
        or not all(role.startswith(FILE_ROLE) for role in prepare.inputs)
        or not all(type(step) in registry.GENERAL_STEPS for step in steps)
        or any(isinstance(field, MembersField) for field in recipe.fields.values())
    ):
        return None
    read = prepare.settings | {"version": prepare.version}
    if measured is not None and measured != recipe.frame_steps:
        read[MEASURED] = key_settings(measured)
    inputs = {role: _without_unpacking(source) for role, source in prepare.inputs.items()}
    return InPlace({IN_PLACE: read}, inputs, {"preflight": prepare.options["preflight"]})


def _without_unpacking(source: Task | LocalFile) -> Task | LocalFile:
    """A local .npz that is not compressed stands in for its decompress task, in keys too."""
    if not isinstance(source, Task) or source.stage != "decompress" or source.success_check:
        return source
    file = source.inputs["file"]
    if isinstance(file, LocalFile) and not file.absence and stored_arrays(file.path):
        return replace(file, identity=source.identity, is_plain_npz=True)
    return source
