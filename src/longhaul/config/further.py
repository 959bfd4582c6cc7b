"""A further scan, such as tomorrow's, needs only its files: the rest comes from the model."""

from collections.abc import Collection, Sequence

from longhaul.config.dataset import DatasetSettings, Recipe
from longhaul.config.fields import grid_fault
from longhaul.errors import LonghaulError
from longhaul.models.settings import ModelSettings
from longhaul.prepare.fields import ArrayField, FieldSource, MembersField, RasterField, mask_of
from longhaul.prepare.samples import POSITIONS
from longhaul.prepare.step import Step


def completed(
    name: str, scan: DatasetSettings, trained_on: Recipe, model: ModelSettings
) -> DatasetSettings:
    """The scan, with the training's fields and steps for each input that it does not state."""
    if scan.reference:
        return scan
    if python := scan.python or (None if scan.fields else trained_on.python):
        # Which fields it makes is not known before it runs.
        inputs = [field for choice in model.inputs for field in choice]
        steps = scan.prepare or model.further_steps(_steps_on(inputs, trained_on.prepare))
        return scan.model_copy(update={"python": python, "prepare": steps})
    lacking = [f for choice in model.inputs if not scan.fields.keys() & choice for f in choice]
    fields = {
        field: _in_files(name, scan, source)
        for field, source in trained_on.fields.items()
        if field in lacking
    } | scan.fields
    ours, theirs = fields.get(POSITIONS), trained_on.fields.get(POSITIONS)
    # Its positions must come out in the pixels that the model gives.
    if POSITIONS in scan.fields and isinstance(ours, ArrayField) and isinstance(theirs, ArrayField):
        scale = theirs.scale and theirs.scale.model_copy(update={"geometry": None})
        fields[POSITIONS] = ours.model_copy(update={"scale": scale})
    inputs = [field for choice in model.inputs for field in choice if field in fields]
    inputs += [field for field in model.truths if field in fields]
    steps = model.further_steps(scan.prepare or _steps_on(inputs, trained_on.prepare))
    for step in steps:
        if absent := {ref.file for ref in step.arrays()} - set(scan.readable):
            raise LonghaulError(
                f"datasets.{name} has no file {min(absent)}, which the training set's {step.step} "
                "step reads. Add one, or give it a prepare list of its own."
            )
    if fault := grid_fault(scan.geometry, steps):
        raise LonghaulError(f"datasets.{name} {fault}.")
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
    if isinstance(source, MembersField) and source.crops and source.crops not in scan.readable:
        raise LonghaulError(
            f"datasets.{name} has no file {source.crops}, where the training set has its index of "
            "crops. Add one, or give it fields of its own."
        )
    if (mask := mask_of(source)) and mask.file not in scan.readable:
        if mask.file != getattr(source, "file", None) or len(scan.readable) > 1:
            raise LonghaulError(
                f"datasets.{name} has no file {mask.file}, where the training set has its mask. "
                "Add one, or give it fields of its own."
            )
        mask = mask.model_copy(update={"file": scan.readable[0]})
        source = source.model_copy(update={"mask": mask})
    if isinstance(source, RasterField) or source.file in scan.readable:
        return source
    if len(scan.readable) > 1:
        raise LonghaulError(
            f"datasets.{name} has no file {source.file}, where the training set has its fields. "
            "Give it fields of its own."
        )
    return source.model_copy(update={"file": scan.readable[0]})
