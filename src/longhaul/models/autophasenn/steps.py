"""Preparation steps for Bragg diffraction volumes: the upsampling recipes, and centring."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveInt, model_validator

from longhaul.formats.members import Files
from longhaul.models.autophasenn import recipes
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
# A further dataset that names no field takes the training's, and with it the upsampling.
IF_MEASURED = f"on a measured volume, and call that {INTENSITY} or {MAGNITUDE} under `fields`"


def _thrice(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,) * 3


# One number stands for all three axes.
Triple = Annotated[tuple[PositiveInt, PositiveInt, PositiveInt], BeforeValidator(_thrice)]


class Upsample(Step):
    """Raise the oversampling of a complex diffraction volume, by padding its object."""

    # What a recipe means by a setting that is left out.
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
                # Words of one length, so that no two samples can spell the same seed.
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


class Centre(Step):
    """Crop or pad a measured volume to `size` about its Bragg peak, and give its magnitude."""

    step: Literal["centre"] = "centre"
    size: Triple = (64, 64, 64)
    about: recipes.About = "brightest"

    @property
    def reads(self) -> tuple[str, ...]:
        return MAGNITUDE, INTENSITY, DIFFRACTION

    @property
    def writes(self) -> tuple[str, ...]:
        return (MAGNITUDE,)

    def shapes_after(self, shapes: Shapes, files: Files) -> Shapes:
        field = self._field(shapes)
        if (shape := shapes[field]) is not None:
            _require_volume(field, shape)
        return {name: each for name, each in shapes.items() if name != field} | {
            MAGNITUDE: self.size
        }

    def bind(self, context: Context) -> Transform:
        def centre(batch: Batch) -> Batch:
            field = self._field(batch)
            _require_volume(field, batch[field].shape[1:])
            boxes = [self._magnitude(field, volume) for volume in batch[field]]
            kept = {name: values for name, values in batch.items() if name != field}
            return kept | {MAGNITUDE: _stacked(boxes)}

        return centre

    def _magnitude(self, field: str, volume: NDArray[Any]) -> NDArray[np.float32]:
        if field == INTENSITY and volume.dtype.kind == "c":
            raise UnfitError(f"{field} is complex, as no counts are. Call the field {DIFFRACTION}")
        # Detectors mark their gaps and dead pixels with negative counts.
        is_signed = field == DIFFRACTION or volume.dtype.kind == "c"
        level = np.abs(volume) if is_signed else volume.clip(min=0)
        if not 0 < (largest := float(level.max())) < LARGEST_MAGNITUDE:
            raise UnfitError(
                f"the largest value of {field} is {largest:.3g}, which is no Bragg peak. Check "
                "the volume"
            )
        level = level.astype(np.float32)
        magnitude = np.sqrt(level, out=level) if field == INTENSITY else level
        if recipes.peaks_in_corners(magnitude):
            raise UnfitError(
                f"{field} has its zero frequency in the corner. Put the step "
                f"fftshift: {{field: {field}}} before this one"
            )
        return recipes.centred(magnitude, self.size, self.about)

    def _field(self, fields: Shapes | Batch) -> str:
        found = [name for name in self.reads if name in fields]
        if len(found) != 1:
            raise UnfitError(
                f"it takes one of the fields {MAGNITUDE}, {INTENSITY} and {DIFFRACTION}, and "
                f"there are {', '.join(fields)}. Name the volume as one of those"
            )
        return found[0]


def _require_volume(field: str, shape: tuple[int, ...]) -> None:
    if len(shape) != 3:
        raise UnfitError(
            f"a sample of {field} is {describe(shape)}, not a volume. Save a scan's frames as "
            "one stack, or check `sample_axes`"
        )


def _stacked(volumes: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Volumes mostly come one at a time, and then need no copy."""
    return volumes[0][np.newaxis] if len(volumes) == 1 else np.stack(volumes)
