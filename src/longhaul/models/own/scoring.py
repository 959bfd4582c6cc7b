"""Scores that suit any output, from sums that each sample adds to."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.own.losses import are_alike, are_classes

Array = NDArray[Any]


def comparable(output: Array, target: Array, loss: object) -> tuple[Array, Array, bool] | None:
    """The output in its target's terms and shape, the target, and whether both are classes."""
    if target.dtype.kind == "i" and not are_alike(output, target) and are_classes(output, target):
        return output.argmax(1).reshape(target.shape), target, True
    if not are_alike(output, target):
        return None
    if loss == "bce":
        return (output > 0).reshape(target.shape).astype(int), (target >= 0.5).astype(int), True
    return output.reshape(target.shape), target, False


def sample_sums(
    found: Array, truth: Array, is_classes: bool, counted: Array | None = None
) -> NDArray[np.complex128]:
    """(samples, 8): the means of the squared and the absolute error, of both sides, and moments.

    They are over the values that are `counted`, whose share comes last.
    """
    x, y = (each.reshape(len(each), -1) for each in (found, truth))
    x, y = (each.astype(np.result_type(each, np.float64)) for each in (x, y))
    shares = np.ones(len(x)) if counted is None else counted.reshape(x.shape).mean(1)

    def mean(values: Array) -> Array:
        values = values if counted is None else values * counted.reshape(x.shape)
        return np.asarray(values.mean(1) / np.where(shares > 0, shares, 1))

    error = (x != y) if is_classes else np.abs(x - y)
    mean_x, mean_y = mean(x), mean(y)
    # About each sample's own mean, so that a large offset costs no digits.
    x, y = x - mean_x[:, None], y - mean_y[:, None]
    means = [mean(each) for each in (error**2, error, abs(x) ** 2, abs(y) ** 2, x * y.conj())]
    return np.stack([*means[:2], mean_x, mean_y, *means[2:], shares], 1).astype(np.complex128)


def summary(sums: NDArray[np.complex128], is_classes: bool) -> dict[str, float | None]:
    squared, absolute, mean_x, mean_y, within_x, within_y, within_both, shares = sums.T
    total = shares.real.mean()

    def mean(values: Array) -> Any:
        return (values * shares.real).mean() / total if total else math.nan

    if is_classes:
        return {"accuracy": finite(1 - mean(absolute.real))}
    x, y = mean_x - mean(mean_x), mean_y - mean(mean_y)
    spread = math.sqrt(mean((within_x + abs(x) ** 2).real) * mean((within_y + abs(y) ** 2).real))
    both = mean((within_both + x * y.conj()).real)
    return {
        "mse": finite(mean(squared.real)),
        "mae": finite(mean(absolute.real)),
        "correlation": finite(both / spread) if spread > 0 else None,
    }


def finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None
