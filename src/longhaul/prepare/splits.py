"""The kinds of split, which divide the samples into train, val and test."""

import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    field_validator,
    model_validator,
)

from longhaul.errors import LonghaulError
from longhaul.hashing import hashed
from longhaul.prepare.samples import fractions
from longhaul.prepare.step import UnfitError, describe
from longhaul.schema import Name, Settings

Mask = NDArray[np.bool_]
Indices = NDArray[np.int64]
Share = Annotated[float, Field(ge=0, lt=1)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


@dataclass(frozen=True)
class Population:
    """All samples: the measured ones, in C order over `grid`, and then the synthetic ones."""

    grid: tuple[int, ...]
    count: int
    positions: NDArray[np.float64] | None = None  # (count, 2)
    identities: NDArray[np.uint64] | None = None  # (count,); by default the samples' numbers
    blank: Mask | None = None  # (count,): frames that measured nothing, and are in no split
    groups: NDArray[np.uint64] | None = None  # (count,): equal for the samples of one group

    @property
    def measured(self) -> Mask:
        return np.arange(self.count) < np.prod(self.grid)

    @property
    def ids(self) -> NDArray[np.uint64]:
        return (
            np.arange(self.count, dtype=np.uint64) if self.identities is None else self.identities
        )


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
    """Holds out the last fraction `test` of a scan, minus a gap. The band before it validates."""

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
    """Assigns each sample by a hash of its identity, so adding samples moves none."""

    by: Literal["random"]
    val: Share = 0.1
    test: Share = 0.1
    seed: Seed = 0

    @model_validator(mode="after")
    def _train_is_left(self) -> Self:
        if self.val + self.test >= 1:
            raise ValueError("leaves train empty: val and test must add up to less than 1")
        return self

    def masks(self, population: Population) -> dict[str, Mask]:
        words = hashed(population.ids, f"split {self.seed}")
        lots = np.where(population.measured, (words >> 11) / 2**53, 1.0)
        masks = {"train": lots >= self.test + self.val}
        if self.val:
            masks["val"] = (lots >= self.test) & (lots < self.test + self.val)
        if self.test:
            masks["test"] = lots < self.test
        return masks


class ShuffledSplit(Settings):
    """Shuffles the groups and counts them off, so even a few groups fill every split.

    Without `group`, each sample is a group of its own.
    """

    group: Name | None = None  # the field whose value a group's samples share
    pattern: str | None = None  # a regular expression for the part of that value that counts
    val: Share = 0.1
    seed: Seed = 0

    @field_validator("pattern")
    @classmethod
    def _is_a_regular_expression(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern

    @model_validator(mode="after")
    def _pattern_has_a_group(self) -> Self:
        if self.pattern is not None and not self.group:
            raise ValueError("has a pattern, but no field to match it in. Set group")
        return self

    def masks(self, population: Population) -> dict[str, Mask]:
        groups, measured = population.groups if self.group else population.ids, population.measured
        if groups is None:
            raise UnfitError(
                "groups are read from the prepared samples, so they cannot hold frames out of a "
                "reconstruct step. Split by region"
            )
        distinct, of_sample = np.unique(groups[measured], return_inverse=True)
        order = np.argsort(hashed(distinct, f"split {self.seed}"))
        test, val = self._held_out(order)
        if len(test) + len(val) >= len(order) or (self.val and not len(val)):
            raise UnfitError(
                f"there are only {len(order)} {'groups' if self.group else 'samples'}, too few to "
                "leave any for training. Hold out less, or check `group`"
            )
        masks = {"train": np.ones(population.count, bool)}
        for name, chosen in {"val": val, "test": test}.items():
            if len(chosen):
                masks[name] = np.zeros(population.count, bool)
                masks[name][measured] = np.isin(of_sample, chosen)
                masks["train"] &= ~masks[name]
        return masks

    def _held_out(self, order: Indices) -> tuple[Indices, Indices]:
        """The groups for test and for val, among the shuffled ones."""
        raise NotImplementedError


class GroupSplit(ShuffledSplit):
    """`val` and `test` are fractions of the groups."""

    by: Literal["group"]
    group: Name
    test: Share = 0.1

    def _held_out(self, order: Indices) -> tuple[Indices, Indices]:
        test, val = (_count_of(share, len(order)) for share in (self.test, self.val))
        return order[:test], order[test : test + val]


class KFoldSplit(ShuffledSplit):
    """One fold is the test split, and the fraction `val` of the other groups validates."""

    by: Literal["kfold"]
    folds: Annotated[int, Field(ge=2, le=10**6)] = 5
    fold: NonNegativeInt = 0

    @model_validator(mode="after")
    def _fold_exists(self) -> Self:
        if self.fold >= self.folds:
            raise ValueError(f"has {self.folds} folds. Set fold to one of 0 to {self.folds - 1}")
        return self

    @property
    def test(self) -> float:
        return 1 / self.folds

    def _held_out(self, order: Indices) -> tuple[Indices, Indices]:
        if len(order) < self.folds:
            raise UnfitError(
                f"{len(order)} {'groups' if self.group else 'samples'} cannot make {self.folds} "
                "folds. Lower folds"
            )
        folds = np.array_split(order, self.folds)
        # From the next fold on, so that each fold validates on other groups.
        others = np.concatenate([*folds[self.fold + 1 :], *folds[: self.fold]])
        return folds[self.fold], others[: _count_of(self.val, len(others))]


def _count_of(share: float, total: int) -> int:
    return max(round(share * total), 1) if share else 0


Split = Annotated[
    RangeSplit | RegionSplit | RandomSplit | GroupSplit | KFoldSplit, Field(discriminator="by")
]


def is_grouped(split: Split | None) -> bool:
    """Whether it needs a field's values, and so can be made only from prepared samples."""
    return isinstance(split, ShuffledSplit) and split.group is not None


def split_masks(dataset: str, split: Split, population: Population) -> dict[str, Mask]:
    """Returns a mask (count,) for each requested split. An empty split is an error."""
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


def train_or_val(masks: dict[str, Mask]) -> Mask:
    """The training and validation samples. Only these may be used to make labels."""
    return np.asarray(masks["train"] | masks.get("val", False))


def require_labels(dataset: str, masks: dict[str, Mask], labelled: Mask) -> None:
    for name in ("train", "val"):
        if name in masks and not (masks[name] & labelled).any():
            raise LonghaulError(
                f"datasets.{dataset}.split leaves {name} empty: its samples lie outside the rows "
                "and columns of the reconstruct step, so they have no labels. Move the split, or "
                "widen the step."
            )
