"""The built-in scores of a user's model: errors, accuracy and correlation."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.custom.losses import are_alike, are_classes, squeezed

Array = NDArray[Any]

# A variance below this share of the sum of squares is rounding.
CONSTANT_WITHIN = 1e-12
# Stands for any label that is no class, such as the `ignore_index` of a user's loss.
IGNORED = -1


def comparable(output: Array, target: Array, loss: object) -> tuple[Array, Array, bool] | None:
    """The output in its target's terms and shape, the target, and whether both are classes."""
    if target.dtype.kind == "i" and not are_alike(output, target) and are_classes(output, target):
        labels = np.where((target >= 0) & (target < output.shape[1]), target, IGNORED)
        return output.argmax(1).reshape(target.shape), labels, True
    if not are_alike(output, target):
        return None
    if loss == "bce":
        return (output > 0).reshape(target.shape).astype(int), (target >= 0.5).astype(int), True
    return output.reshape(target.shape), target, False


def sample_errors(
    found: Array, truth: Array, is_classes: bool, counted: Array | None = None
) -> NDArray[np.float64]:
    """(samples, 3): the MSE and the MAE of the `counted` values, and their share of all."""
    x, y = (_wide(each).reshape(len(each), -1) for each in (found, truth))
    if is_classes:
        counted = (y != IGNORED) & (True if counted is None else counted.reshape(y.shape))
    shares = np.ones(len(x)) if counted is None else counted.reshape(x.shape).mean(1)

    def mean(values: Array) -> Array:
        values = values if counted is None else values * counted.reshape(x.shape)
        return np.asarray(values.mean(1) / np.where(shares > 0, shares, 1))

    error = (x != y) if is_classes else np.abs(x - y)
    return np.stack([mean(error**2), mean(error), shares], 1)


def ragged_errors(found: Array, truth: Array, is_classes: bool, sizes: Array) -> Array:
    """As `sample_errors`, for concatenated samples of `sizes` rows, weighted by those rows."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    rows = sample_errors(found, truth, is_classes) if len(owners) else np.zeros((0, 3))
    *sums, weights = (
        np.bincount(owners, each * rows[:, 2], len(sizes)) for each in (*rows.T[:2], 1)
    )
    return np.stack([*(each / np.where(weights, weights, 1) for each in sums), weights], 1)


def summary(errors: NDArray[np.float64], is_classes: bool) -> dict[str, float | None]:
    squared, absolute, shares = errors.T

    def mean(values: Array) -> Any:
        return (values * shares).mean() / shares.mean() if shares.any() else math.nan

    if is_classes:
        return {"accuracy": finite(1 - mean(absolute))}
    return {"mse": finite(mean(squared)), "mae": finite(mean(absolute))}


class Correlation:
    """Pearson's correlation across samples, accumulated batch by batch.

    Each component or pixel has its own mean over the samples removed. Otherwise a model that
    ignores its input would score nearly 1, just by learning the mean vector or the mean image.
    A vector scores the mean over its components. An image pools its pixels, and scores the mean
    over any channels or slices.
    """

    def __init__(self) -> None:
        self._origins: list[Array] = []
        self._sums: list[Any] = [0] * 6

    def update(self, found: Array, truth: Array, counted: Array | None = None) -> None:
        shape = squeezed(truth.shape)
        pixels = math.prod(shape[-2:]) if len(shape) > 2 else 1
        x, y = (_wide(each).reshape(len(truth), -1, pixels) for each in (found, truth))
        weights = np.ones((len(x), 1, 1)) if counted is None else counted.reshape(x.shape)
        # About the first sample, so that a large offset costs no digits.
        self._origins = self._origins or [x[0].copy(), y[0].copy()]
        x, y = (x - self._origins[0]) * weights, (y - self._origins[1]) * weights
        terms = (weights, x, y, abs(x) ** 2, abs(y) ** 2, (x * y.conj()).real)
        self._sums = [total + term.sum(0) for total, term in zip(self._sums, terms, strict=True)]

    def compute(self) -> float | None:
        """None if either side never varies. A component predicted as a constant scores 0."""
        count, x, y, xx, yy, xy = self._sums
        count = np.maximum(count, 1)
        variance_x, variance_y, covariance = (
            (products - (a * b.conj()).real / count).sum(1)
            for products, a, b in ((xx, x, x), (yy, y, y), (xy, x, y))
        )
        varies = variance_y > CONSTANT_WITHIN * yy.sum(1)
        spread = np.sqrt(np.maximum(variance_x * variance_y, 0))[varies]
        if not spread.any() or not np.isfinite(covariance).all():
            return None
        return finite(np.mean(covariance[varies] / np.where(spread > 0, spread, np.inf)))


def finite(value: Any) -> float | None:
    return float(value) if math.isfinite(value) else None


def _wide(values: Array) -> Array:
    return values.astype(np.result_type(values, np.float64))
