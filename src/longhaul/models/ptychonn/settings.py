"""PtychoNN's settings, and the samples that it can take."""

from typing import ClassVar, Literal

from pydantic import PositiveInt

from longhaul.models.settings import InferSettings, ModelSettings
from longhaul.own.settings import Named
from longhaul.prepare.samples import FRAMES, LABELS, POSITIONS, Shapes
from longhaul.prepare.step import UnfitError, describe

# The encoder halves a frame three times.
FRAME_MULTIPLE = 8


class ScanInference(InferSettings):
    stitch_px: PositiveInt | None = None
    match_flux: bool = False

    def check(self, shapes: Shapes) -> None:
        frame = shapes.get(FRAMES)
        if frame and self.stitch_px and self.stitch_px > min(frame):
            raise UnfitError(
                f"stitch_px is {self.stitch_px}, but a prediction is only {describe(frame)}. "
                "Lower it"
            )


class PtychoNNSettings(ModelSettings):
    INFER: ClassVar[type[InferSettings]] = ScanInference
    inputs: ClassVar[tuple[tuple[str, ...], ...]] = ((FRAMES,), (POSITIONS,))

    name: Literal["ptychonn"]
    width: PositiveInt = 32
    # The paper's are `counts` and `torch`; these defaults learn in far fewer steps.
    input: Literal["standardised", "counts"] = "standardised"
    init: Literal["he", "torch"] = "he"
    loss: Named | None = None

    def check(self, shapes: Shapes, *, training: bool) -> None:
        for field in (FRAMES, POSITIONS, LABELS) if training else (FRAMES, POSITIONS):
            if field not in shapes:
                cure = "Add it under fields" + ", or a patches step" * (field == LABELS)
                raise UnfitError(f"ptychonn needs the field {field}. {cure}")
        frame, label = shapes[FRAMES], shapes.get(LABELS)
        for field, shape in ((FRAMES, frame), (LABELS, label)):
            if shape is not None and (len(shape) != 2 or any(n % FRAME_MULTIPLE for n in shape)):
                raise UnfitError(
                    f"ptychonn cannot take {field} of {describe(shape)}: it needs images whose "
                    f"sides divide by {FRAME_MULTIPLE}. Crop, bin or resize them"
                )
        if frame and label and frame != label:
            raise UnfitError(
                f"ptychonn cannot take frames of {describe(frame)} with labels of "
                f"{describe(label)}. Give both the same size"
            )
