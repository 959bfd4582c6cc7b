"""Preparation steps for ptychography: labels from a reconstruction, and frames from labels."""

import math
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, NonNegativeInt, PositiveInt

from longhaul.formats.members import ArrayRef, Files
from longhaul.models.ptychonn.canvas import Canvas, central
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.prepare.samples import FRAMES, LABELLED, LABELS, POSITIONS, Batch, Shapes, fractions
from longhaul.prepare.step import (
    AddingStep,
    Context,
    Maker,
    Step,
    Transform,
    UnfitError,
    describe,
    require,
)
from longhaul.schema import Pair

# The roles of two tasks: a dataset's reconstruct step, and the same step on the whole scan.
RECONSTRUCTION = "reconstruction"
REFERENCE = "reference"
WHOLE = (0.0, 1.0)


def _ascending(span: tuple[float, float]) -> tuple[float, float]:
    if span[0] >= span[1]:
        raise ValueError("must be [start, stop], as shares of the scan, with stop above start")
    return span


Share = Annotated[float, Field(ge=0, le=1)]
Span = Annotated[tuple[Share, Share], AfterValidator(_ascending)]


class Reconstruct(Step):
    """Reconstruct the object from the frames as they are at this point in the list.

    It needs the whole scan at once, so it is a task of its own, and leaves a batch as it is.
    """

    step: Literal["reconstruct"] = "reconstruct"
    probe: ArrayRef
    rows: Span = WHOLE
    columns: Span = WHOLE
    passes: PositiveInt = 40
    seed: NonNegativeInt = 0

    def of_whole_scan(self) -> Self:
        return self.model_copy(update={"rows": WHOLE, "columns": WHOLE})

    def chooses(self, positions: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Which of the whole scan's positions (n, 2) it uses."""
        low, high = np.transpose([self.rows, self.columns])
        shares = fractions(positions)
        chosen = ((shares >= low) & (shares < high)).all(axis=1)
        if not chosen.any():
            raise UnfitError("no frame lies in those rows and columns. Widen them")
        return np.asarray(chosen)

    def arrays(self) -> tuple[ArrayRef, ...]:
        return (self.probe,)

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        require(shapes, FRAMES, POSITIONS)
        probe, frame = _image_shape(self.probe, files), shapes[FRAMES]
        if probe and frame and probe != frame:
            raise UnfitError(
                f"the probe is {describe(probe)}, but the frames are {describe(frame)} at this "
                "point. Move the step to where they agree"
            )
        return shapes


class Patches(Step):
    """Cut each sample's label from an image: the reconstruction, or one that is named."""

    step: Literal["patches"] = "patches"
    size: Pair
    image: ArrayRef | None = None

    def arrays(self) -> tuple[ArrayRef, ...]:
        return (self.image,) if self.image else ()

    def tasks(self) -> tuple[str, ...]:
        return () if self.image else (RECONSTRUCTION,)

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        require(shapes, POSITIONS)
        if self.image:
            _image_shape(self.image, files)
        return shapes | {LABELS: self.size}

    def check_within(self, reconstruct: Reconstruct, files: Files) -> None:
        probe = _image_shape(reconstruct.probe, files)
        if probe and (self.size[0] > probe[0] or self.size[1] > probe[1]):
            raise UnfitError(
                f"{describe(self.size)} is larger than the probe's {describe(probe)}. Lower it"
            )

    def bind(self, context: Context) -> Transform:
        if self.image:
            image = read_image(self.image, context.files)
            canvas = Canvas((0, 0), (image.shape[0], image.shape[1]))
            return lambda batch: batch | {LABELS: self._cut(image, canvas, batch[POSITIONS])}
        found = Reconstruction.load(context.tasks[RECONSTRUCTION] / FILE)
        low, high, canvas = found.positions.min(axis=0), found.positions.max(axis=0), found.canvas

        def cut(batch: Batch) -> Batch:
            labelled = ((batch[POSITIONS] >= low) & (batch[POSITIONS] <= high)).all(axis=1)
            labels = np.zeros((len(labelled), *self.size), np.complex64)
            labels[labelled] = self._cut(found.image, canvas, batch[POSITIONS][labelled])
            return batch | {LABELS: labels, LABELLED: labelled}

        return cut

    def _cut(self, image: NDArray[Any], canvas: Canvas, positions: NDArray[Any]) -> NDArray[Any]:
        outside = positions[~canvas.holds(positions, self.size)]
        if len(outside):
            raise UnfitError(
                f"the {describe(self.size)} patch about ({outside[0, 0]:g}, {outside[0, 1]:g}) "
                f"reaches outside the image of {describe(image.shape)}. Positions are (row, "
                "column) of a patch's centre: check them, or lower the size"
            )
        patches = [image[window] for window in canvas.windows(positions, self.size)]
        return np.array(patches, image.dtype).reshape(-1, *self.size)


class Synthesise(AddingStep):
    """Simulate more frames from the reconstruction, at random places, angles and handedness."""

    step: Literal["synthesise"] = "synthesise"
    seed: NonNegativeInt = 0

    def tasks(self) -> tuple[str, ...]:
        return (RECONSTRUCTION,)

    def bind_maker(self, context: Context, example: Batch) -> Maker:
        # Here, because planning imports this module and needs no SciPy.
        from longhaul.models.ptychonn.synthesis import Turner, counted

        found = Reconstruction.load(context.tasks[RECONSTRUCTION] / FILE)
        turner = Turner(found.image, found.probe.shape)
        low, high, origin = found.positions.min(0), found.positions.max(0), found.canvas.origin
        size = example[LABELS].shape[1:]
        count_dtype = example[FRAMES].dtype
        saturation = np.iinfo(count_dtype).max if count_dtype.kind in "iu" else None

        def make(start: int, stop: int) -> Batch:
            batch = {n: np.zeros((stop - start, *v.shape[1:]), v.dtype) for n, v in example.items()}
            for row, number in enumerate(range(start, stop)):
                random = np.random.default_rng([self.seed, number])
                position = random.uniform(low, high)
                angle, hand = random.uniform(0, 2 * np.pi), 2 * int(random.integers(2)) - 1
                patch = turner.patch(position - origin, angle, hand)
                counts = counted(patch, found.probe, random)
                # In float32, the largest value of a wide type would round up, and so wrap.
                batch[FRAMES][row] = counts.astype(float).clip(0, saturation)
                batch[LABELS][row] = central(patch, size)
                batch[POSITIONS][row], batch[LABELLED][row] = position, True
            return batch

        return make


def read_image(ref: ArrayRef, files: Files) -> NDArray[Any]:
    values = files.open(ref).read_all()
    if not (np.isfinite(values).all() and values.any()):
        raise UnfitError(f"{files.describe(ref)} is all zero, or holds NaN. Name another array")
    return values.reshape(values.shape[-2:])


def _image_shape(ref: ArrayRef, files: Files) -> tuple[int, ...] | None:
    if ref.file not in files.members:
        return None
    shape = files.open(ref).shape
    if len(shape) < 2 or math.prod(shape[:-2]) != 1:
        raise UnfitError(f"{files.describe(ref)} is {describe(shape)}. Name a single image")
    return shape[-2:]
