"""The steps `upsample` and `oversample`: from complex diffraction to a magnitude and its object."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, model_validator

from longhaul.formats.members import Files
from longhaul.models.autophasenn import recipes
from longhaul.models.autophasenn.volumes import LARGEST_MAGNITUDE, Triple, require_volume, stacked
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
# An inference dataset with no `fields` inherits those of the training set, and its upsampling.
IF_MEASURED = f"on a measured volume, and call that {INTENSITY} or {MAGNITUDE} under `fields`"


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
            return kept | {MAGNITUDE: stacked(magnitudes), OBJECT: stacked(objects)}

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
        require_volume(DIFFRACTION, shape)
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
