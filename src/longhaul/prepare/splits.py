"""Dividing samples into train, val and test."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, model_validator

from longhaul.errors import LonghaulError
from longhaul.hashing import hashed
from longhaul.prepare.samples import fractions
from longhaul.prepare.step import UnfitError, describe
from longhaul.schema import Settings

Mask = NDArray[np.bool_]
Share = Annotated[float, Field(ge=0, lt=1)]


@dataclass(frozen=True)
class Population:
    """All samples: the measured ones, in C order over `grid`, and then the synthetic ones."""

    grid: tuple[int, ...]
    count: int
    positions: NDArray[np.float64] | None = None  # (count, 2)
    identities: NDArray[np.uint64] | None = None  # (count,); by default the samples' numbers
    blank: Mask | None = None  # (count,): frames that measured nothing, and are in no split

    @property
    def measured(self) -> Mask:
        return np.arange(self.count) < np.prod(self.grid)


def _one_range_is_a_list(value: Any) -> Any:
    is_flat = isinstance(value, list | tuple) and value and not isinstance(value[0], list | tuple)
    return [value] if is_flat else value


# [start, stop] counts samples. One such range for each axis of a grid makes a box.
Box = Annotated[
    tuple[tuple[NonNegativeInt, NonNegativeInt], ...],
    Field(min_length=1),
    BeforeValidator(_one_range_is_a_list),
]


class RangeSplit(Settings):
    by: Literal["range"]
    train: Box
    val: Box | None = None
    test: Box | None = None

    @model_validator(mode="after")
    def _none_is_empty(self) -> Self:
        for name, box in self._boxes().items():
            if any(start >= stop for start, stop in box):
                raise ValueError(f"leaves {name} empty: a range's stop must be above its start")
        return self

    def masks(self, population: Population) -> dict[str, Mask]:
        masks = {name: _box_mask(name, box, population) for name, box in self._boxes().items()}
        shared = np.flatnonzero(np.sum(list(masks.values()), axis=0) > 1)
        if shared.size:
            names = " and ".join(name for name, mask in masks.items() if mask[shared[0]])
            raise UnfitError(f"{names} both hold sample {shared[0]}. Make the ranges disjoint")
        return masks | {"train": masks["train"] | ~population.measured}

    def _boxes(self) -> dict[str, Box]:
        boxes = {"train": self.train, "val": self.val, "test": self.test}
        return {name: box for name, box in boxes.items() if box}


def _box_mask(name: str, box: Box, population: Population) -> Mask:
    grid = population.grid if len(box) > 1 else (int(np.prod(population.grid)),)
    if len(box) != len(grid) or any(stop > n for (_, stop), n in zip(box, grid, strict=True)):
        raise UnfitError(
            f"{name} reaches outside the {describe(population.grid)} samples. Shorten its range"
        )
    inside = np.zeros(grid, bool)
    inside[tuple(slice(*limits) for limits in box)] = True
    return np.pad(inside.ravel(), (0, population.count - inside.size))


class RegionSplit(Settings):
    """The last share `test` of the scan, less a gap, is held out. The band before it validates."""

    by: Literal["region"]
    axis: Literal["rows", "columns"] = "rows"
    test: Share
    gap_px: NonNegativeFloat = 0.0
    val: Share = 0.1  # of the region that is not held out

    def masks(self, population: Population) -> dict[str, Mask]:
        if population.positions is None:
            raise UnfitError("a split by region needs the field positions. Add it")
        axis = 0 if self.axis == "rows" else 1
        measured, place = population.measured, population.positions[:, axis]
        # Synthetic samples do not move the boundaries.
        place = place.clip(place[measured].min(), place[measured].max())
        share = fractions(place)
        cut = round(1 - self.test, 9)
        val_start = round(cut * (1 - self.val), 9)
        masks = {"train": share < val_start}
        if self.val:
            masks["val"] = measured & (share >= val_start) & (share < cut)
        if self.test:
            beyond_px = np.round(place - place.min() - cut * np.ptp(place), 6)
            masks["test"] = measured & (share >= cut) & (beyond_px >= self.gap_px)
        return masks


class RandomSplit(Settings):
    """Each sample draws its own lot, so adding samples moves none."""

    by: Literal["random"]
    val: Share = 0.1
    test: Share = 0.1
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @model_validator(mode="after")
    def _train_is_left(self) -> Self:
        if self.val + self.test >= 1:
            raise ValueError("leaves train empty: val and test must add up to less than 1")
        return self

    def masks(self, population: Population) -> dict[str, Mask]:
        identities = population.identities
        if identities is None:
            identities = np.arange(population.count, dtype=np.uint64)
        words = hashed(identities, f"split {self.seed}")
        lots = np.where(population.measured, (words >> 11) / 2**53, 1.0)
        masks = {"train": lots >= self.test + self.val}
        if self.val:
            masks["val"] = (lots >= self.test) & (lots < self.test + self.val)
        if self.test:
            masks["test"] = lots < self.test
        return masks


Split = Annotated[RangeSplit | RegionSplit | RandomSplit, Field(discriminator="by")]


def split_masks(dataset: str, split: Split, population: Population) -> dict[str, Mask]:
    """A mask (count,) for each split that is asked for. None of them is empty."""
    try:
        masks = split.masks(population)
    except UnfitError as error:
        raise LonghaulError(f"datasets.{dataset}.split: {error}.") from None
    for name, mask in masks.items():
        if mask.any() and population.blank is not None:
            mask &= ~population.blank
            if not mask.any():
                raise LonghaulError(
                    f"datasets.{dataset}.split leaves {name} empty: all of its frames are blank, "
                    "as when a scan was aborted. Give it a larger share, or move it."
                )
        if not mask.any():
            raise LonghaulError(
                f"datasets.{dataset}.split leaves {name} empty: none of the "
                f"{population.count:,} samples falls in it. Give it a larger share, or a "
                "smaller gap."
            )
    return masks


def learnt_from(masks: dict[str, Mask]) -> Mask:
    """The samples that may help to make labels."""
    return np.asarray(masks["train"] | masks.get("val", False))


def require_labels(dataset: str, masks: dict[str, Mask], labelled: Mask) -> None:
    for name in ("train", "val"):
        if name in masks and not (masks[name] & labelled).any():
            raise LonghaulError(
                f"datasets.{dataset}.split leaves {name} empty: its samples lie outside the rows "
                "and columns of the reconstruct step, so they have no labels. Move the split, or "
                "widen the step."
            )
