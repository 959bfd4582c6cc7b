"""Validates the batches given to `write_shard`: all must have the same dense fields."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards.format import Array, Field, check_field_names
from longhaul.shards.values import ConversionError, holds_every_value, to_value


def infer_fields(path: Path, batch: Mapping[str, Array]) -> dict[str, Field]:
    """Return the fields of `batch`, sorted by name, with native byte order."""
    check_field_names(path, list(batch))
    arrays = {name: _as_numbers(path, name, batch[name]) for name in sorted(batch)}
    return {name: Field(array.dtype, array.shape[1:]) for name, array in arrays.items()}


def fit_batch(
    path: Path, batch: Mapping[str, Array], fields: Mapping[str, Field]
) -> tuple[dict[str, Array], int]:
    """Check `batch` against `fields`. Return its arrays, each (count, *field.shape), and count.

    The arrays are not cast, but each can be cast to its field's dtype without loss.
    """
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
    try:
        array = to_value(values)
    except ConversionError as error:
        raise LonghaulError(f"{subject} {error.problem}. {error.hint}.") from error.__cause__
    if not isinstance(array, np.ndarray):
        raise LonghaulError(f"{subject} is text or sparse. Store it with write().")
    if array.ndim == 0:
        raise LonghaulError(f"{subject} is a single number. Put the samples on its first axis.")
    return array
