"""The settings of a user's model, and the fields that it takes."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import model_validator

from longhaul.models.custom import lightning
from longhaul.models.settings import InferSettings, ModelSettings
from longhaul.prepare.ragged import varying_axes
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
from longhaul.prepare.user_dataset import INPUT, TARGET
from longhaul.schema import Name
from longhaul.stage import REGRESSION, USER_LOSS
from longhaul.training.settings import TrainSettings
from longhaul.usercode.settings import (
    BuiltIn,
    EitherLoss,
    Fields,
    Named,
    Reference,
    UserCode,
    UserLoss,
    split,
)

# Where the config does not say, the first of these that the samples have.
USUAL = {"input": (INPUT, FRAMES, IMAGE, MAGNITUDE), "target": (TARGET, LABELS, LABEL)}
# Endings that make an input from a ragged field's name: each row's sample, and where samples start.
OWNER, PTR = "_owner", "_ptr"

LossName = Literal["mse", "l1", "cross_entropy", "bce"]


def stored_field(name: str, fields: Collection[str]) -> str:
    """The field that an input comes from: itself, or `z` for `z_owner` and `z_ptr`."""
    stems = (name, name.removesuffix(OWNER), name.removesuffix(PTR))
    return next((stem for stem in stems if stem in fields), name)


class CustomModelSettings(UserCode, ModelSettings):
    name: Reference
    input: Fields | None = None
    target: Fields | None = None
    loss: Annotated[Annotated[LossName, BuiltIn] | UserLoss, EitherLoss] = "mse"
    step: Named | None = None
    # For a ragged field of node indices, the field whose rows they count; false if it holds none.
    node_indices: dict[Name, Name | Literal[False]] | None = None

    @model_validator(mode="after")
    def _has_one_source_of_loss(self) -> Self:
        if self.step and self.loss != "mse":
            raise ValueError("has both a loss and a step, which returns the loss. Remove one")
        return self

    @property
    def scores_by_batch(self) -> bool:
        return bool(self.step) or not isinstance(self.loss, str)

    def infers_in_place(self, infer: InferSettings) -> bool:
        return True

    def version_scope(self, stage: str) -> str:
        if stage == "train":
            return self.name if isinstance(self.loss, str) else USER_LOSS
        return self.name if self.loss in ("cross_entropy", "bce") else REGRESSION

    def check_code(self, files: Mapping[str, Path], train: TrainSettings) -> None:
        file, name = split(self.name)
        if file in files:
            methods = set(lightning.methods_in_source(files[file], file, name))
            lightning.refuse_unused_hooks(
                self.name, methods, has_step=bool(self.step), has_optimizer=bool(train.optimizer)
            )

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
            if not chosen and key == "target" and self.step:
                continue
            if not chosen and key == "target" and set(shapes) - set(ADDED) == {FRAMES, POSITIONS}:
                raise UnfitError(
                    f"{self.name} has no {LABELS} to learn from. Add them under fields, or by a "
                    f"patches step; or set model.target to one of {there}"
                )
            if not chosen:
                raise UnfitError(
                    f"{self.name} needs to be told its {key}. Set model.{key} to one of {there}"
                )
            for name in chosen:
                field = stored_field(name, shapes) if key == "input" else name
                if field not in shapes:
                    raise UnfitError(
                        f"model.{key} is {field}, and the fields are {there}. Name one of those"
                    )
                axes = varying_axes(shapes[field])
                if axes[1:] or (key == "target" and any(axes)):
                    which = "its first axis" if key == "target" else "one axis"
                    raise UnfitError(
                        f"{field} differs in size between samples on more than {which}, so "
                        f"{self.name} cannot take it in batches. Add a step that makes them alike"
                    )
                if training and name != field and shapes[field] is not None and not axes:
                    raise UnfitError(
                        f"model.input has {name}, but {field} is not ragged. Remove it"
                    )
        for field, nodes in (self.node_indices or {}).items() if training else ():
            if shapes.get(field, ()) is not None and not varying_axes(shapes.get(field)):
                raise UnfitError(f"model.node_indices has {field}, which is no ragged field")
            if nodes and shapes.get(nodes, ()) == ():
                raise UnfitError(
                    f"model.node_indices names {nodes}, which is no field with a row for each "
                    f"node. The fields are {', '.join(shapes)}"
                )
