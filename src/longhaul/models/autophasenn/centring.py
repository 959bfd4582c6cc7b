"""The step `centre`: from a measured volume to a magnitude about its Bragg peak."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, NonNegativeInt

from longhaul.formats.members import Files
from longhaul.models.autophasenn import binning, detector, recipes
from longhaul.models.autophasenn.volumes import (
    LARGEST_MAGNITUDE,
    Triple,
    require_counts,
    require_volume,
    thrice,
)
from longhaul.prepare.samples import DIFFRACTION, INTENSITY, MAGNITUDE, OBJECT, Batch, Shapes
from longhaul.prepare.step import Context, Step, Transform, UnfitError, describe

# Fields that `centre` adds: which voxels of the magnitude were measured; how many (frames, rows,
# columns) went into each; and how many frames, and pixels of the other frames, were left out.
VALID, BINNING = "valid", "binning"
BLANK_FRAMES, MISSING_PIXELS = "blank_frames", "missing_pixels"


def _thrice_unless_auto(value: Any) -> Any:
    return (0, 0, 0) if value == "auto" else thrice(value)


class Centre(Step):
    """Bin and crop a measured volume to `size` about its Bragg peak, and give its magnitude.

    Voxels that were not measured are interpolated, and marked in the field `valid`.
    """

    step: Literal["centre"] = "centre"
    size: Triple = (64, 64, 64)
    about: recipes.About = "brightest"
    # 0 chooses that axis's factor from the spacing of the fringes.
    bin: Annotated[
        tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt], BeforeValidator(_thrice_unless_auto)
    ] = (0, 0, 0)

    @property
    def reads(self) -> tuple[str, ...]:
        return MAGNITUDE, INTENSITY, DIFFRACTION

    @property
    def writes(self) -> tuple[str, ...]:
        return MAGNITUDE, VALID, BINNING, BLANK_FRAMES, MISSING_PIXELS

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        field = self._field(shapes)
        if (shape := shapes[field]) is not None:
            self._check(field, shape)
        made = zip(self.writes, (self.size, self.size, (3,), (), ()), strict=True)
        return {name: each for name, each in shapes.items() if name != field} | dict(made)

    def bind(self, context: Context) -> Transform:
        def centre(batch: Batch) -> Batch:
            field = self._field(batch)
            self._check(field, batch[field].shape[1:])
            samples = ({n: v[row] for n, v in batch.items()} for row in range(len(batch[field])))
            boxes = [self._box(field, sample) for sample in samples]
            kept = {name: values for name, values in batch.items() if name != field}
            return kept | {name: np.stack([box[name] for box in boxes]) for name in self.writes}

        return centre

    def _check(self, field: str, shape: tuple[int, ...]) -> None:
        require_volume(field, shape)
        if np.greater(self.bin, shape).any():
            raise UnfitError(f"a bin of {describe(self.bin)} exceeds {describe(shape)}. Lower it")

    def _box(self, field: str, sample: Batch) -> dict[str, Any]:
        intensity = self._intensity(field, sample[field])
        missing = np.isnan(intensity).reshape(len(intensity), -1)
        blank = missing.all(axis=1)
        counts = {BLANK_FRAMES: blank.sum(), MISSING_PIXELS: missing[~blank].sum()}
        # It may have been centred before.
        if BINNING in sample and sample[VALID].shape == intensity.shape:
            intensity[~sample[VALID]], counts = np.nan, {name: sample[name] for name in counts}
        peak = binning.peak_of(intensity, self.about)
        found: tuple[int, ...] = (1, 1, 1)
        # A ground-truth object is on the unbinned grid, so such a sample is not binned.
        if not all(self.bin) and OBJECT not in sample:
            found = binning.binning_for(intensity, peak, self.size)
        factors = tuple(stated or own for stated, own in zip(self.bin, found, strict=True))
        box = binning.binned(intensity, peak, factors, self.size)
        return counts | {
            MAGNITUDE: np.sqrt(binning.interpolate_gaps(box)),
            VALID: ~np.isnan(box),
            BINNING: np.multiply(factors, sample.get(BINNING, 1)),
        }

    def _intensity(self, field: str, volume: NDArray[Any]) -> NDArray[np.float32]:
        if field == INTENSITY:
            require_counts(volume)
            level, power = detector.measured_counts(volume), 1
        else:
            is_signed = field == DIFFRACTION or volume.dtype.kind == "c"
            level, power = detector.without_gaps(np.abs(volume) if is_signed else volume), 2
        largest = float(np.nan_to_num(np.fmax.reduce(level, axis=None)))
        if not 1 / LARGEST_MAGNITUDE < largest < LARGEST_MAGNITUDE:
            raise UnfitError(
                f"the largest valid value of {field} is {largest:.3g}, which is no Bragg peak. "
                "Check the volume"
            )
        level **= power
        if recipes.peaks_in_corners(np.sqrt(np.fmax(level, 0))):
            raise UnfitError(
                f"{field} has its zero frequency in the corner. Put the step "
                f"fftshift: {{field: {field}}} before this one"
            )
        return level

    def _field(self, fields: Shapes | Batch) -> str:
        found = [name for name in self.reads if name in fields]
        if len(found) != 1:
            raise UnfitError(
                f"it takes one of the fields {MAGNITUDE}, {INTENSITY} and {DIFFRACTION}, and "
                f"there are {', '.join(fields)}. Name the volume as one of those"
            )
        return found[0]
