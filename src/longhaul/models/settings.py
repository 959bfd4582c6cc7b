"""What every model's settings share. Planning reads these, so they import no torch."""

from typing import Annotated, ClassVar

from pydantic import PositiveInt

from longhaul.prepare.samples import Shapes
from longhaul.prepare.step import Step
from longhaul.schema import Effect, Name, Settings
from longhaul.training.settings import Precision


class InferSettings(Settings):
    # Each further dataset is a task of its own, so the list is in no key.
    datasets: Annotated[tuple[Name, ...], Effect.NONE] = ()
    batch_size: Annotated[PositiveInt, Effect.ROUNDING] = 32

    @property
    def computes_in(self) -> Precision:
        return "float32"


class MixedInference(InferSettings):
    """Of a model that can infer in mixed precision."""

    precision: Precision = "float32"

    @property
    def computes_in(self) -> Precision:
        return self.precision


class ModelSettings(Settings):
    # What an experiment with this model takes under `infer`.
    INFER: ClassVar[type[InferSettings]] = InferSettings
    # A further dataset needs one field of each group.
    inputs: ClassVar[tuple[tuple[str, ...], ...]] = ()
    # It may have these too, to be scored. They go through the training's steps on them.
    truths: ClassVar[tuple[str, ...]] = ()

    name: str  # of its folder

    def further_steps(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        """For a further dataset, from its own steps, or else the training's on its inputs."""
        return steps

    def check(self, shapes: Shapes, *, training: bool) -> None:
        """Raise `UnfitError` if the model cannot take such samples."""

    def check_inference(self, infer: InferSettings, shapes: Shapes) -> None:
        """Raise `UnfitError`, starting with the setting's name, if one does not suit `shapes`."""
