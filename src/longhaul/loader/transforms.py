"""Transforms that the loader applies to each batch.

A transform takes a batch and its `Draws`, and returns a new batch without modifying its input.
Image transforms take fields of shape (n, ..., H, W) and treat each sample independently.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.loader.draws import Draws
from longhaul.loader.graphs import node_offsets
from longhaul.shards import Ragged, Sparse

__all__ = [
    "Brightness",
    "Concatenate",
    "CropOrPad",
    "Draws",
    "FlipAndTurn",
    "Labels",
    "Normalise",
    "Pad",
    "Tile",
    "Transform",
]

Array = NDArray[Any]
Batch = dict[str, Any]
Transform = Callable[[Batch, Draws], Batch]

PAIR = ("image", "label")
NORMALISATIONS = ("zero_centered", "zero_one", "standard_score")
LOSSES = ("bce", "multilabel_bce", "ssce", "ssce_dice")


def apply_transforms(batch: Batch, transforms: Iterable[Transform], draws: Draws) -> Batch:
    for transform in transforms:
        batch = transform(batch, draws)
        if batch is None:
            name = getattr(transform, "__name__", type(transform).__name__)
            raise LonghaulError(f"The transform {name} gave None. Have it return the new batch.")
    return batch


@dataclass(frozen=True)
class Normalise:
    """Normalise to float32 by `method`.

    zero_centered is x/127.5 − 1, zero_one is x/255, and standard_score uses each sample's own mean
    and standard deviation.
    """

    method: str
    _: KW_ONLY
    field: str = "image"

    def __post_init__(self) -> None:
        _check_choice("Normalise", self.method, NORMALISATIONS)

    def __call__(self, batch: Batch, draws: Draws | None = None) -> Batch:
        values = _real(self, batch, self.field).astype(np.float32, order="C")
        if self.method == "zero_centered":
            values /= 127.5
            values -= 1
        elif self.method == "zero_one":
            values /= 255
        else:
            # Per sample, so that the order of summation cannot depend on the batch.
            for sample in values:
                sample -= sample.mean(dtype=np.float64)
                std = sample.std(dtype=np.float64, ddof=1) if sample.size > 1 else 0
                sample /= std or 1
        return batch | {self.field: values}


@dataclass(frozen=True)
class Brightness:
    """Convert to float32, and add `delta` to each sample with the given probability."""

    delta: float = 0.2
    _: KW_ONLY
    probability: float = 0.5
    field: str = "image"

    def __post_init__(self) -> None:
        if not 0 <= self.probability <= 1:
            raise LonghaulError(f"Brightness: probability is {self.probability}. Use 0 to 1.")

    def __call__(self, batch: Batch, draws: Draws) -> Batch:
        values = _real(self, batch, self.field).astype(np.float32)
        values[draws.uniform(f"brightness {self.field}") < self.probability] += self.delta
        return batch | {self.field: values}


@dataclass(frozen=True)
class FlipAndTurn:
    """Randomly flip and rotate by 90° steps, the same way in all fields. Non-square: 180° steps."""

    _: KW_ONLY
    fields: Sequence[str] = PAIR

    def __call__(self, batch: Batch, draws: Draws) -> Batch:
        images = _images(self, batch, self.fields)
        flips, turns = np.divmod(draws.integers(f"symmetry {sorted(images)}", 8), 4)
        if any(values.shape[-2] != values.shape[-1] for values in images.values()):
            turns = turns % 2 * 2
        turned = {name: np.empty(values.shape, values.dtype) for name, values in images.items()}
        for name, values in images.items():
            for row, sample in enumerate(values):
                flipped = sample[..., ::-1] if flips[row] else sample
                turned[name][row] = np.rot90(flipped, turns[row], (-2, -1))
        return batch | turned


@dataclass(frozen=True)
class CropOrPad:
    """Crop or zero-pad images to `shape`, (H, W).

    The crop is centred or, with `random`, at a random position that is the same in all fields.
    """

    shape: Sequence[int]
    _: KW_ONLY
    random: bool = False
    fields: Sequence[str] = PAIR

    def __post_init__(self) -> None:
        _check_shape("CropOrPad", self.shape)

    def __call__(self, batch: Batch, draws: Draws | None = None) -> Batch:
        images = _images(self, batch, self.fields)
        if len({values.shape[-2:] for values in images.values()}) > 1:
            shapes = ", ".join(f"{name} is {values.shape}" for name, values in images.items())
            raise LonghaulError(f"CropOrPad: {shapes}. Give them the same last two axes.")
        return batch | {name: self._fitted(values, draws) for name, values in images.items()}

    def _fitted(self, values: Array, draws: Draws | None) -> Array:
        (height, width), (rows, columns) = self.shape, values.shape[-2:]
        kept_rows, kept_columns = min(height, rows), min(width, columns)
        tops = self._starts("top", rows - kept_rows, len(values), draws)
        lefts = self._starts("left", columns - kept_columns, len(values), draws)
        fitted = np.zeros((*values.shape[:-2], height, width), values.dtype)
        inside = fitted[..., (height - kept_rows) // 2 :, (width - kept_columns) // 2 :]
        for row, (top, left) in enumerate(zip(tops, lefts, strict=True)):
            kept = values[row, ..., top : top + kept_rows, left : left + kept_columns]
            inside[row, ..., :kept_rows, :kept_columns] = kept
        return fitted

    def _starts(self, side: str, spare: int, count: int, draws: Draws | None) -> Array:
        if not self.random:
            return np.full(count, spare // 2)
        if draws is None:
            raise LonghaulError("CropOrPad(random=True) needs the batch's draws. Pass them.")
        return draws.integers(f"crop {side} {sorted(self.fields)}", spare + 1)


@dataclass(frozen=True)
class Tile:
    """Repeat images down and to the right to fill `shape`, (H, W). Longer sides are not cropped."""

    shape: Sequence[int]
    _: KW_ONLY
    fields: Sequence[str] = PAIR

    def __post_init__(self) -> None:
        _check_shape("Tile", self.shape)

    def __call__(self, batch: Batch, draws: Draws | None = None) -> Batch:
        tiled = _images(self, batch, self.fields)
        for name, values in tiled.items():
            for axis, size in zip((-2, -1), self.shape, strict=True):
                if size > values.shape[axis]:
                    values = values.take(np.arange(size), axis, mode="wrap")
            tiled[name] = values
        return batch | tiled


@dataclass(frozen=True)
class Labels:
    """Convert class indices, (n, H, W) or (n, 1, H, W), to the target format of a loss.

    bce: float32 (n, 1, H, W). multilabel_bce: float32 (n, num_classes, H, W), one-hot.
    ssce and ssce_dice: int64 (n, H, W).
    """

    loss: str
    num_classes: int = 2
    _: KW_ONLY
    field: str = "label"

    def __post_init__(self) -> None:
        _check_choice("Labels", self.loss, LOSSES)
        if self.num_classes < 2 or (self.loss == "bce" and self.num_classes > 2):
            raise LonghaulError(
                f"Labels: num_classes is {self.num_classes}. Count the background too: bce takes "
                "2, and the other losses 2 or more."
            )

    def __call__(self, batch: Batch, draws: Draws | None = None) -> Batch:
        indices = self._class_indices(_real(self, batch, self.field))
        if self.loss in ("ssce", "ssce_dice"):
            return batch | {self.field: indices.astype(np.int64)}
        classes = np.arange(1 if self.loss == "bce" else 0, self.num_classes)
        planes = indices[:, np.newaxis] == classes[:, np.newaxis, np.newaxis]
        return batch | {self.field: planes.astype(np.float32)}

    def _class_indices(self, values: Array) -> Array:
        subject = f"Labels: field {self.field!r}"
        if values.ndim < 3 or values.shape[1:-2] not in ((), (1,)):
            raise LonghaulError(
                f"{subject} has samples of shape {values.shape[1:]}. Give one class index for "
                "each pixel, as (H, W) or (1, H, W)."
            )
        fits = (values >= 0) & (values < self.num_classes)
        if values.dtype.kind == "f":
            fits &= values == np.floor(values)
        if not fits.all():
            raise LonghaulError(
                f"{subject} holds {values[~fits][0]}, but num_classes is {self.num_classes}. "
                f"Number the classes from 0 to {self.num_classes - 1}, or raise num_classes."
            )
        return values.reshape(len(values), *values.shape[-2:])


@dataclass(frozen=True)
class Pad:
    """Pad a ragged or sparse field into one array, and add `<field>_mask`, False on padding.

    An axis that is None in `shape` takes the batch's largest size, as all do by default.
    """

    field: str
    shape: tuple[int | None, ...] | None = None
    _: KW_ONLY
    fill: float = 0

    def __call__(self, batch: Batch, draws: Draws | None = None) -> Batch:
        values = _any_field(self, batch, self.field)
        if not isinstance(values, Ragged | Sparse):
            raise LonghaulError(f"Pad: field {self.field!r} is not ragged or sparse. Leave it out.")
        padded, mask = values.padded(self.shape, self.fill)
        return batch | {self.field: padded, f"{self.field}_mask": mask}


@dataclass(frozen=True)
class Concatenate:
    """Concatenate a ragged field's samples, and add `<field>_owner`, each slice's sample index.

    If the field holds row indices into the field `nodes`, as a graph's edges do, each sample's
    indices are offset by the rows of the samples before it. `nodes=False` turns that off.
    """

    field: str
    axis: int = 0
    _: KW_ONLY
    nodes: str | bool | None = None

    def __call__(self, batch: Batch, draws: Draws | None = None) -> Batch:
        values = _any_field(self, batch, self.field)
        if not isinstance(values, Ragged):
            raise LonghaulError(f"Concatenate: field {self.field!r} is not ragged. Leave it out.")
        if (offsets := node_offsets(batch, self.field, self.nodes)) is not None:
            raised = values.values.astype(np.int64) + offsets.repeat(np.diff(values.offsets))
            values = replace(values, values=raised)
        joined, owner = values.concatenated(self.axis)
        return batch | {self.field: joined, f"{self.field}_owner": owner}


def _any_field(transform: object, batch: Mapping[str, Any], name: str) -> Any:
    subject = type(transform).__name__
    if not isinstance(batch, Mapping):
        raise LonghaulError(f"{subject} needs named fields. Have the dataset give dicts.")
    if name not in batch:
        raise LonghaulError(
            f"{subject}: the batch has no field {name!r}. Name one of: {', '.join(batch)}."
        )
    return batch[name]


def _field(transform: object, batch: Mapping[str, Any], name: str) -> Array:
    subject, values = type(transform).__name__, _any_field(transform, batch, name)
    if not isinstance(values, np.ndarray) or values.ndim < 2:
        raise LonghaulError(
            f"{subject}: field {name!r} is not a batch of arrays. Pad it, or name another."
        )
    return values


def _real(transform: object, batch: Mapping[str, Any], name: str) -> Array:
    values = _field(transform, batch, name)
    if values.dtype.kind not in "biuf":
        raise LonghaulError(
            f"{type(transform).__name__}: field {name!r} is {values.dtype}. Give real numbers."
        )
    return values


def _images(transform: object, batch: Mapping[str, Any], names: Sequence[str]) -> dict[str, Array]:
    subject = type(transform).__name__
    if isinstance(names, str):
        raise LonghaulError(f"{subject}: fields takes a list of names, such as [{names!r}].")
    images = {name: _field(transform, batch, name) for name in names}
    for name, values in images.items():
        if values.ndim < 3 or 0 in values.shape[-2:]:
            raise LonghaulError(
                f"{subject}: field {name!r} has samples of shape {values.shape[1:]}. "
                "Give images, with rows and columns as the last two axes."
            )
    return images


def _check_choice(subject: str, given: str, choices: Sequence[str]) -> None:
    if given not in choices:
        raise LonghaulError(f"{subject} does not know {given!r}. Use one of: {', '.join(choices)}.")


def _check_shape(subject: str, shape: Sequence[int]) -> None:
    sides = np.asarray(shape)
    if sides.shape != (2,) or sides.dtype.kind not in "iu" or sides.min() < 1:
        raise LonghaulError(f"{subject}: shape is {shape}. Give (rows, columns), without channels.")
