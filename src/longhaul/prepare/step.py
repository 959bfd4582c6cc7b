"""What a preparation step is, and running a list of them."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from longhaul.errors import LonghaulError
from longhaul.formats.members import ArrayRef, Files
from longhaul.prepare.samples import FRAMES, VALID, Batch, Shape, Shapes
from longhaul.schema import Name, Settings

Transform = Callable[[Batch], Batch]
# From (start, stop) to those samples.
Maker = Callable[[int, int], Batch]


class UnfitError(Exception):
    """A step cannot take its input. The message gives the cause and cure, but not the place."""


@dataclass(frozen=True)
class Context:
    """What a step may read besides its batch."""

    files: Files
    tasks: Mapping[str, Path]  # the folders of earlier tasks, by role
    epoch: int = 0  # of the training, for steps that run while it loads
    only_copy: int | None = None  # where a step makes several, and just that one is wanted
    is_loading: bool = False  # and so runs beside a training


class Step(Settings):
    """A step treats each sample alone, so no result depends on batches, parts or workers."""

    step: str

    @property
    def copies(self) -> int:
        """How many samples it makes of each. They lie together, and share an identity."""
        return 1

    @property
    def varies_by_epoch(self) -> bool:
        return False

    @property
    def stands_alone(self) -> bool:
        """Whether it needs nothing but the sample."""
        return not self.arrays() and not self.tasks()

    @property
    def reads(self) -> tuple[str, ...]:
        """If it stands alone: the fields that it works on, whichever of them is there."""
        return ()

    @property
    def writes(self) -> tuple[str, ...]:
        """If it stands alone: the fields that it makes or changes."""
        return self.reads

    def arrays(self) -> tuple[ArrayRef, ...]:
        """The arrays in the dataset's files that it reads whole."""
        return ()

    def tasks(self) -> tuple[str, ...]:
        """The roles of the earlier tasks that it reads."""
        return ()

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        """The fields' shapes after this step. `files` has those that are at hand so far."""
        return shapes

    def bind(self, context: Context) -> Transform:
        """Load what the step needs, once for all batches."""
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
        """For a scan's frames, which are 0 at their missing pixels: both, after the step."""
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
    """A step that adds samples. They go through the later steps, and serve only for training."""

    count: PositiveInt

    def bind_maker(self, context: Context, example: Batch | None) -> Maker:
        """What makes the new samples, with the fields, shapes and dtypes of any `example`."""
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
def blaming(files: Files, step: Step) -> Iterator[None]:
    try:
        yield
    except UnfitError as error:
        where = files.listed_in.get(step.step, f"datasets.{files.dataset}.prepare")
        raise LonghaulError(f"{where}, step {step.step}: {error}.") from None


def shapes_after(steps: Sequence[Step], shapes: Shapes, files: Files) -> Shapes:
    for step in steps:
        with blaming(files, step):
            if any(None in (shape or ()) for shape in shapes.values()):
                raise UnfitError(
                    "it would run on stored samples of differing sizes. Move it to the prepare "
                    "list of the dataset that has the files"
                )
            shapes = step.shapes_after(shapes, files)
        shapes = shapes | ({VALID: shapes[FRAMES]} if {VALID, FRAMES} <= shapes.keys() else {})
    return shapes


def chain(steps: Sequence[Step], context: Context) -> Transform:
    bound = []
    for step in steps:
        with blaming(context.files, step):
            bound.append((step, step.bind(context)))

    def run(batch: Batch) -> Batch:
        for step, transform in bound:
            with blaming(context.files, step):
                batch = transform(batch)
        return batch

    return run
