"""Simulated scans: a test pattern, a defocused probe, and their diffraction frames."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveFloat

from longhaul import durable
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.settings import Simulation
from longhaul.schema import Pair
from longhaul.store.arrays import save_npy

if TYPE_CHECKING:  # Planning imports this module.
    from longhaul.models.resumable_batches import ResumableBatches

FRAMES_AT_ONCE = 64
SHAPE_RADII_PX = (24.0, 14.0)
SHAPE_PHASE = -1.0
SHAPE_ABSORPTION = 0.25

# Each returns a point's distance from a shape's centre, scaled so that its outline is at 1.
Outline = Callable[[NDArray[Any], NDArray[Any]], NDArray[Any]]
OUTLINES: tuple[Outline, ...] = (
    np.hypot,  # a disc
    lambda y, x: 1 + np.abs(np.hypot(y, x) - 0.72) - 0.28,  # a ring
    lambda y, x: np.maximum(np.abs(y), np.abs(x)) + 0.25,  # a square
    lambda y, x: np.maximum(0.87 * np.abs(x) - y / 2, y) + 0.45,  # a triangle
    lambda y, x: np.maximum(np.minimum(abs(y), abs(x)) + 0.66, np.hypot(y, x)),  # a cross
)


class SimulatedScan(Simulation):
    """Acts as a file with the members frames, positions, object and probe."""

    name: Literal["ptychography"]
    grid: Pair = (48, 48)
    step_px: Annotated[float, Field(ge=1)] = 5.0
    frame_px: Annotated[int, Field(ge=8)] = 64
    photons: Annotated[PositiveFloat, Field(le=1e12)] = 1e6
    seed: NonNegativeInt = 0

    def write(
        self, folder: Path, guard: Callable[[], None], batches: "ResumableBatches | None" = None
    ) -> list[Path]:
        """Without `batches`, the frames are made in memory and all at once."""
        random = np.random.default_rng([self.seed, 0])
        size = (self.frame_px, self.frame_px)
        # Jitter avoids raster grid artefacts in a reconstruction.
        places = np.indices(self.grid).reshape(2, -1).T + random.uniform(
            0, 0.5, (np.prod(self.grid), 2)
        )
        positions = places * self.step_px + self.frame_px // 2
        shape = np.ceil(np.array(self.grid) * self.step_px).astype(int) + self.frame_px
        image = _test_pattern(shape[0], shape[1], random)
        probe = _defocused_probe(self.frame_px, self.photons)
        arrays: dict[str, Any] = {"positions": positions, "object": image, "probe": probe}
        windows = Canvas((0, 0), (shape[0], shape[1])).windows(positions, size)

        def make(rows: slice) -> dict[str, NDArray[Any]]:
            frames = np.empty((rows.stop - rows.start, *size), "<f4")
            for number, frame in enumerate(frames, rows.start):
                noise = np.random.default_rng([self.seed, 1, number])
                frame[...] = measure(image[windows[number]], probe, noise)
            return {"frames": frames}

        made = batches.compute("frames", len(windows), FRAMES_AT_ONCE, make) if batches else None
        for name, values in arrays.items():
            save_npy(folder / f"{name}.npy", values, guard)
        with durable.replacing(folder / "frames.npy", guard) as aside, aside.open("wb") as out:
            header = {"descr": "<f4", "fortran_order": False, "shape": (*self.grid, *size)}
            np.lib.format.write_array_header_1_0(out, header)
            whole = slice(0, len(windows))
            for _, piece in made.pieces() if made else [(whole, make(whole))]:
                out.write(piece["frames"].data)
        return [folder / f"{name}.npy" for name in (*arrays, "frames")]


def measure(
    patch: NDArray[Any], probe: NDArray[Any], random: np.random.Generator
) -> NDArray[np.int64]:
    """Returns a centred frame of photon counts."""
    intensity = np.square(np.abs(np.fft.fft2(patch * probe, norm="ortho")))
    return random.poisson(np.fft.fftshift(intensity))


def _test_pattern(rows: int, columns: int, random: np.random.Generator) -> NDArray[np.complex64]:
    """Returns an object of discs, rings, squares, triangles and crosses, with phase and absorption.

    They are placed at random, largest first, since a network would memorise a lattice.
    """
    thickness, placed = np.zeros((rows, columns)), np.zeros((0, 3))
    for radius in np.linspace(*SHAPE_RADII_PX, rows * columns // 16):
        centre = random.uniform(0, (rows, columns))
        if (np.hypot(*(placed[:, :2] - centre).T) < placed[:, 2] + radius).any():
            continue
        placed = np.vstack([placed, [*centre, radius]])
        low = np.maximum(centre - radius - 1, 0).astype(int)
        high = np.minimum(centre + radius + 2, (rows, columns)).astype(int)
        window = (slice(low[0], high[0]), slice(low[1], high[1]))
        y, x = (np.mgrid[window] - centre[:, None, None]) / radius
        angle, outline = random.uniform(0, 2 * np.pi), OUTLINES[len(placed) % len(OUTLINES)]
        cos, sin = np.cos(angle), np.sin(angle)
        inside_px = (1 - outline(cos * y - sin * x, sin * y + cos * x)) * radius
        thickness[window] = np.maximum(thickness[window], np.clip(inside_px / 2, 0, 1))
    phase = SHAPE_PHASE * (thickness - thickness.mean())
    return np.asarray((0.95 - SHAPE_ABSORPTION * thickness) * np.exp(1j * phase), np.complex64)


def _defocused_probe(size_px: int, photons: float) -> NDArray[np.complex64]:
    """A soft disc, 0.6 of the frame across, with the curved wave front of a beam past its focus."""
    radius = np.hypot(*(np.mgrid[:size_px, :size_px] - size_px // 2)) / size_px
    probe = np.exp(-((radius / 0.3) ** 8)) * np.exp(1j * np.pi * size_px * radius**2)
    return np.asarray(probe * np.sqrt(photons / np.sum(np.abs(probe) ** 2)), np.complex64)
