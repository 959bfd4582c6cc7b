"""An inference dataset needs only its files. It inherits fields and steps from the training set."""

from collections.abc import Collection, Sequence

from longhaul.config.dataset import DatasetSettings, Recipe
from longhaul.config.steps import geometry_fault
from longhaul.errors import LonghaulError
from longhaul.models.settings import ModelSettings
from longhaul.prepare.fields import ArrayField, FieldSource, MembersField, RasterField, mask_of
from longhaul.prepare.samples import POSITIONS
from longhaul.prepare.step import Step


def with_inherited_settings(
    name: str, scan: DatasetSettings, trained_on: Recipe, model: ModelSettings
) -> DatasetSettings:
    """Add the training set's fields and steps for each model input that `scan` does not set."""
    if scan.reference:
        return scan
    source = scan if scan.fields or scan.has_whole_samples else trained_on
    if source.has_whole_samples:
        # Which fields it makes is not known before it runs.
        inputs = [field for choice in model.inputs for field in choice]
        steps = scan.prepare or model.inference_steps(_steps_on(inputs, trained_on.prepare))
        file = source.from_shards
        if file and file not in scan.readable:
            if len(scan.readable) > 1:
                raise LonghaulError(
                    f"datasets.{name} has no file {file}, where the training set has its shards. "
                    "Set its from_shards."
                )
            file = scan.readable[0]
        update = {"python": source.python, "from_shards": file, "prepare": steps}
        return scan.model_copy(update=update)
    lacking = [f for choice in model.inputs if not scan.fields.keys() & choice for f in choice]
    fields = {
        field: _in_files(name, scan, source)
        for field, source in trained_on.fields.items()
        if field in lacking
    } | scan.fields
    ours, theirs = fields.get(POSITIONS), trained_on.fields.get(POSITIONS)
    # Its positions must be in the pixels of the model's output.
    if POSITIONS in scan.fields and isinstance(ours, ArrayField) and isinstance(theirs, ArrayField):
        scale = theirs.scale and theirs.scale.model_copy(update={"geometry": None})
        fields[POSITIONS] = ours.model_copy(update={"scale": scale})
    inputs = [field for choice in model.inputs for field in choice if field in fields]
    inputs += [field for field in model.truths if field in fields]
    steps = model.inference_steps(scan.prepare or _steps_on(inputs, trained_on.prepare))
    for step in steps:
        if absent := {ref.file for ref in step.arrays()} - set(scan.readable):
            raise LonghaulError(
                f"datasets.{name} has no file {min(absent)}, which the training set's {step.step} "
                "step reads. Add one, or give it a prepare list of its own."
            )
    if fault := geometry_fault(steps, scan.geometry):
        raise LonghaulError(f"datasets.{name} {fault}.")
    return scan.model_copy(update={"fields": fields, "prepare": steps})


def _steps_on(fields: Collection[str], steps: Sequence[Step]) -> tuple[Step, ...]:
    """The steps that read these fields, or fields made from them."""
    reached, kept = set(fields), []
    for step in steps:
        if reached.intersection(step.reads) and not step.is_augmentation:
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
