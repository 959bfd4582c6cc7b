"""AutoPhaseNN's settings, and the samples that it can take."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from longhaul.models.autophasenn.centring import Centre
from longhaul.models.settings import InferSettings, MixedInference, ModelSettings
from longhaul.prepare.samples import DIFFRACTION, INTENSITY, MAGNITUDE, OBJECT, Shapes
from longhaul.prepare.step import Step, UnfitError, describe
from longhaul.schema import Effect, Settings
from longhaul.usercode.settings import BuiltIn, EitherLoss, UserLoss

# The encoder ends at this fraction of the volume's side.
SIZE_MULTIPLE = 16
MAX_MISFIT = 0.03

Share = Annotated[float, Field(gt=0, lt=1)]
LossName = Literal["unsupervised", "supervised"]


class Refinement(Settings):
    """`er` error-reduction iterations, then `cycles` cycles of `hio` hybrid input-output and `er`.

    With `average: n`, the results of the last n cycles are averaged, and `er` iterations follow.
    """

    er: PositiveInt = 10
    hio: NonNegativeInt = 20
    cycles: NonNegativeInt = 4
    beta: Annotated[float, Field(gt=0, le=1)] = 0.9
    shrink_every: NonNegativeInt = 5
    blur_px: PositiveFloat = 1.0
    threshold: Share = 0.15
    average: PositiveInt | None = None
    starts: PositiveInt = 8  # at most, for a crystal whose truth is not known
    volumes: NonNegativeInt | None = None
    random_start: bool = False

    @model_validator(mode="after")
    def _has_cycles_to_average(self) -> Self:
        if self.average and self.average > self.cycles:
            raise ValueError(f"would average {self.average} of {self.cycles} cycles. Raise cycles")
        return self


class CrystalInference(MixedInference):
    batch_size: Annotated[PositiveInt, Effect.ROUNDING] = 4
    refine: Refinement | None = None
    # Limits for a crystal with no ground truth: on its misfit to the measured magnitudes, and on
    # its difference from the nearest solution that another start gives.
    max_misfit: PositiveFloat = MAX_MISFIT
    max_difference: PositiveFloat = 0.15

    @model_validator(mode="before")
    @classmethod
    def _refine_is_also_a_switch(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("refine"), bool):
            return given | {"refine": {} if given["refine"] else {"volumes": 0}}
        return given


class AutoPhaseNNSettings(ModelSettings):
    """The defaults are the published network."""

    INFER: ClassVar[type[InferSettings]] = CrystalInference
    inputs: ClassVar[tuple[tuple[str, ...], ...]] = ((DIFFRACTION, MAGNITUDE, INTENSITY),)

    name: Literal["autophasenn"]
    size: Annotated[int, Field(ge=2 * SIZE_MULTIPLE, multiple_of=SIZE_MULTIPLE)] = 64
    width: PositiveInt = 32
    design: Literal["published", "compact"] = "published"
    down: Literal["pool", "stride"] = "pool"
    up: Literal["trilinear", "transposed"] = "trilinear"
    support: Annotated[float, Field(ge=0, lt=0.5)] = 0.1
    scale: Literal["none", "peak", "energy"] = "none"
    loss: Annotated[Annotated[LossName, BuiltIn] | UserLoss, EitherLoss] = "unsupervised"
    error: Literal["l1", "chi2"] = "l1"

    def inference_steps(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        is_sized = any(
            isinstance(step, Centre) or MAGNITUDE in {*step.writes} - {*step.reads}
            for step in steps
        )
        return steps if is_sized else (*steps, Centre(size=(self.size,) * 3))

    def check(self, shapes: Shapes, *, training: bool) -> None:
        if MAGNITUDE not in shapes:
            step = "an upsample" if DIFFRACTION in shapes else "a centre"
            raise UnfitError(
                f"autophasenn needs the field {MAGNITUDE}, and there are {', '.join(shapes)}. Add "
                f"it under fields, or add {step} step"
            )
        if training and self.loss == "supervised" and OBJECT not in shapes:
            raise UnfitError(
                f"the supervised loss needs the field {OBJECT}, which a measurement lacks. Set "
                "model.loss to unsupervised"
            )
        for field in (MAGNITUDE, OBJECT):
            if (shape := shapes.get(field)) not in (None, (self.size,) * 3):
                raise UnfitError(
                    f"autophasenn takes {field} of {describe((self.size,) * 3)}, not "
                    f"{describe(shape or ())}. Give model.size and the dataset's last step the "
                    "same size"
                )
