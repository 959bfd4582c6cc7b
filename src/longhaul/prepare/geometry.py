"""The instrument's geometry, as far as the user or the file has stated it."""

import math
from typing import Any

from pydantic import PositiveFloat

from longhaul.errors import LonghaulError
from longhaul.formats.units import HC_KEV_M
from longhaul.schema import Settings

# A file may hold a value in single precision.
SAME_WITHIN = 1e-4


class Geometry(Settings):
    pixel_size_m: PositiveFloat | None = None  # of the object: the unit of the positions
    energy_kev: PositiveFloat | None = None
    distance_m: PositiveFloat | None = None  # from the sample to the detector
    detector_pixel_m: PositiveFloat | None = None  # of the frames as they are in the file

    @property
    def stated(self) -> dict[str, float]:
        return self.model_dump(exclude_none=True)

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
