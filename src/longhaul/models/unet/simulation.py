"""Simulated micrographs of cells, saved like real data: one PNG for each image and each mask."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt

from longhaul import durable
from longhaul.models.settings import Simulation
from longhaul.prepare.samples import IMAGE, LABEL
from longhaul.schema import Pair

if TYPE_CHECKING:  # Planning imports this module.
    from longhaul.models.resumable_batches import ResumableBatches

IMAGES_AT_ONCE = 8
MEMBRANE, ORGANELLE = 1, 2
CELL_PX = 36
MEMBRANE_PX = 3.5
ORGANELLE_RADII_PX = (3.5, 7.0)
WOBBLE_PX = 40.0


class SimulatedCells(Simulation):
    """Membranes and organelles are equally dark, so only their shapes tell them apart."""

    name: Literal["cells"]
    count: Annotated[int, Field(ge=1, le=1_000_000)] = 200
    size: Pair = (128, 128)
    noise: NonNegativeFloat = 25.0  # in grey levels
    seed: NonNegativeInt = 0

    def micrograph(self, number: int) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
        """An image and its classes. They do not depend on `count`."""
        from scipy.ndimage import gaussian_filter
        from scipy.spatial import KDTree

        random = np.random.default_rng([self.seed, number])

        def smooth(sigma_px: float) -> NDArray[np.float64]:
            return np.asarray(gaussian_filter(random.normal(size=self.size), sigma_px, mode="wrap"))

        cells = max(self.size[0] * self.size[1] // CELL_PX**2, 2)
        centres = random.random((cells, 2)) * self.size
        pixels = np.stack([along + WOBBLE_PX * smooth(6) for along in np.indices(self.size)], -1)
        distances, nearest = KDTree(centres).query(pixels, 2)
        own, other = np.moveaxis(nearest, -1, 0)
        apart = np.linalg.norm(centres[own] - centres[other], axis=-1)
        to_wall_px = np.diff(distances**2)[..., 0] / (2 * apart)
        radii = random.uniform(*ORGANELLE_RADII_PX, cells) * (random.random(cells) < 0.6)
        classes = np.where(distances[..., 0] < radii[own], ORGANELLE, 0)
        classes[to_wall_px < MEMBRANE_PX / 2] = MEMBRANE
        grey = np.where(classes, 90, random.uniform(140, 190, cells)[own]) + 400 * smooth(8)
        grey = gaussian_filter(grey, 1) + random.normal(0, self.noise, self.size)
        return grey.round().clip(0, 255).astype(np.uint8), classes.astype(np.uint8)

    def write(
        self, folder: Path, guard: Callable[[], None], batches: "ResumableBatches"
    ) -> list[Path]:
        from PIL import Image

        pairs = [
            [folder / field / f"{number:06}.png" for field in (IMAGE, LABEL)]
            for number in range(self.count)
        ]

        def write_missing(rows: slice) -> None:
            for number, paths in enumerate(pairs[rows], rows.start):
                if not all(path.is_file() and path.stat().st_size for path in paths):
                    for path, values in zip(paths, self.micrograph(number), strict=True):
                        with durable.replacing(path, guard) as aside:
                            Image.fromarray(values).save(aside, "PNG")

        batches.write_files("cells", self.count, IMAGES_AT_ONCE, write_missing)
        return [path for pair in pairs for path in pair]
