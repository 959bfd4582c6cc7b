"""The settings of a model of the user's, and the fields that it takes."""

from collections.abc import Collection
from typing import Annotated, Literal

from longhaul.models.settings import ModelSettings
from longhaul.own.settings import BuiltIn, EitherLoss, Fields, OwnCode, OwnLoss, Reference
from longhaul.prepare.own_dataset import INPUT, TARGET
from longhaul.prepare.samples import (
    ADDED,
    FRAMES,
    IMAGE,
    LABEL,
    LABELS,
    MAGNITUDE,
    POSITIONS,
    Shapes,
)
from longhaul.prepare.step import UnfitError

# Where the config does not say, the first of these that the samples have.
USUAL = {"input": (INPUT, FRAMES, IMAGE, MAGNITUDE), "target": (TARGET, LABELS, LABEL)}

LossName = Literal["mse", "l1", "cross_entropy", "bce"]


class OwnModel(OwnCode, ModelSettings):
    name: Reference
    input: Fields | None = None
    target: Fields | None = None
    loss: Annotated[Annotated[LossName, BuiltIn] | OwnLoss, EitherLoss] = "mse"

    @property
    def inputs(self) -> tuple[tuple[str, ...], ...]:  # type: ignore[override]
        return tuple((field,) for field in self.input) if self.input else (USUAL["input"],)

    @property
    def truths(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.target or USUAL["target"]

    def chosen(self, key: str, fields: Collection[str]) -> tuple[str, ...]:
        """The fields that `input` or `target` stands for."""
        return getattr(self, key) or tuple(f for f in USUAL[key] if f in fields)[:1]

    def check(self, shapes: Shapes, *, training: bool) -> None:
        for key in USUAL if training else ("input",):
            chosen, there = self.chosen(key, shapes), ", ".join(shapes)
            if not chosen and key == "target" and set(shapes) - set(ADDED) == {FRAMES, POSITIONS}:
                raise UnfitError(
                    f"{self.name} has no {LABELS} to learn from. Add them under fields, or by a "
                    f"patches step; or set model.target to one of {there}"
                )
            if not chosen:
                raise UnfitError(
                    f"{self.name} needs to be told its {key}. Set model.{key} to one of {there}"
                )
            for field in chosen:
                if field not in shapes:
                    raise UnfitError(
                        f"model.{key} is {field}, and the fields are {there}. Name one of those"
                    )
                if None in (shapes[field] or ()):
                    raise UnfitError(
                        f"{field} differs in size between samples, so {self.name} cannot take it "
                        "in batches. Add a step that makes them alike"
                    )
