"""The weights by which training samples are drawn, for `train.sample_weights` and `balance_by`."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset
from longhaul.training.settings import TrainSettings


def sampling_weights(
    train: Dataset, settings: TrainSettings, label: str
) -> NDArray[np.float64] | None:
    """None for a plain shuffle. `label` is the place of the settings in the config."""
    if not (settings.sample_weights or settings.balance_by):
        return None
    weights = np.ones(len(train))
    if field := settings.sample_weights:
        weights = _column(train, field, f"{label}.sample_weights", "biuf").astype(np.float64)
        if not (weights >= 0).all() or not 0 < weights.sum() < np.inf:
            raise LonghaulError(
                f"{label}.sample_weights: {field} must be finite and not negative, and not 0 in "
                "all training samples. Correct that field."
            )
    if field := settings.balance_by:
        values = _column(train, field, f"{label}.balance_by", "biuU")
        _, classes = np.unique(values, return_inverse=True)
        totals = np.bincount(classes, weights)[classes]
        weights = weights / np.where(totals > 0, totals, 1)
    return weights


def _column(train: Dataset, name: str, label: str, kinds: str) -> NDArray[Any]:
    if name not in train.fields:
        raise LonghaulError(
            f"{label} is {name}, and the fields are {', '.join(train.fields)}. Name one of those."
        )
    field = train.fields[name]
    if field.dtype.kind not in kinds or field.kind == "sparse" or set(field.shape) - {1}:
        wanted = "real number" if "f" in kinds else "integer or text"
        raise LonghaulError(
            f"{label} is {name}, which holds {field}. Name a field with one {wanted} for each "
            "sample; a Python step can add one."
        )
    return np.asarray(train[name]).reshape(-1)
