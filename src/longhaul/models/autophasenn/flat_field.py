"""The step `flat_field`: a detector's dark and white fields."""

from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, model_validator

from longhaul.formats.members import ArrayRef, Files
from longhaul.models.autophasenn import detector
from longhaul.models.autophasenn.volumes import require_counts, require_volume, stacked
from longhaul.prepare.samples import INTENSITY, Shapes
from longhaul.prepare.step import Context, Step, Transform, UnfitError, describe, require


class FlatField(Step):
    """Correct each frame of an intensity by the detector's dark and white fields."""

    step: Literal["flat_field"] = "flat_field"
    dark: ArrayRef | None = None
    white: ArrayRef | None = None
    # The detector's (row, column) of a frame's first pixel, if the frames are only a part of it.
    corner: tuple[NonNegativeInt, NonNegativeInt] | None = None

    @model_validator(mode="after")
    def _has_a_field(self) -> Self:
        if not self.arrays():
            raise ValueError("needs dark, white or both, as in dark: {file: dark}")
        return self

    @property
    def reads(self) -> tuple[str, ...]:
        return (INTENSITY,)

    def arrays(self) -> tuple[ArrayRef, ...]:
        return tuple(ref for ref in (self.dark, self.white) if ref)

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        require(shapes, INTENSITY)
        if (shape := shapes[INTENSITY]) is not None:
            require_volume(INTENSITY, shape)
            for ref in (ref for ref in self.arrays() if ref.file in files.members):
                self._window(ref, files.open(ref).shape, shape)
        return shapes

    def bind(self, context: Context) -> Transform:
        images = {ref: context.files.open(ref).read_all() for ref in self.arrays()}

        def under(ref: ArrayRef, shape: tuple[int, ...]) -> NDArray[Any]:
            window = self._window(ref, images[ref].shape, shape)
            return np.reshape(images[ref][window], shape[-2:])

        def corrected(raw: NDArray[Any]) -> NDArray[np.float32]:
            require_counts(raw)
            counts = detector.measured_counts(raw)
            if self.dark:
                offset = detector.dark_offset(under(self.dark, raw.shape))
                counts = (counts - _mostly_good(self.dark, offset)).clip(min=0)
            if self.white:
                counts /= _mostly_good(self.white, detector.response(under(self.white, raw.shape)))
            return counts

        return lambda batch: batch | {INTENSITY: stacked([*map(corrected, batch[INTENSITY])])}

    def _window(
        self, ref: ArrayRef, field: tuple[int, ...], volume: tuple[int, ...]
    ) -> tuple[Any, ...]:
        sizes = f"the file {ref.file} is {describe(field)}, and a frame is {describe(volume[-2:])}"
        if len(field) < 2 or set(field[:-2]) - {1}:
            raise UnfitError(f"{sizes}. Save one image, such as the mean of several")
        starts = self.corner or (0, 0)
        if np.greater(stops := np.add(starts, volume[-2:]), field[-2:]).any():
            raise UnfitError(f"{sizes}, from {list(starts)} on. Check the file, and `corner`")
        if self.corner is None and field[-2:] != volume[-2:]:
            raise UnfitError(
                f"{sizes}. Say where on the detector the frames start, as in corner: [0, 0]"
            )
        return ..., *map(slice, starts, stops)


def _mostly_good(ref: ArrayRef, correction: NDArray[np.float32]) -> NDArray[np.float32]:
    if (share := np.isnan(correction).mean()) > 0.5:
        raise UnfitError(
            f"the file {ref.file} marks {share:.0%} of the pixels as bad. Check that dark and "
            "white are not swapped"
        )
    return correction
