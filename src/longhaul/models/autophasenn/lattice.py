"""A crystal in the laboratory frame: its voxels, and displacement and strain along the Bragg
vector.

Vectors are (x, y, z), with z along the beam and y up, at the middle of the rocking curve.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation
from skimage.restoration import unwrap_phase

from longhaul.formats.units import HC_KEV_M
from longhaul.prepare.geometry import Geometry

# The crystal's surface is at this fraction of its maximum amplitude.
SURFACE = 0.3


@dataclass(frozen=True)
class Lattice:
    bragg_per_m: NDArray[np.float64]  # the scattering vector, of length 2π/d
    voxel_m: NDArray[np.float64]  # (3, 3): the step along each of the crystal's three indices

    @classmethod
    def of(cls, geometry: Geometry, binning: NDArray[Any], shape: tuple[int, ...]) -> "Lattice":
        """`shape` is the magnitude's, whose voxels are bins of (frames, rows, columns)."""
        stated = geometry.stated
        wavenumber = 2 * np.pi * stated["energy_kev"] / HC_KEV_M
        arm = Rotation.from_euler("YX", [stated["delta_deg"], -stated["gamma_deg"]], degrees=True)
        bragg = wavenumber * (arm.apply(_direction("z")) - _direction("z"))
        # In the crystal's frame, the scattering vector rotates opposite to the rocking.
        turn = np.radians(stated["rocking_step_deg"]) * _direction(geometry.rocking_axis or "y")
        pixel = wavenumber * stated["detector_pixel_m"] / stated["distance_m"]
        pixels = [pixel * arm.apply(_direction(n)) for n in geometry.detector_axes or ("-y", "x")]
        spans = np.array([np.cross(bragg, turn), *pixels]) * np.multiply(binning, shape)[:, None]
        return cls(bragg, 2 * np.pi * np.linalg.inv(spans).T)

    @property
    def spacing_m(self) -> float:
        return float(2 * np.pi / np.linalg.norm(self.bragg_per_m))

    @property
    def voxel_size_m(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.voxel_m, axis=1))

    @property
    def voxel_angles_deg(self) -> NDArray[np.float64]:
        """For each voxel edge, the angle between the other two."""
        edges = self.voxel_m / self.voxel_size_m[:, None]
        return np.asarray(np.degrees(np.arccos((edges @ edges.T)[(1, 0, 0), (2, 2, 1)])))

    def coordinates_m(self, shape: tuple[int, ...]) -> NDArray[np.float64]:
        """Returns voxel coordinates (*shape, 3), with the central voxel at the origin."""
        indices = np.moveaxis(np.indices(shape), 0, -1) - np.array(shape) // 2
        return np.asarray(indices @ self.voxel_m)

    def deformation(self, crystal: NDArray[Any]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Returns displacement (m) and strain relative to the mean lattice, NaN outside the
        crystal."""
        amplitude = np.abs(crystal)
        inside = amplitude > SURFACE * amplitude.max()
        if not inside.any():
            return (np.full(crystal.shape, np.nan, np.float32),) * 2
        # A phase ramp only reflects where the peak was centred. Remove most of it first, so that no
        # difference between neighbours wraps.
        flat = np.where(inside, crystal, 0).astype(np.complex128)
        indices = np.indices(crystal.shape)
        ramp = [np.angle(_with_next(flat, axis).sum()) for axis in range(3)]
        flat *= np.exp(-1j * np.tensordot(ramp, indices, 1))
        flat *= np.exp(-1j * np.angle(flat.sum()))
        slopes = np.array([_slope(flat, axis) for axis in range(3)])
        mean_slope = slopes[:, inside].mean(axis=1)
        wrapped = np.ma.masked_array(np.angle(flat), ~inside)
        phase = unwrap_phase(wrapped, rng=0).filled(0)  # type: ignore[no-untyped-call]
        phase -= np.tensordot(mean_slope, indices, 1)
        # The crystal is its density times exp(-i Q·u).
        m_per_rad = -self.spacing_m / (2 * np.pi)
        along = self.bragg_per_m / np.linalg.norm(self.bragg_per_m) @ np.linalg.inv(self.voxel_m)
        displacement, strain = (
            np.where(inside, m_per_rad * (values - values[inside].mean()), np.nan).astype("f4")
            for values in (phase, np.tensordot(along, slopes, 1))
        )
        return displacement, strain


def _direction(name: str) -> NDArray[np.float64]:
    return np.asarray(np.eye(3)["xyz".index(name[-1])] * (-1 if name[0] == "-" else 1))


def _with_next(crystal: NDArray[Any], axis: int) -> NDArray[Any]:
    """Returns products whose angle is the phase step to the next voxel; 0 if either is outside."""
    products = np.roll(crystal, -1, axis) * crystal.conj()
    np.moveaxis(products, axis, 0)[-1] = 0
    return np.asarray(products)


def _slope(crystal: NDArray[Any], axis: int) -> NDArray[np.float64]:
    """Returns the phase gradient in radians per voxel, unaffected by a dislocation's branch cut."""
    products = _with_next(crystal, axis)
    counts = (products != 0).astype(float)
    steps = np.angle(products) * counts
    both, count = (each + np.roll(each, 1, axis) for each in (steps, counts))
    return np.asarray(both / count.clip(min=1))
