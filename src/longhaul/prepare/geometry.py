"""The instrument's geometry, as far as the user has stated it."""

from pydantic import PositiveFloat

from longhaul.schema import Settings

# Planck's constant times the speed of light.
HC_KEV_M = 1.23984198e-9


class Geometry(Settings):
    pixel_size_m: PositiveFloat | None = None  # of the object: the unit of the positions
    energy_kev: PositiveFloat | None = None
    distance_m: PositiveFloat | None = None  # from the sample to the detector
    detector_pixel_m: PositiveFloat | None = None  # of the frames as they are in the file

    def object_pixel_m(self, raw_frame_shape: tuple[int, ...]) -> float | None:
        """As stated, or else as the far field of square frames implies: λ·z / (n·p)."""
        if self.pixel_size_m:
            return self.pixel_size_m
        rows, columns = raw_frame_shape[-2:]
        if self.energy_kev and self.distance_m and self.detector_pixel_m and rows == columns:
            return HC_KEV_M / self.energy_kev * self.distance_m / (rows * self.detector_pixel_m)
        return None
