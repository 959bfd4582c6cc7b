"""Base classes for a model's settings. Planning imports them, so they must not import torch."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import PositiveInt

from longhaul.prepare.samples import Shapes
from longhaul.prepare.step import FieldStep, Step
from longhaul.schema import Effect, Name, Settings
from longhaul.training.settings import Precision, TrainSettings

if TYPE_CHECKING:
    from longhaul.models.resumable_batches import ResumableBatches

# The role of the inference input that `ModelSettings.measured_steps` asks for.
MEASURED = "measured"
# The setting of an `infer` task that has the fields and steps of a scan that it reads in place.
IN_PLACE = "in_place"


class InferSettings(Settings):
    # Each inference dataset gets its own task, so the list is not part of any key.
    datasets: Annotated[tuple[Name, ...], Effect.NONE] = ()
    batch_size: Annotated[PositiveInt, Effect.ROUNDING] = 32

    @property
    def computes_in(self) -> Precision:
        return "float32"


class MixedInference(InferSettings):
    """For a model that can infer in mixed precision."""

    precision: Precision = "float32"

    @property
    def computes_in(self) -> Precision:
        return self.precision


class ModelSettings(Settings):
    # The class of the experiment's `infer` settings.
    INFER: ClassVar[type[InferSettings]] = InferSettings
    # The fields that inference needs: one from each group.
    inputs: ClassVar[tuple[tuple[str, ...], ...]] = ()
    # Optional ground-truth fields for scoring. They inherit the training set's steps too.
    truths: ClassVar[tuple[str, ...]] = ()

    name: str  # a subclass narrows it to a Literal

    def inference_steps(self, steps: tuple[Step, ...]) -> tuple[Step, ...]:
        """Adjust the steps of an inference dataset, which are its own or inherited ones."""
        return steps

    def measured_steps(self, steps: tuple[Step, ...]) -> tuple[FieldStep, ...] | None:
        """If inference also needs the frames after only some of a dataset's steps: which ones."""
        return None

    def infers_in_place(self, infer: InferSettings) -> bool:
        """Whether inference reads a scan about once, by `samples.read`, and so needs no shards."""
        return False

    def join_settings(self) -> dict[str, Any]:
        """What the `join` stage must do or check, for this model to train on several datasets."""
        return {}

    @property
    def scores_by_batch(self) -> bool:
        """Whether a score depends on which samples share a batch, as a user's loss may."""
        return False

    def version_scope(self, stage: str) -> str:
        """The scope of its `train` or `infer` tasks: see `Stage.scoped_versions`."""
        return self.name

    def check_code(self, files: Mapping[str, Path], train: TrainSettings) -> None:
        """Raise while planning if the user's source `files` show that it would train wrongly."""

    def check(self, shapes: Shapes, *, training: bool) -> None:
        """Raise `UnfitError` if the model cannot take such samples."""

    def check_inference(self, infer: InferSettings, shapes: Shapes) -> None:
        """Raise `UnfitError`, starting with the setting's name, if one does not suit `shapes`."""


class Simulation(Settings):
    """The settings under a file's `simulate`. They generate what an archive would hold."""

    name: str

    def write(
        self, folder: Path, guard: Callable[[], None], batches: "ResumableBatches"
    ) -> list[Path]:
        """Write the members into `folder`, and return their paths."""
        raise NotImplementedError
