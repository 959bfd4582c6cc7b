"""The instrument's geometry, as far as the user or the file has stated it."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from longhaul.errors import LonghaulError
from longhaul.formats.units import HC_KEV_M
from longhaul.schema import Settings

# A file may hold a value in single precision.
SAME_WITHIN = 1e-4
# In degrees. The detector must lie so far out of the plane of the beam and the rocking axis.
LEAST_ANGLE_DEG = 0.1

Angle = Annotated[float, Field(ge=-180, le=180)]
Direction = Literal["x", "-x", "y", "-y"]


class Geometry(Settings):
    pixel_size_m: PositiveFloat | None = None  # of the object: the unit of the positions
    energy_kev: PositiveFloat | None = None
    distance_m: PositiveFloat | None = None  # from the sample to the detector
    detector_pixel_m: PositiveFloat | None = None  # of the frames as they are in the file
    # Of a rocking curve. The beam runs along z, y is up, and x completes a right-handed set.
    delta_deg: Angle | None = None  # of the detector, towards x
    gamma_deg: Angle | None = None  # and then towards y
    rocking_step_deg: Angle | None = None
    rocking_axis: Direction | None = None
    # Where a frame's row and column numbers rise, with the detector in the direct beam.
    detector_axes: tuple[Direction, Direction] | None = None

    @model_validator(mode="after")
    def _rocking_curve_is_whole(self) -> Self:
        angles = ("delta_deg", "gamma_deg", "rocking_step_deg")
        if not (self.stated.keys() & angles or self.rocking_axis or self.detector_axes):
            return self
        needed = (*angles, "energy_kev", "distance_m", "detector_pixel_m")
        if lacking := [name for name in needed if name not in self.stated]:
            raise ValueError(f"is of a rocking curve, and lacks {', '.join(lacking)}. Add that")
        if self.detector_axes and len({name[-1] for name in self.detector_axes}) < 2:
            raise ValueError("has detector_axes along one line. Name x and y, as in [-y, x]")
        delta, gamma, step = (math.radians(self.stated[name]) for name in angles)
        is_about_x = (self.rocking_axis or "y").endswith("x")
        sweep = math.sin(gamma) if is_about_x else math.sin(delta) * math.cos(gamma)
        if not step or abs(sweep) < math.radians(LEAST_ANGLE_DEG):
            raise ValueError(
                "has a rocking that does not move the Bragg peak through the detector. Check "
                "rocking_step_deg and rocking_axis against delta_deg and gamma_deg"
            )
        return self

    @property
    def stated(self) -> dict[str, Any]:
        """Its numbers."""
        return self.model_dump(exclude_none=True, exclude={"rocking_axis", "detector_axes"})

    def object_pixel_m(self, raw_frame_shape: tuple[int, ...]) -> float | None:
        """As stated, or else as the far field of square frames implies: λ·z / (n·p)."""
        if self.pixel_size_m:
            return self.pixel_size_m
        rows, columns = raw_frame_shape[-2:]
        if self.energy_kev and self.distance_m and self.detector_pixel_m and rows == columns:
            return HC_KEV_M / self.energy_kev * self.distance_m / (rows * self.detector_pixel_m)
        return None

    def over(self, other: "Geometry") -> "Geometry":
        """This, and the other wherever this states nothing."""
        assumed = other.stated
        # A pixel size follows from the rest, so it carries over only if the rest does.
        if any(assumed.get(name, value) != value for name, value in self.stated.items()):
            assumed.pop("pixel_size_m", None)
        return Geometry(**assumed | self.stated)

    def require_agreement(self, used: "Geometry", where: str) -> None:
        """`used` has turned positions into pixels. `where` names this one in an error."""
        for name, value in self.stated.items():
            if not math.isclose(value, other := used.stated.get(name, value), rel_tol=SAME_WITHIN):
                raise LonghaulError(
                    f"{where}.{name} is {value:g}, but the positions become pixels by the file's "
                    f"{other:g}. Remove it; or, to have it count, give the field positions its "
                    "`unit`."
                )


class Scale(Settings):
    """What the rest of a dataset's settings say of the pixels that its positions are to be in."""

    geometry: Geometry | None = None
    # Those that the frames go through before they are reconstructed, if one of them crops.
    steps: tuple[dict[str, Any], ...] | None = None

    def field_of_view(self, raw_side: int, axis: int) -> float:
        """A frame's side after the steps, in the detector's pixels."""
        side, pitch = float(raw_side), 1.0
        for step in self.steps or ():
            if step["step"] == "crop":
                side = step["size"][axis] if "size" in step else side - 2 * step["margin"]
            elif step["step"] in ("bin", "resize"):
                factor = step["factor"][axis] if "factor" in step else side / step["size"][axis]
                side, pitch = side / factor, pitch * factor
        return side * pitch
