"""Records how samples were prepared. Shards store this, and so do models trained on them."""

import math
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

from pydantic import field_validator

from longhaul.prepare.detector import Detector
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.packed import PackedArray
from longhaul.prepare.samples import FRAMES
from longhaul.prepare.step import Step, copies_made, describe, steps_on
from longhaul.schema import Settings, key_settings

GEOMETRY_TOLERANCE = 0.01
# Scans whose fluxes differ by less than this are not rescaled to each other.
FLUX_TOLERANCE = 0.1
# The manifest attribute that lists the steps which a reader must still apply.
WHILE_LOADING = "while_loading"


class Origin(Settings):
    grid: tuple[int, ...]  # of the measured samples, which come first
    copies: int = 1  # made of each sample by the steps, and stored consecutively
    raw_frame_shape: tuple[int, ...] = ()
    frame_steps: tuple[dict[str, Any], ...] = ()  # from a raw frame to a prepared one
    geometry: Geometry = Geometry()
    # The geometry that converted the positions to pixels, if they were lengths.
    measured_geometry: Geometry | None = None
    # Only for a scan:
    detector: Detector | None = None
    probes: tuple[PackedArray, ...] | None = None  # each (modes, rows, columns), if any is known
    axes: tuple[str, str] | None = None  # as the field of its positions states them
    orientation: tuple[int, int] | None = None  # set if a reconstruction corrected the axes

    @field_validator("frame_steps")
    @classmethod
    def _without_augmentation(cls, steps: tuple[dict[str, Any], ...]) -> tuple[dict[str, Any], ...]:
        """A user's `fresh` step must not run on frames to predict, though older models list it."""
        return tuple(step for step in steps if not step.get("fresh"))

    @classmethod
    def of(cls, attributes: Mapping[str, Any]) -> "Origin":
        """Reads the origin of the stored samples from a manifest's attributes."""
        return cls.model_validate({k: v for k, v in attributes.items() if k != WHILE_LOADING})

    @property
    def attributes(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude={"geometry"}, exclude_none=True)

    def after(self, steps: Sequence[Step]) -> "Origin":
        frame_steps = (*self.frame_steps, *key_settings(steps_on(FRAMES, steps)))
        copies = self.copies * copies_made(steps)
        return self.model_copy(update={"frame_steps": frame_steps, "copies": copies})

    @property
    def measured(self) -> int:
        return math.prod(self.grid) * self.copies

    @property
    def known_geometry(self) -> Geometry:
        measured = self.measured_geometry or Geometry()
        return Geometry(**self.geometry.stated | measured.stated)

    @property
    def pixel_size_m(self) -> float | None:
        geometry, shape = self.known_geometry, self.raw_frame_shape
        return geometry.object_pixel_m(shape) if len(shape) > 1 else geometry.pixel_size_m

    def assuming(self, trained: "Origin") -> "Origin":
        """Returns this origin, with unset geometry taken from a trained model's."""
        if self.measured_geometry:
            # Geometry that was added after the samples were prepared has had no preflight check.
            self.geometry.require_agreement(self.measured_geometry, "The dataset's geometry")
        assumed = trained.known_geometry
        if self.raw_frame_shape != trained.raw_frame_shape:
            assumed = assumed.model_copy(update={"pixel_size_m": None})
        return self.model_copy(update={"geometry": self.known_geometry.over(assumed)})

    def differences(self, trained: "Origin") -> list[str]:
        """Describes how these samples differ from those that a model was trained on."""
        found = []
        if self.raw_frame_shape != (trained.raw_frame_shape or self.raw_frame_shape):
            found.append(
                f"its geometry differs: raw frames are {describe(self.raw_frame_shape)}, and "
                f"were {describe(trained.raw_frame_shape)} in training"
            )
        if self.frame_steps != trained.frame_steps:
            found.append("its frames are prepared by other steps than those in training")
        ours = self.known_geometry.model_dump() | {"pixel_size_m": self.pixel_size_m}
        theirs: dict[str, Any] = trained.known_geometry.model_dump() | {
            "pixel_size_m": trained.pixel_size_m
        }
        found += [
            f"its geometry differs: {name} is {value:g}, and was {theirs[name]:g} in training"
            for name, value in ours.items()
            if value
            and theirs[name]
            and not math.isclose(value, theirs[name], rel_tol=GEOMETRY_TOLERANCE)
        ]
        return found


def geometry_conflict(geometries: Mapping[str, Geometry]) -> str | None:
    """Describes the first geometry value on which two of the datasets disagree, if any."""
    for (one, ours), (other, theirs) in combinations(geometries.items(), 2):
        for key, value in ours.stated.items():
            second = theirs.stated.get(key, value)
            if not math.isclose(value, second, rel_tol=GEOMETRY_TOLERANCE):
                return (
                    f"{key} is {value:g} in {one}, and {second:g} in {other}. A model learns one "
                    "geometry, so train one on each"
                )
    return None
