"""PtychoNN's settings, and the samples that it can take."""

from itertools import takewhile
from typing import Any, ClassVar, Literal

from pydantic import PositiveFloat, PositiveInt

from longhaul.models.ptychonn.steps import Reconstruct, Synthesise, is_from_probe
from longhaul.models.settings import InferSettings, MixedInference, ModelSettings
from longhaul.prepare.images import Crop, FftShift
from longhaul.prepare.samples import FRAMES, LABELS, POSITIONS, Shapes
from longhaul.prepare.step import FieldStep, Step, UnfitError, describe, steps_on
from longhaul.usercode.settings import Named

# Each design downsamples a frame by this factor.
FRAME_MULTIPLE = 8


class ScanInference(MixedInference):
    stitch_px: PositiveInt | None = None
    match_flux: bool = True
    refine: bool = True
    max_misfit: PositiveFloat | None = None


class PtychoNNSettings(ModelSettings):
    INFER: ClassVar[type[InferSettings]] = ScanInference
    inputs: ClassVar[tuple[tuple[str, ...], ...]] = ((FRAMES,), (POSITIONS,))

    name: Literal["ptychonn"]
    width: PositiveInt = 32
    # The paper's are `published`, `counts`, `absolute` and `torch`; these learn far sooner.
    design: Literal["fast", "separable", "published"] = "fast"
    input: Literal["normalised", "standardised", "counts"] = "normalised"
    phase: Literal["relative", "absolute"] = "relative"
    init: Literal["he", "torch"] = "he"
    loss: Named | None = None

    def predicted(self, frame: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of its output for a frame of this shape."""
        return tuple(n // 2 for n in frame) if self.design != "published" else frame

    def measured_steps(self, steps: tuple[Step, ...]) -> tuple[FieldStep, ...]:
        """Refinement needs frames as a probe would give them, not as the network takes them."""
        if any(isinstance(step, Reconstruct) or is_from_probe(step) for step in steps):
            before = takewhile(lambda s: not isinstance(s, Reconstruct | Synthesise), steps)
            return steps_on(FRAMES, tuple(before))
        kept = [step for step in steps_on(FRAMES, steps) if not step.varies_by_epoch]
        while kept and not (
            isinstance(kept[-1], Crop | FftShift) or getattr(kept[-1], "above", None)
        ):
            kept.pop()
        return tuple(kept)

    def infers_in_place(self, infer: InferSettings) -> bool:
        """Each pass of refinement reads all the frames in random order, which shards are for."""
        assert isinstance(infer, ScanInference)
        return not infer.refine

    def join_settings(self) -> dict[str, Any]:
        return {"match_flux": True}  # The predicted amplitude depends on a frame's counts.

    def check(self, shapes: Shapes, *, training: bool) -> None:
        for field in (FRAMES, POSITIONS, LABELS) if training else (FRAMES, POSITIONS):
            if field not in shapes:
                fix = "Add it under fields" + ", or a patches step" * (field == LABELS)
                raise UnfitError(f"ptychonn needs the field {field}. {fix}")
        frame, label = shapes[FRAMES], shapes.get(LABELS)
        if label and len(label) != 2:
            raise UnfitError(
                f"ptychonn cannot take labels of {describe(label)}. Give an image for each frame"
            )
        if frame is None:
            return
        if len(frame) != 2 or any(n % FRAME_MULTIPLE for n in frame):
            raise UnfitError(
                f"ptychonn cannot take frames of {describe(frame)}: it needs images whose sides "
                f"divide by {FRAME_MULTIPLE}. Crop, bin or resize them"
            )
        if label and label not in (frame, self.predicted(frame)):
            half = ", or the labels half of it" * (self.design != "published")
            raise UnfitError(
                f"ptychonn cannot take frames of {describe(frame)} with labels of "
                f"{describe(label)}. Give both the same size{half}"
            )

    def check_inference(self, infer: InferSettings, shapes: Shapes) -> None:
        assert isinstance(infer, ScanInference)
        frame = shapes.get(FRAMES)
        if frame and infer.stitch_px and infer.stitch_px > min(size := self.predicted(frame)):
            raise UnfitError(
                f"stitch_px is {infer.stitch_px}, but a prediction is only {describe(size)}. "
                "Lower it"
            )
