"""The instrument's geometry, as far as the config or the data file gives it."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from longhaul.errors import LonghaulError
from longhaul.formats.units import HC_KEV_M
from longhaul.schema import Settings

# A relative tolerance, since files may store values in single precision.
RELATIVE_TOLERANCE = 1e-4
# The detector must be at least this far out of the plane of the beam and the rocking axis.
MIN_ANGLE_DEG = 0.1

Angle = Annotated[float, Field(ge=-180, le=180)]
Direction = Literal["x", "-x", "y", "-y"]


class Geometry(Settings):
    pixel_size_m: PositiveFloat | None = None  # in the object plane; the unit of the positions
    energy_kev: PositiveFloat | None = None
    distance_m: PositiveFloat | None = None  # from the sample to the detector
    detector_pixel_m: PositiveFloat | None = None  # of the frames as they are in the file
    # For a rocking curve. The beam runs along z, y is up, and x completes a right-handed frame.
    delta_deg: Angle | None = None  # of the detector, towards x
    gamma_deg: Angle | None = None  # and then towards y
    rocking_step_deg: Angle | None = None
    rocking_axis: Direction | None = None
    # The directions of increasing row and column index, with the detector in the direct beam.
    detector_axes: tuple[Direction, Direction] | None = None

    @model_validator(mode="after")
    def _check_rocking_curve(self) -> Self:
        angles = ("delta_deg", "gamma_deg", "rocking_step_deg")
        if not (self.stated.keys() & angles or self.rocking_axis or self.detector_axes):
            return self
        needed = (*angles, "energy_kev", "distance_m", "detector_pixel_m")
        if missing := [name for name in needed if name not in self.stated]:
            raise ValueError(f"describes a rocking curve, and lacks {', '.join(missing)}. Add that")
        if self.detector_axes and len({name[-1] for name in self.detector_axes}) < 2:
            raise ValueError("has two parallel detector_axes. Name x and y, as in [-y, x]")
        delta, gamma, step = (math.radians(self.stated[name]) for name in angles)
        is_about_x = (self.rocking_axis or "y").endswith("x")
        sweep = math.sin(gamma) if is_about_x else math.sin(delta) * math.cos(gamma)
        if not step or abs(sweep) < math.radians(MIN_ANGLE_DEG):
            raise ValueError(
                "has a rocking that does not move the Bragg peak through the detector. Check "
                "rocking_step_deg and rocking_axis against delta_deg and gamma_deg"
            )
        return self

    @property
    def stated(self) -> dict[str, Any]:
        """The numeric settings that are set."""
        return self.model_dump(exclude_none=True, exclude={"rocking_axis", "detector_axes"})

    def object_pixel_m(self, raw_frame_shape: tuple[int, ...]) -> float | None:
        """Returns the stated pixel size, or else λ·z / (n·p) for square far-field frames."""
        if self.pixel_size_m:
            return self.pixel_size_m
        rows, columns = raw_frame_shape[-2:]
        if self.energy_kev and self.distance_m and self.detector_pixel_m and rows == columns:
            return HC_KEV_M / self.energy_kev * self.distance_m / (rows * self.detector_pixel_m)
        return None

    def over(self, other: "Geometry") -> "Geometry":
        """Returns this geometry, with unset values taken from `other`."""
        assumed = other.stated
        # The pixel size depends on the other values, so inherit it only if they agree.
        if any(assumed.get(name, value) != value for name, value in self.stated.items()):
            assumed.pop("pixel_size_m", None)
        return Geometry(**assumed | self.stated)

    def require_agreement(self, used: "Geometry", where: str) -> None:
        """Raises if this differs from `used`, the geometry that converted positions to pixels.

        `where` names this geometry in the error.
        """
        for name, value in self.stated.items():
            if not math.isclose(
                value, other := used.stated.get(name, value), rel_tol=RELATIVE_TOLERANCE
            ):
                raise LonghaulError(
                    f"{where}.{name} is {value:g}, but the positions are converted to pixels with "
                    f"the file's {other:g}. Remove it or, to override the file, set `unit` in the "
                    "field positions."
                )


class Scale(Settings):
    """The dataset's other settings that decide the pixel size its positions are converted to."""

    geometry: Geometry | None = None
    # The steps applied to the frames before reconstruction, if any of them crops.
    steps: tuple[dict[str, Any], ...] | None = None

    def field_of_view(self, raw_side: int, axis: int) -> float:
        """Returns a frame's width along `axis` after the steps, in detector pixels."""
        side, pitch = float(raw_side), 1.0
        for step in self.steps or ():
            if step["step"] == "crop":
                side = step["size"][axis] if "size" in step else side - 2 * step["margin"]
            elif step["step"] in ("bin", "resize"):
                factor = step["factor"][axis] if "factor" in step else side / step["size"][axis]
                side, pitch = side / factor, pitch * factor
        return side * pitch
