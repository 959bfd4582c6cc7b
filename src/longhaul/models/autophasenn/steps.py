"""Preparation steps for Bragg volumes: upsampling, flat-field correction and centring."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    model_validator,
)

from longhaul.formats.members import ArrayRef, Files
from longhaul.models.autophasenn import binning, detector, recipes
from longhaul.prepare.noise import poisson
from longhaul.prepare.samples import (
    DIFFRACTION,
    IDENTITY,
    INTENSITY,
    MAGNITUDE,
    OBJECT,
    Batch,
    Shapes,
)
from longhaul.prepare.step import Context, Step, Transform, UnfitError, describe, require

PUBLISHED_RATIOS = ((1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 2, 2), (2, 1, 2), (2, 2, 1))
# Well below where float32 overflows and where NumPy refuses a mean.
LARGEST_MAGNITUDE = 1e18
# An inference dataset with no `fields` inherits those of the training set, and its upsampling.
IF_MEASURED = f"on a measured volume, and call that {INTENSITY} or {MAGNITUDE} under `fields`"
# Fields that `centre` adds: which voxels of the magnitude were measured; how many (frames, rows,
# columns) went into each; and how many frames, and pixels of the other frames, were left out.
VALID, BINNING = "valid", "binning"
BLANK_FRAMES, MISSING_PIXELS = "blank_frames", "missing_pixels"


def _thrice(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,) * 3


# One number stands for all three axes.
Triple = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], BeforeValidator(_thrice)]


class Upsample(Step):
    """Raise the oversampling of a complex diffraction volume, by padding its object."""

    # Each recipe's defaults.
    DEFAULTS: ClassVar[dict[str, dict[str, Any]]] = {
        "noisy": {"threshold": 0.1, "noise": "fixed"},
        "defect_free": {"crop": 40, "object_at": "corner"},
    }

    step: Literal["upsample"] = "upsample"
    recipe: Literal["noisy", "defect_free"] = "noisy"
    size: Triple = (64, 64, 64)
    crop: Triple | None = None
    about: recipes.About = "brightest"
    object_at: Literal["middle", "corner"] = "middle"
    threshold: NonNegativeFloat = 0.0
    noise: Literal["none", "fixed", "fresh"] = "none"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0

    @model_validator(mode="before")
    @classmethod
    def _fill_in_the_recipe(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = {name: value for name, value in given.items() if value is not None}
        recipe = given.get("recipe", cls.model_fields["recipe"].default)
        return cls.DEFAULTS.get(str(recipe), {}) | given

    @model_validator(mode="after")
    def _crop_fits(self) -> Self:
        if self.crop and np.greater(self.crop, self.size).any():
            raise ValueError(
                f"would pad a crop of {describe(self.crop)} to {describe(self.size)}. Lower crop, "
                "or raise size"
            )
        return self

    @model_validator(mode="after")
    def _about_has_a_crop(self) -> Self:
        if not self.crop and self.about != "brightest":
            raise ValueError("has about, which places a crop, and no crop. Add one")
        return self

    @property
    def copies(self) -> int:
        return len(self._ratios)

    @property
    def varies_by_epoch(self) -> bool:
        return self.noise == "fresh"

    @property
    def reads(self) -> tuple[str, ...]:
        return (DIFFRACTION,)

    @property
    def writes(self) -> tuple[str, ...]:
        return MAGNITUDE, OBJECT

    @property
    def _ratios(self) -> tuple[tuple[int, ...], ...]:
        return ((1, 1, 1),)

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        if DIFFRACTION not in shapes and {MAGNITUDE, OBJECT} <= shapes.keys():
            raise UnfitError(
                "the volumes have been upsampled already. Keep one such step: for an experiment's "
                "own, give its dataset `prepare: []`"
            )
        require(shapes, DIFFRACTION)
        if (shape := shapes[DIFFRACTION]) is not None:
            self._check(shape)
        kept = {name: each for name, each in shapes.items() if name != DIFFRACTION}
        return kept | {MAGNITUDE: self.size, OBJECT: self.size}

    def bind(self, context: Context) -> Transform:
        epoch = context.epoch if self.varies_by_epoch else 0
        copies = range(self.copies) if context.only_copy is None else [context.only_copy]

        def upsample(batch: Batch) -> Batch:
            volumes = batch[DIFFRACTION]
            if volumes.dtype.kind != "c":
                raise UnfitError(
                    f"{DIFFRACTION} is {volumes.dtype}, and without its phase it gives no object. "
                    f"Use the step centre {IF_MEASURED}"
                )
            self._check(volumes.shape[1:])
            pairs = [
                pair
                for volume, identity in zip(volumes, batch[IDENTITY].tolist(), strict=True)
                for pair in self._pairs(volume, identity, epoch, copies)
            ]
            kept = {n: v.repeat(len(copies), axis=0) for n, v in batch.items() if n != DIFFRACTION}
            magnitudes, objects = zip(*pairs, strict=True)
            return kept | {MAGNITUDE: _stacked(magnitudes), OBJECT: _stacked(objects)}

        return upsample

    def _pairs(
        self, volume: NDArray[Any], identity: int, epoch: int, copies: Sequence[int]
    ) -> list[tuple[NDArray[Any], NDArray[Any]]]:
        """The magnitude and the padded object, of each of those copies."""
        if self.crop:
            volume = recipes.centred(volume, self.crop, self.about)
        pairs = []
        for copy in copies:
            ratios = self._ratios[copy]
            small, largest = recipes.object_of(
                volume, ratios, self.threshold, shifted=self.object_at == "corner"
            )
            self._check_scale(largest, small.size)
            self._check_whole(small)
            if self.recipe == "defect_free":
                small *= 1 / largest
            magnitude = recipes.magnitude_of(small, self.size)
            if self.noise != "none":
                # Fixed-width words, so that no two samples get the same seed.
                words = np.array([self.seed, identity, copy, epoch], "<u8").view("<u4")
                magnitude = poisson(magnitude, np.random.Generator(np.random.SFC64(words)))
            pairs.append((magnitude, recipes.centred(small, self.size)))
        return pairs

    def _check(self, shape: tuple[int, ...]) -> None:
        _require_volume(DIFFRACTION, shape)
        box = self.crop or shape
        if np.greater(box, shape).any():
            raise UnfitError(
                f"a crop of {describe(box)} does not fit in {describe(shape)}. Lower crop"
            )
        if np.greater(box, self.size).any():
            raise UnfitError(
                f"{describe(box)} cannot be padded to {describe(self.size)}. Raise size or set "
                f"crop; or use the step centre {IF_MEASURED}"
            )
        if np.greater(self._ratios, box).any():
            raise UnfitError(f"a ratio leaves nothing of {describe(box)}. Lower it")

    def _check_whole(self, crystal: NDArray[Any]) -> None:
        if recipes.lies_in_corners(crystal):
            other = "middle" if self.object_at == "corner" else "corner"
            raise UnfitError(
                f"the object lies at the {other} of its box, so padding would cut it in pieces. "
                f"Set object_at: {other}"
            )

    def _check_scale(self, largest: float, voxels: int) -> None:
        if not largest or largest < self.threshold:
            raise UnfitError(
                f"nothing is left of the object, whose largest modulus is {largest:.3g}. Check "
                "the volume, or lower the threshold"
            )
        if not 1 / LARGEST_MAGNITUDE < largest < LARGEST_MAGNITUDE / voxels:
            raise UnfitError(f"the object's modulus reaches {largest:.3g}. Scale it to about 1")


class Oversample(Upsample):
    """Upsample each crystal once for each of `ratios`, by which its object is shrunk."""

    DEFAULTS: ClassVar[dict[str, dict[str, Any]]] = {
        "noisy": Upsample.DEFAULTS["noisy"],
        "defect_free": {"crop": 32, "about": "middle", "object_at": "corner", "threshold": 0.1},
    }

    step: Literal["oversample"] = "oversample"  # type: ignore[assignment]
    recipe: Literal["noisy", "defect_free"] = "defect_free"
    ratios: Annotated[tuple[Triple, ...], Field(min_length=1)] = PUBLISHED_RATIOS

    @property
    def _ratios(self) -> tuple[tuple[int, ...], ...]:
        return self.ratios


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
            _require_volume(INTENSITY, shape)
            for ref in (ref for ref in self.arrays() if ref.file in files.members):
                self._window(ref, files.open(ref).shape, shape)
        return shapes

    def bind(self, context: Context) -> Transform:
        images = {ref: context.files.open(ref).read_all() for ref in self.arrays()}

        def under(ref: ArrayRef, shape: tuple[int, ...]) -> NDArray[Any]:
            window = self._window(ref, images[ref].shape, shape)
            return np.reshape(images[ref][window], shape[-2:])

        def corrected(raw: NDArray[Any]) -> NDArray[np.float32]:
            _require_counts(raw)
            counts = detector.measured_counts(raw)
            if self.dark:
                offset = detector.dark_offset(under(self.dark, raw.shape))
                counts = (counts - _mostly_good(self.dark, offset)).clip(min=0)
            if self.white:
                counts /= _mostly_good(self.white, detector.response(under(self.white, raw.shape)))
            return counts

        return lambda batch: batch | {INTENSITY: _stacked([*map(corrected, batch[INTENSITY])])}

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


def _thrice_unless_auto(value: Any) -> Any:
    return (0, 0, 0) if value == "auto" else _thrice(value)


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
        _require_volume(field, shape)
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
            _require_counts(volume)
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


def _require_counts(volume: NDArray[Any]) -> None:
    _require_volume(INTENSITY, volume.shape)
    if volume.dtype.kind == "c":
        raise UnfitError(
            f"{INTENSITY} is complex, but counts must be real. Call the field {DIFFRACTION}"
        )


def _require_volume(field: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3:
        raise UnfitError(
            f"a sample of {field} is {describe(shape)}, not a volume. Name a scan's frames "
            f"as the `members` of {INTENSITY}, or check `sample_axes`"
        )


def _stacked(volumes: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Volumes mostly come one at a time, and then need no copy."""
    return volumes[0][np.newaxis] if len(volumes) == 1 else np.stack(volumes)
