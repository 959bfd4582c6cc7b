"""Preparation steps for ptychography: labels from a reconstruction, and frames from labels."""

from dataclasses import replace
from itertools import takewhile
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Tag,
    model_validator,
)

from longhaul.formats.members import ArrayRef, Files
from longhaul.models.hooks import DatasetConfig
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.given import (
    MAX_MODES,
    object_shape,
    probe_shape,
    read_object,
    read_probe,
)
from longhaul.models.ptychonn.orientations import oriented
from longhaul.models.ptychonn.reconstruction import FIGURE, FILE, Reconstruction
from longhaul.models.stage_step import StageStep, StepTask
from longhaul.prepare.samples import (
    FRAMES,
    IDENTITY,
    LABELLED,
    LABELS,
    POSITIONS,
    STATED_POSITIONS,
    Batch,
    Shapes,
    fractions,
)
from longhaul.prepare.splits import RegionSplit, Split
from longhaul.prepare.step import (
    AddingStep,
    Context,
    FieldStep,
    Maker,
    Step,
    Transform,
    UnfitError,
    describe,
    require,
)
from longhaul.schema import Effect, Pair, as_pair
from longhaul.stage import FILES, Stage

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
_Array = Annotated[ArrayRef, Tag("<array>")]
_ARRAY_OR_WORD = Discriminator(lambda value: "<word>" if isinstance(value, str) else "<array>")
GivenObject = Annotated[_Array | Annotated[Literal["labels"], Tag("<word>")], _ARRAY_OR_WORD]
GivenProbe = Annotated[_Array | Annotated[Literal["reconstructed"], Tag("<word>")], _ARRAY_OR_WORD]


def _in_order(ends: tuple[float, float]) -> tuple[float, float]:
    if ends[0] > ends[1]:
        raise ValueError("must be [lowest, highest]")
    return ends


Photons = Annotated[float, Field(ge=1, le=1e12)]
PhotonRange = Annotated[
    tuple[Photons, Photons], BeforeValidator(as_pair), AfterValidator(_in_order)
]
Zoom = Annotated[float, Field(ge=0.1, le=10)]
ZoomRange = Annotated[tuple[Zoom, Zoom], BeforeValidator(as_pair), AfterValidator(_in_order)]
Range = Annotated[tuple[float, float], BeforeValidator(as_pair), AfterValidator(_in_order)]


class Reconstruct(StageStep):
    """Reconstruct the object from the frames as they are at this point in the list.

    It needs the whole scan at once, so it runs as a stage of its own.
    """

    STAGE: ClassVar[Stage] = Stage(
        name="reconstruct",
        summary="Reconstruct a scan's object and probe iteratively, for labels or as a reference.",
        run="longhaul.models.ptychonn.reconstruct:run",
        version=2,
        inputs=(FILES,),
        outputs=(FILE, FIGURE),
        results_suffix=".labels",
        uses_gpu=True,
    )
    ROLE: ClassVar[str] = RECONSTRUCTION
    FIGURE: ClassVar[str | None] = FIGURE
    DEFINES_PIXEL_SIZE: ClassVar[bool] = True

    step: Literal["reconstruct"] = "reconstruct"
    probe: ArrayRef | None = None
    image: GivenObject | None = None  # a known object; then only the probe is fitted
    modes: Annotated[int, Field(ge=1, le=MAX_MODES)] | None = None
    rows: Span = WHOLE
    columns: Span = WHOLE
    passes: PositiveInt = 40
    seed: NonNegativeInt = 0
    refine_positions: bool = True
    max_misfit: PositiveFloat | None = None
    engine: Literal["longhaul", "cdtools"] = "longhaul"
    device: Annotated[Literal["auto", "cpu", "cuda"], Effect.ROUNDING] = "auto"

    @model_validator(mode="after")
    def _engine_has_work(self) -> Self:
        if self.image and self.engine != "longhaul":
            raise ValueError(f"has an image, which leaves {self.engine} nothing to do. Remove one")
        return self

    def task(self, dataset: DatasetConfig) -> StepTask:
        """The reconstruction that labels are cut from. It sees no held-out frame."""
        split, is_synthetic = dataset.split, any(map(is_from_probe, dataset.prepare))
        is_reached = split and not is_synthetic and self.reaches_test_of(split)
        return replace(self._task_after(dataset), split=split if is_reached else None)

    def scoring_tasks(self, dataset: DatasetConfig) -> dict[str, StepTask]:
        """Predictions are scored against the whole scan's reconstruction, or else given labels."""
        is_cut = any(isinstance(step, Patches) and step.image for step in dataset.prepare)
        if self.image and (is_cut or LABELS in dataset.fields):
            return {}
        whole = self.model_copy(update={"rows": WHOLE, "columns": WHOLE})
        return {REFERENCE: replace(whole._task_after(dataset), name_suffix=".whole")}

    def _task_after(self, dataset: DatasetConfig) -> StepTask:
        fields = {FRAMES, POSITIONS, *[LABELS] * (self.image == LABELS)}
        before = before_reconstruct(dataset.prepare)
        steps = (s for s in before if isinstance(s, FieldStep) and fields & {*s.writes})
        return StepTask(fields, (*steps, self), device=self.device, work=(self.passes, "passes"))

    def reaches_test_of(self, split: Split) -> bool:
        """Whether its rows and columns may hold frames that the split holds out."""
        if isinstance(split, RegionSplit) and split.test:
            span = self.rows if split.axis == "rows" else self.columns
            return span[1] > round(1 - split.test, 9)
        return bool(split.test)

    def chooses(self, positions: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Which of the whole scan's positions (n, 2) it uses."""
        low, high = np.transpose([self.rows, self.columns])
        shares = fractions(positions)
        chosen = ((shares >= low) & (shares < high)).all(axis=1)
        if not chosen.any():
            raise UnfitError("no frame lies in those rows and columns. Widen them")
        return np.asarray(chosen)

    def arrays(self) -> tuple[ArrayRef, ...]:
        return tuple(ref for ref in (self.probe, self.image) if isinstance(ref, ArrayRef))

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        require(shapes, FRAMES, POSITIONS, *[LABELS] * (self.image == LABELS))
        if isinstance(self.image, ArrayRef):
            object_shape(self.image, files)
        probe, frame = self.probe and probe_shape(self.probe, files), shapes[FRAMES]
        if frame and len(frame) != 2:
            raise UnfitError(f"a frame is {describe(frame)}, and no image. Check `sample_axes`")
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
            object_shape(self.image, files)
        return shapes | {LABELS: self.size}

    def check_within(self, frame: tuple[int, ...] | None) -> None:
        """`frame` is the frames' shape at the reconstruct step."""
        if frame and (self.size[0] > frame[0] or self.size[1] > frame[1]):
            raise UnfitError(
                f"{describe(self.size)} is larger than the probe's {describe(frame)}. Lower it"
            )

    def bind(self, context: Context) -> Transform:
        if self.image:
            given = read_object(self.image, context.files)
            image, canvas = given.values, Canvas((0, 0), given.values.shape[:2])
            return lambda batch: (
                batch | {LABELS: self._cut(image, canvas, batch[POSITIONS] - given.origin)}
            )
        found = Reconstruction.load(context.tasks[RECONSTRUCTION] / FILE)

        def cut(batch: Batch) -> Batch:
            numbers = batch[IDENTITY].astype(np.int64)
            places = np.searchsorted(found.frames, numbers).clip(max=len(found.frames) - 1)
            labelled = found.frames[places] == numbers
            positions = oriented(batch[POSITIONS], found.orientation)
            positions[labelled] = found.positions[places[labelled]]
            labels = np.zeros((len(labelled), *self.size), np.complex64)
            labels[labelled] = self._cut(found.image, found.canvas, positions[labelled])
            corrected = {POSITIONS: positions, STATED_POSITIONS: batch[POSITIONS]}
            return batch | corrected | {LABELS: labels, LABELLED: labelled}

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
    """Simulate frames: from the labels at random places and angles, or from random objects.

    If the dataset has labels, `ScanHooks` moves `probe` to a reconstruct step. So a step that still
    has a `probe` makes all training samples, from random objects.
    """

    step: Literal["synthesise"] = "synthesise"
    seed: NonNegativeInt = 0
    probe: GivenProbe | None = None
    size: Pair | None = None  # of the labels, where no patches step decides it
    photons: PhotonRange | None = None
    defocus_px: Range | None = None
    zoom: ZoomRange | None = None

    @property
    def replaces_samples(self) -> bool:
        return bool(self.probe)

    def arrays(self) -> tuple[ArrayRef, ...]:
        return (self.probe,) if isinstance(self.probe, ArrayRef) else ()

    def tasks(self) -> tuple[str, ...]:
        return () if self.arrays() else (RECONSTRUCTION,)

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        if not self.probe:
            return shapes
        measured = shapes.get(FRAMES)
        frame = probe_shape(self.probe, files) if isinstance(self.probe, ArrayRef) else measured
        if frame and measured and frame != measured:
            raise UnfitError(
                f"the probe is {describe(frame)}, but the frames are {describe(measured)} at this "
                "point. Move the step to where they agree"
            )
        if frame and self.size and (self.size[0] > frame[0] or self.size[1] > frame[1]):
            raise UnfitError(
                f"its size, {describe(self.size)}, is above the probe's {describe(frame)}. Lower it"
            )
        size = self.size or (frame and tuple(side // 2 for side in frame))
        return shapes | {FRAMES: frame, POSITIONS: (2,), LABELS: size}

    def bind_maker(self, context: Context, example: Batch | None) -> Maker:
        # Here, because planning imports this module and needs no SciPy.
        from longhaul.models.ptychonn import synthesis

        ranges = (self.photons, self.defocus_px, self.zoom, self.seed)
        if isinstance(self.probe, ArrayRef):
            return synthesis.from_probe(
                read_probe(self.probe, context.files), None, self.size, *ranges
            )
        found = Reconstruction.load(context.tasks[RECONSTRUCTION] / FILE)
        if example is None:
            return synthesis.from_probe(found.probe, found.valid, self.size, *ranges)
        return synthesis.from_labels(found, example, *ranges)


def is_from_probe(step: Step) -> bool:
    """Whether it makes all training samples from a probe, without any measured frame."""
    return isinstance(step, Synthesise) and step.replaces_samples


def before_reconstruct(steps: tuple[Step, ...]) -> tuple[Step, ...]:
    return tuple(takewhile(lambda step: not isinstance(step, Reconstruct), steps))
