"""A measured crystal in physical units, where the geometry is known, and its file for ParaView."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from longhaul import durable
from longhaul.models.autophasenn.lattice import Lattice
from longhaul.report.slices import Section
from longhaul.report.vtk import write_structured_grid

NM, PM = 1e-9, 1e-12
SECTION_PX = 121
SECTION_MARGIN = 1.2


@dataclass(frozen=True)
class Calibrated:
    crystal: NDArray[Any]
    lattice: Lattice

    @cached_property
    def arrays(self) -> dict[str, NDArray[Any]]:
        displacement, strain = self.lattice.deformation(self.crystal)
        return {"displacement_m": displacement, "strain": strain, "voxel_m": self.lattice.voxel_m}

    @property
    def inside(self) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(self.arrays["strain"]))

    @property
    def metrics(self) -> dict[str, Any]:
        lattice, count = self.lattice, int(self.inside.sum())
        displacement, strain = (
            float(np.linalg.norm(self.arrays[name][self.inside].astype(float)))
            / max(count, 1) ** 0.5
            for name in ("displacement_m", "strain")
        )
        volume = count * abs(np.linalg.det(lattice.voxel_m))
        return {
            "voxel_size_m": lattice.voxel_size_m.tolist(),
            "voxel_angles_deg": lattice.voxel_angles_deg.tolist(),
            "lattice_spacing_m": lattice.spacing_m,
            "diameter_m": float(np.cbrt(6 / np.pi * volume)),
            "displacement_rms_m": displacement,
            "strain_rms": strain,
        }

    def write(self, path: Path, guard: Callable[[], None]) -> None:
        """Writes a .vts file.

        Outside voxels take the nearest value, since ParaView interpolates.
        """
        nearest = tuple(
            ndimage.distance_transform_edt(
                ~self.inside, return_distances=False, return_indices=True
            )
        )
        amplitude = np.abs(self.crystal)
        scalars = {
            "amplitude": amplitude / (amplitude.max() or 1),
            "support": self.inside,
            "displacement_nm": self.arrays["displacement_m"][nearest] / NM,
            "strain": self.arrays["strain"][nearest],
        }
        points = self.lattice.coordinates_m(amplitude.shape) / NM
        with durable.replacing(path, guard) as aside:
            vectors = {"bragg_vector_per_nm": self.lattice.bragg_per_m * NM}
            write_structured_grid(aside, points, scalars, vectors)

    def sections(self) -> list[Section]:
        """Returns sections through the crystal's centre, normal to each laboratory axis."""
        if not self.inside.any():
            return []
        voxels = np.argwhere(self.inside)
        middle = voxels.mean(axis=0)
        reach_m = np.abs((voxels - middle) @ self.lattice.voxel_m).max()
        reach_m = SECTION_MARGIN * max(reach_m, self.lattice.voxel_size_m.max())
        across, up = np.meshgrid(*[np.linspace(-reach_m, reach_m, SECTION_PX)] * 2)
        per_m, found = np.linalg.inv(self.lattice.voxel_m), []
        for label, values in (
            ("displacement (pm)", self.arrays["displacement_m"] / PM),
            ("strain (%)", 100 * self.arrays["strain"]),
        ):
            planes = {}
            for name in ("xy", "zy", "zx"):
                right, top = (per_m["xyz".index(axis)][:, None, None] for axis in name)
                indices = middle[:, None, None] + right * across + top * up
                sums, weights = (
                    ndimage.map_coordinates(each, indices, order=1)
                    for each in (np.nan_to_num(values), self.inside.astype(np.float32))
                )
                planes[name] = sums / np.where(weights > 0.5, weights, np.nan)
            found.append(Section(label, planes, float(reach_m / NM)))
        return found
