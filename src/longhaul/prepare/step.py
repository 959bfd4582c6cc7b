"""The interface of a preparation step, and running a list of steps."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from longhaul.errors import LonghaulError
from longhaul.formats.members import ArrayRef, Files
from longhaul.prepare.ragged import is_dense
from longhaul.prepare.samples import FRAMES, VALID, Batch, Shape, Shapes
from longhaul.schema import Name, Settings

Transform = Callable[[Batch], Batch]
# Returns the samples from start to stop.
Maker = Callable[[int, int], Batch]


class UnfitError(Exception):
    """A step cannot accept its input.

    The message gives the cause and the fix, and `step_errors` adds the step's place in the config.
    """


@dataclass(frozen=True)
class Context:
    """What a step may read besides its batch."""

    files: Files
    tasks: Mapping[str, Path]  # the folders of earlier tasks, by role
    epoch: int = 0  # the training epoch, for steps that run in the data loader
    only_copy: int | None = None  # set if a step makes several copies, and only one is wanted
    is_loading: bool = False  # whether the step runs in the data loader, during training


class Step(Settings):
    """A preparation step.

    It must treat each sample independently, so that results do not depend on batches, parts or
    workers.
    """

    # Whether it can read a field that is ragged, sparse or text.
    TAKES_RAGGED: ClassVar[bool] = False

    step: str

    @property
    def copies(self) -> int:
        """How many samples it makes from each. They are consecutive, and share an identity."""
        return 1

    @property
    def varies_by_epoch(self) -> bool:
        return False

    @property
    def is_augmentation(self) -> bool:
        """Whether it is for training samples alone."""
        return False

    @property
    def is_self_contained(self) -> bool:
        """Whether it needs only the sample, and no other arrays or tasks."""
        return not self.arrays() and not self.tasks()

    @property
    def reads(self) -> tuple[str, ...]:
        """For a self-contained step: the fields that it works on, where present."""
        return ()

    @property
    def writes(self) -> tuple[str, ...]:
        """For a self-contained step: the fields that it creates or changes."""
        return self.reads

    def arrays(self) -> tuple[ArrayRef, ...]:
        """Returns the arrays in the dataset's files that it reads in full."""
        return ()

    def tasks(self) -> tuple[str, ...]:
        """Returns the roles of the earlier tasks that it reads."""
        return ()

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        """Returns the fields' shapes after this step. `files` has the files available so far."""
        return shapes

    def bind(self, context: Context) -> Transform:
        """Loads what the step needs, once, and returns the function to apply to each batch."""
        return lambda batch: batch


class FieldStep(Step):
    """A step that changes the values of one field."""

    field: Name = FRAMES

    @property
    def reads(self) -> tuple[str, ...]:
        return (self.field,)

    def apply(self, values: NDArray[Any]) -> NDArray[Any]:
        raise NotImplementedError

    def apply_to_frames(
        self, frames: NDArray[Any], valid: NDArray[np.bool_]
    ) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """Transforms a scan's frames, whose missing pixels are 0, and their valid mask."""
        return self.apply(frames), valid

    def shape_after(self, shape: Shape) -> Shape:
        return shape

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        require(shapes, self.field)
        return shapes | {self.field: self.shape_after(shapes[self.field])}

    def bind(self, context: Context) -> Transform:
        def run(batch: Batch) -> Batch:
            if self.field != FRAMES or VALID not in batch:
                return batch | {self.field: self.apply(batch[self.field])}
            frames, valid = self.apply_to_frames(batch[FRAMES], batch[VALID])
            return batch | {FRAMES: frames, VALID: valid}

        return run


class AddingStep(Step):
    """A step that adds samples. They go through the later steps, and are used only for training."""

    count: PositiveInt

    @property
    def replaces_samples(self) -> bool:
        """Whether the model trains on the new samples alone, and all measured ones are held out."""
        return False

    def bind_maker(self, context: Context, example: Batch | None) -> Maker:
        """Returns a generator of new samples, with the fields, shapes and dtypes of `example`."""
        raise NotImplementedError


def steps_on(field: str, steps: Sequence[Step]) -> tuple[FieldStep, ...]:
    return tuple(step for step in steps if isinstance(step, FieldStep) and field in step.writes)


def copies_made(steps: Sequence[Step]) -> int:
    return math.prod(step.copies for step in steps)


def require(shapes: Shapes, *fields: str) -> None:
    for field in fields:
        if field not in shapes:
            raise UnfitError(f"there is no field {field}, only {', '.join(shapes)}. Add it")


def describe(shape: Sequence[int | None]) -> str:
    return "×".join("any" if side is None else str(side) for side in shape) or "a single number"


@contextmanager
def step_errors(files: Files, step: Step) -> Iterator[None]:
    """Turns an UnfitError into a LonghaulError that names the step and its place in the config."""
    try:
        yield
    except UnfitError as error:
        where = files.listed_in.get(step.step, f"datasets.{files.dataset}.prepare")
        raise LonghaulError(f"{where}, step {step.step}: {error}.") from None


def shapes_after(steps: Sequence[Step], shapes: Shapes, files: Files) -> Shapes:
    for step in steps:
        with step_errors(files, step):
            _check_takes(step, [name for name, shape in shapes.items() if None in (shape or ())])
            shapes = step.shapes_after(shapes, files)
        shapes = shapes | ({VALID: shapes[FRAMES]} if {VALID, FRAMES} <= shapes.keys() else {})
    return shapes


def _check_takes(step: Step, ragged: Sequence[str]) -> None:
    """A step that copies samples or reads other files handles every field."""
    handles_all = step.copies > 1 or not step.is_self_contained
    for name in () if step.TAKES_RAGGED else ragged:
        if handles_all or name in step.reads:
            raise UnfitError(
                f"{name} holds text, or stored samples of differing sizes. Use a Python step or, "
                "for image files, move this one to the prepare list of their dataset"
            )


def chain(steps: Sequence[Step], context: Context) -> Transform:
    bound = []
    for step in steps:
        with step_errors(context.files, step):
            bound.append((step, step.bind(context)))

    def run(batch: Batch) -> Batch:
        for step, transform in bound:
            with step_errors(context.files, step):
                _check_takes(step, [name for name in batch if not is_dense(batch, name)])
                batch = transform(batch)
        return batch

    return run
