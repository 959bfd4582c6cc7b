"""Dice and IoU, from counts of pixels."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.unet.settings import IGNORED


def pixel_counts(
    predicted: NDArray[np.uint8], truth: NDArray[np.uint8] | None, num_classes: int
) -> NDArray[np.int64]:
    """(3, K): each class's pixels in the prediction, in the truth, and in both.

    Pixels that the truth marks as `IGNORED` are in none of the counts.
    """
    if truth is not None:
        predicted, truth = predicted[truth != IGNORED], truth[truth != IGNORED]
    groups = [predicted, *([] if truth is None else [truth, truth[truth == predicted]])]
    counts = np.zeros((3, num_classes), np.int64)
    for row, classes in enumerate(groups):
        counts[row] = np.bincount(classes.ravel(), minlength=num_classes)
    return counts


def overlaps(counts: NDArray[np.int64]) -> dict[str, NDArray[np.float64]]:
    """(..., 3, K) → Dice and IoU (..., K). They are NaN for a class that is in neither."""
    predicted, true, both = np.moveaxis(counts, -2, 0)
    with np.errstate(invalid="ignore"):
        return {"dice": 2 * both / (predicted + true), "iou": both / (predicted + true - both)}


def foreground_mean(scores: NDArray[np.float64]) -> float | None:
    """The mean over the foreground classes that have a score."""
    scored = scores[1:][~np.isnan(scores[1:])]
    return float(scored.mean()) if scored.size else None


def summary(counts: NDArray[np.int64], *, has_masks: bool) -> dict[str, Any]:
    """For metrics.json, from the counts (3, K) of all images together."""
    predicted, true, both = counts / counts[0].sum()
    columns = {"predicted_share": predicted}
    metrics: dict[str, Any] = dict.fromkeys(("dice", "iou", "accuracy"))
    if has_masks:
        columns = overlaps(counts) | columns | {"true_share": true}
        metrics = {name: foreground_mean(columns[name]) for name in ("dice", "iou")}
        metrics["accuracy"] = float(both.sum())
    classes = {
        str(n): {name: None if np.isnan(of[n]) else float(of[n]) for name, of in columns.items()}
        for n in range(len(predicted))
    }
    return metrics | {"classes": classes}
