"""Simulated crystals, saved like the published ones: one complex diffraction volume per file."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, NonNegativeInt, model_validator

from longhaul import durable
from longhaul.models.autophasenn.crystals import crystal
from longhaul.models.settings import Simulation
from longhaul.store.arrays import save_npy

if TYPE_CHECKING:  # Planning imports this module.
    from longhaul.models.resumable_batches import ResumableBatches

CRYSTALS_AT_ONCE = 8
NPY_HEADER_BYTES = 128

Diameter = Annotated[float, Field(ge=0.2, le=1)]


class SimulatedCrystals(Simulation):
    """Acts as an archive with a member for each crystal."""

    name: Literal["crystals"]
    count: Annotated[int, Field(ge=1, le=1_000_000)] = 1000
    size: Annotated[int, Field(ge=16, le=128)] = 32
    diameter: tuple[Diameter, Diameter] = (0.4, 0.7)
    phase_rad: NonNegativeFloat = 1.0
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _diameters_rise(self) -> Self:
        if self.diameter[0] > self.diameter[1]:
            raise ValueError("has a diameter range in descending order. Put the smaller one first")
        return self

    def volume(self, number: int) -> NDArray[np.complex64]:
        """fftshift(fftn(crystal)). It does not depend on `count`."""
        random = np.random.default_rng([self.seed, number])
        values = crystal(self.size, self.diameter, self.phase_rad, random)
        return np.fft.fftshift(np.fft.fftn(values)).astype(np.complex64)

    def write(
        self, folder: Path, guard: Callable[[], None], batches: "ResumableBatches"
    ) -> list[Path]:
        paths = [folder / f"crystal_{number:06}.npy" for number in range(self.count)]

        def write_missing(rows: slice) -> None:
            for number, path in enumerate(paths[rows], rows.start):
                if not durable.has_size(path, NPY_HEADER_BYTES + 8 * self.size**3):
                    save_npy(path, self.volume(number), guard)

        batches.write_files("crystals", self.count, CRYSTALS_AT_ONCE, write_missing)
        return paths
