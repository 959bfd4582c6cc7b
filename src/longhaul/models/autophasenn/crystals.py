"""Generates random faceted, strained nanocrystals."""

import itertools

import numpy as np
from numpy.typing import NDArray

# The normals of a cubic lattice's {100}, {110} and {111} planes, and their counts of nonzero
# indices.
MILLER = np.array([index for index in itertools.product((-1, 0, 1), repeat=3) if any(index)])
FAMILY = np.abs(MILLER).sum(axis=1)
# A facet's distance from the centre, by family. As in gold, {111} lies nearest and {110} furthest.
FACET_DISTANCE = np.array([np.nan, 1.0, 1.15, 0.95])[FAMILY]
FACET_SPREAD = 0.25
STRETCH = 0.25
SURFACE_DEPTH = 0.25  # of the radius, over which the lattice relaxes


def crystal(
    size_px: int, diameter: tuple[float, float], phase_rad: float, random: np.random.Generator
) -> NDArray[np.complex64]:
    """Returns a complex64 cube of side `size_px`, with amplitude 1 inside the crystal and 0
    outside.

    `diameter` bounds its mean width, as a fraction of the side. `phase_rad` bounds its RMS phase,
    which is then compressed to stay within ±π.
    """
    radius_px = random.uniform(*diameter) * size_px / 2
    axis = np.arange(size_px, dtype=np.float32) - (size_px - 1) / 2
    points = np.stack(np.meshgrid(axis, axis, axis, indexing="ij")).reshape(3, -1)

    normals = MILLER / np.sqrt(FAMILY)[:, None]
    distances = radius_px * FACET_DISTANCE * (1 + random.uniform(-1, 1, len(MILLER)) * FACET_SPREAD)
    stretch = np.exp(random.uniform(-STRETCH, STRETCH, 3))
    normals = normals / (stretch / np.cbrt(stretch.prod())) @ _rotation(random)
    lengths = np.linalg.norm(normals, axis=1)
    planes = (normals / lengths[:, None]).astype(np.float32)
    room_px = (distances / lengths).astype(np.float32)[:, None] - planes @ points
    # A magnitude does not determine position, so put the centre of mass in the middle.
    centre = np.average(points, 1, np.clip(room_px.min(axis=0) + 0.5, 0, 1))
    depth_px = (room_px - planes @ centre[:, None]).min(axis=0)
    # The box's walls act as facets too, so that no crystal wraps around.
    depth_px = np.minimum(depth_px, size_px / 2 - 1 - np.abs(points).max(axis=0))

    amplitude = np.clip(depth_px + 0.5, 0, 1)
    inside = amplitude > 0
    phase = _displacement(points[:, inside] / radius_px, depth_px[inside] / radius_px, random)
    phase = _without_ramp(phase, points[:, inside], amplitude[inside])
    phase *= random.uniform(0, phase_rad) / max(phase.std(), 1e-12)
    phase = np.pi * np.tanh(phase / np.pi)
    values = np.zeros(size_px**3, np.complex64)
    values[inside] = amplitude[inside] * np.exp(1j * phase)
    return values.reshape((size_px,) * 3)


def _rotation(random: np.random.Generator) -> NDArray[np.float64]:
    """Returns a uniformly random orthogonal matrix, including reflections."""
    turn, triangle = np.linalg.qr(random.normal(size=(3, 3)))
    return np.asarray(turn * np.sign(np.diag(triangle)))


def _displacement(
    points: NDArray[np.floating], depth: NDArray[np.floating], random: np.random.Generator
) -> NDArray[np.float64]:
    """Displacement along the scattering vector: a smooth bulk field plus surface relaxation."""
    terms = [
        random.normal() * points[list(axes)].prod(axis=0, dtype=np.float64)
        for degree in (2, 3)
        for axes in itertools.combinations_with_replacement(range(3), degree)
    ]
    along = random.normal(size=3) @ points
    return np.asarray(np.sum(terms, axis=0) + along * np.exp(-depth.clip(min=0) / SURFACE_DEPTH))


def _without_ramp(
    phase: NDArray[np.float64], points: NDArray[np.floating], weights: NDArray[np.floating]
) -> NDArray[np.float64]:
    """Removes uniform strain, which only shifts the Bragg peak that a measurement is centred on."""
    basis = np.vstack([np.ones(len(phase)), points])
    fit = np.linalg.lstsq((basis * weights) @ basis.T, (basis * weights) @ phase, rcond=None)[0]
    return np.asarray(phase - fit @ basis)
