"""Settings of optimizers and learning rate schedulers. Planning reads these, so no torch."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    model_validator,
)

from longhaul.schema import VERBATIM, Settings
from longhaul.training.finetuning_settings import Patterns
from longhaul.usercode.settings import Params, Reference, UserCode, is_reference
from longhaul.usercode.syntax import nearest

OPTIMIZERS, SCHEDULERS = "torch.optim", "torch.optim.lr_scheduler"
# The classes that may be named without their module, so that planning notices a typo.
SHORT_NAMES = {
    OPTIMIZERS: (
        "SGD", "Adam", "AdamW", "RMSprop", "Adagrad", "Adadelta", "Adafactor", "Adamax", "ASGD",
        "LBFGS", "Muon", "NAdam", "RAdam", "Rprop",
    ),
    SCHEDULERS: (
        "StepLR", "MultiStepLR", "ExponentialLR", "CosineAnnealingLR", "OneCycleLR", "CyclicLR",
        "CosineAnnealingWarmRestarts", "ReduceLROnPlateau", "LinearLR", "PolynomialLR",
        "ConstantLR",
    ),
}  # fmt: skip


def with_module(module: str, name: Any) -> Any:
    """Expands `sgd` to `torch.optim:SGD`. A full reference is left as it is."""
    if is_reference(name) or not isinstance(name, str):
        return name
    known: Sequence[str] = SHORT_NAMES[module]
    if found := [each for each in known if each.lower() == name.lower()]:
        return f"{module}:{found[0]}"
    raise ValueError(
        f"is {name}, which is not in {module}. {nearest(name, list(known), '')} Name any other as "
        "file.py:name or package.module:name"
    )


def _not_empty(group: "ParamGroup") -> "ParamGroup":
    if not group.match and group.max_ndim is None:
        raise ValueError("matches nothing. Choose its parameters by match or max_ndim")
    if taken := group.params.keys() & {"lr", "weight_decay", "params"}:
        raise ValueError(f"has {min(taken)} in its params. Move it up, beside match")
    return group


class OptimizerSettings(UserCode):
    name: Annotated[Reference, BeforeValidator(partial(with_module, OPTIMIZERS))]
    # The parameters that it updates. By default, all that no earlier optimizer has.
    match: Patterns = None


class ParamGroup(Settings):
    match: Patterns = None
    max_ndim: NonNegativeInt | None = None
    lr: PositiveFloat | None = None
    weight_decay: NonNegativeFloat | None = None
    params: Annotated[Params, VERBATIM] = Field(default_factory=dict)


ParamGroups = tuple[Annotated[ParamGroup, AfterValidator(_not_empty)], ...]


class SchedulerSettings(UserCode):
    name: Annotated[Reference, BeforeValidator(partial(with_module, SCHEDULERS))]
    interval: Literal["epoch", "step"] | None = None

    @property
    def torch_name(self) -> str | None:
        """The class's name, if it is one of torch's."""
        module, _, name = self.name.partition(":")
        return name if module == SCHEDULERS else None

    @model_validator(mode="after")
    def _plateau_follows_epochs(self) -> Self:
        if self.torch_name == "ReduceLROnPlateau" and self.interval == "step":
            raise ValueError("follows each epoch's validation, so it has no interval. Remove it")
        return self

    @property
    def steps_every_update(self) -> bool:
        if self.interval:
            return self.interval == "step"
        return self.torch_name in ("OneCycleLR", "CyclicLR")
