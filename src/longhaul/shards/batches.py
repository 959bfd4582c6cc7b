"""Checking that the batches given to `write_shard` fit one set of dense fields."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards.format import NUMBER_KINDS, Array, Field, check_field_names
from longhaul.shards.values import holds_every_value


def infer_fields(path: Path, batch: Mapping[str, Array]) -> dict[str, Field]:
    """The fields of `batch`, by name in sorted order, with native byte order."""
    check_field_names(path, list(batch))
    arrays = {name: _as_numbers(path, name, batch[name]) for name in sorted(batch)}
    return {name: Field(array.dtype, array.shape[1:]) for name, array in arrays.items()}


def fit_batch(
    path: Path, batch: Mapping[str, Array], fields: Mapping[str, Field]
) -> tuple[dict[str, Array], int]:
    """The batch as arrays of shape (count, *field.shape) that convert without loss, and count."""
    if batch.keys() != fields.keys():
        raise LonghaulError(
            f"{path}: a batch has the fields {list(batch)}, but the first had {list(fields)}. "
            "Give every batch the same fields."
        )
    arrays = {name: _as_numbers(path, name, batch[name]) for name in fields}
    for name, field in fields.items():
        found = Field(arrays[name].dtype, arrays[name].shape[1:])
        if found.shape != field.shape or not holds_every_value(field.dtype, found.dtype):
            raise LonghaulError(
                f"{path}: field {name!r} has samples of {found}, but the first batch had {field}. "
                "Give all its samples one type and shape."
            )
    counts = {name: len(array) for name, array in arrays.items()}
    if len(set(counts.values())) > 1:
        raise LonghaulError(
            f"{path}: the fields of a batch have different lengths, {counts}. "
            "Put the samples on the first axis of each."
        )
    return arrays, max(counts.values())


def _as_numbers(path: Path, name: str, values: Array) -> Array:
    subject = f"{path}: field {name!r}"
    if isinstance(values, np.ma.MaskedArray) and values.mask.any():
        raise LonghaulError(f"{subject} has masked values. Fill them, or make the mask a field.")
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise LonghaulError(f"{subject} is not an array. Give its samples one shape.") from error
    if array.dtype.kind not in NUMBER_KINDS:
        raise LonghaulError(f"{subject} has the type {array.dtype}. Convert it to numbers or bool.")
    if array.ndim == 0:
        raise LonghaulError(f"{subject} is a single number. Put the samples on its first axis.")
    return array
