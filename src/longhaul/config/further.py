"""A further scan, such as tomorrow's, needs only its files: the rest comes from the model."""

from longhaul.config.dataset import DatasetSettings
from longhaul.errors import LonghaulError
from longhaul.prepare.samples import FRAMES, POSITIONS, ArrayField, FieldSource


def completed(name: str, scan: DatasetSettings, trained_on: DatasetSettings) -> DatasetSettings:
    """The scan, with the training set's fields and frame steps where it has none of its own."""
    inherited = {
        field: _in_files(name, scan, source)
        for field, source in trained_on.fields.items()
        if field in (FRAMES, POSITIONS) and field not in scan.fields
    }
    steps = scan.prepare or trained_on.frame_steps
    return scan.model_copy(update={"fields": inherited | scan.fields, "prepare": steps})


def _in_files(name: str, scan: DatasetSettings, source: FieldSource) -> FieldSource:
    if not isinstance(source, ArrayField) or source.file in scan.files:
        return source
    if len(scan.files) > 1:
        raise LonghaulError(
            f"datasets.{name} has no file {source.file}, where the training set has its fields. "
            "Give it fields of its own."
        )
    return source.model_copy(update={"file": next(iter(scan.files))})
