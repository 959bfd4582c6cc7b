"""A further scan, such as tomorrow's, needs only its files: the rest comes from the model."""

from collections.abc import Collection, Sequence

from longhaul.config.dataset import DatasetSettings, Recipe
from longhaul.errors import LonghaulError
from longhaul.models.settings import ModelSettings
from longhaul.prepare.samples import FieldSource, MembersField, RasterField
from longhaul.prepare.step import Step


def completed(
    name: str, scan: DatasetSettings, trained_on: Recipe, model: ModelSettings
) -> DatasetSettings:
    """The scan, with the training's fields and steps for each input that it does not state."""
    if scan.reference:
        return scan
    lacking = [f for choice in model.inputs if not scan.fields.keys() & choice for f in choice]
    fields = {
        field: _in_files(name, scan, source)
        for field, source in trained_on.fields.items()
        if field in lacking
    } | scan.fields
    inputs = [field for choice in model.inputs for field in choice if field in fields]
    inputs += [field for field in model.truths if field in fields]
    steps = scan.prepare or model.further_steps(_steps_on(inputs, trained_on.prepare))
    return scan.model_copy(update={"fields": fields, "prepare": steps})


def _steps_on(fields: Collection[str], steps: Sequence[Step]) -> tuple[Step, ...]:
    """Those that work on these fields, or on what comes of them."""
    reached, kept = set(fields), []
    for step in steps:
        if reached.intersection(step.reads):
            reached.update(step.writes)
            kept.append(step)
    return tuple(kept)


def _in_files(name: str, scan: DatasetSettings, source: FieldSource) -> FieldSource:
    if isinstance(source, MembersField) and source.crops and source.crops not in scan.files:
        raise LonghaulError(
            f"datasets.{name} has no file {source.crops}, where the training set has its index of "
            "crops. Add one, or give it fields of its own."
        )
    if isinstance(source, RasterField) or source.file in scan.files:
        return source
    if len(scan.files) > 1:
        raise LonghaulError(
            f"datasets.{name} has no file {source.file}, where the training set has its fields. "
            "Give it fields of its own."
        )
    return source.model_copy(update={"file": next(iter(scan.files))})
