"""Synthetic training frames: randomly rotated patches of an object, illuminated by a probe."""

import math
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from longhaul.models.ptychonn.canvas import Size, central
from longhaul.models.ptychonn.dead_leaves import dead_leaves
from longhaul.models.ptychonn.orientations import as_stated
from longhaul.models.ptychonn.probes import Probe, brightness, widened, with_counts
from longhaul.models.ptychonn.reconstruction import Reconstruction
from longhaul.models.ptychonn.rotation import Rotator
from longhaul.prepare.noise import poisson
from longhaul.prepare.samples import (
    FRAMES,
    IDENTITY,
    LABELLED,
    LABELS,
    POSITIONS,
    STATED_POSITIONS,
    VALID,
    Batch,
    validity_fields,
)
from longhaul.prepare.step import Maker

Range = tuple[float, float]

# Defaults when only a probe is given: its photons, and its defocus as a fraction of a frame's side.
PHOTONS, DEFOCUS_FRACTION = (1e5, 1e7), 0.05
DEFOCUS_STEPS = 17
# Each random object is this many frames wide, and supplies this many samples.
OBJECT_FRAMES, SAMPLES_PER_OBJECT = 3, 128


class Beam:
    """A probe with random flux and defocus. Frames are scaled back to the probe's own flux."""

    def __init__(self, probe: Probe, photons: Range | None, defocus_px: Range | None) -> None:
        self._counts, self._photons = brightness(probe).sum(), photons
        self._probes = (
            widened(probe, np.linspace(*defocus_px, DEFOCUS_STEPS)) if defocus_px else [probe]
        )

    def frame(
        self, patch: NDArray[np.complex64], random: np.random.Generator
    ) -> NDArray[np.float32]:
        probe = self._probes[random.integers(len(self._probes))]
        if not self._photons:
            return counted(patch, probe, random)
        gain = math.exp(random.uniform(*np.log(self._photons))) / float(self._counts)
        return counted(patch, probe * math.sqrt(gain), random) / gain


def from_labels(
    found: Reconstruction,
    example: Batch,
    photons: Range | None,
    defocus_px: Range | None,
    zoom: Range | None,
    seed: int,
) -> Maker:
    """Makes samples from a reconstruction, with `example`'s fields and the scan's missing
    pixels."""
    rotator = Rotator(found.image, found.frame_shape, zoom[0] if zoom else 1)
    beam = Beam(found.probe, photons, defocus_px)
    low, high, origin = found.positions.min(0), found.positions.max(0), found.canvas.origin
    size, count_dtype = example[LABELS].shape[1:], example[FRAMES].dtype

    def make(start: int, stop: int) -> Batch:
        batch = {n: np.zeros((stop - start, *v.shape[1:]), v.dtype) for n, v in example.items()}
        positions = batch[POSITIONS]
        for row, number in enumerate(range(start, stop)):
            random = np.random.default_rng([seed, number])
            positions[row] = random.uniform(low, high)
            patch = _random_patch(rotator, positions[row] - origin, zoom, random)
            counts = beam.frame(patch, random) * found.valid
            if count_dtype.kind in "iu":
                # In float32, the largest value of a wide integer type would round up, and overflow.
                counts = np.rint(counts, dtype=float).clip(0, np.iinfo(count_dtype).max)
            batch[FRAMES][row], batch[LABELS][row] = counts, central(patch, size)
        known = {
            LABELLED: np.ones(stop - start, bool),
            STATED_POSITIONS: as_stated(positions, found.orientation),
            VALID: np.repeat(found.valid[np.newaxis], stop - start, axis=0),
        }
        return batch | {name: values for name, values in known.items() if name in batch}

    return make


def from_probe(
    probe: Probe,
    valid: NDArray[np.bool_] | None,
    size: Size | None,
    photons: Range | None,
    defocus_px: Range | None,
    zoom: Range | None,
    seed: int,
) -> Maker:
    """Makes samples from random objects. They belong to no scan, so their positions are 0."""
    frame, photons = probe.shape[1:], photons or PHOTONS
    size, side = size or tuple(n // 2 for n in frame), OBJECT_FRAMES * max(frame)
    defocus_px = defocus_px or (-DEFOCUS_FRACTION * min(frame), DEFOCUS_FRACTION * min(frame))
    beam = Beam(with_counts(probe, math.sqrt(math.prod(photons))), photons, defocus_px)

    @lru_cache(maxsize=1)
    def rotator(number: int) -> Rotator:
        image = dead_leaves(side, max(frame), np.random.default_rng([seed, number, 1]))
        return Rotator(image, frame, zoom[0] if zoom else 1)

    def make(start: int, stop: int) -> Batch:
        frames = np.empty((stop - start, *frame), np.float32)
        labels = np.empty((stop - start, *size), np.complex64)
        for row, number in enumerate(range(start, stop)):
            random = np.random.default_rng([seed, number])
            patch = _random_patch(
                rotator(number // SAMPLES_PER_OBJECT), random.uniform(0, side, 2), zoom, random
            )
            frames[row], labels[row] = beam.frame(patch, random), central(patch, size)
        masks = np.ones(frames.shape, bool) & (True if valid is None else valid)
        return validity_fields(masks) | {
            FRAMES: frames * masks,
            LABELS: labels,
            POSITIONS: np.zeros((stop - start, 2)),
            IDENTITY: np.arange(start, stop, dtype=np.uint64),
        }

    return make


def _random_patch(
    rotator: Rotator, centre: NDArray[Any], zoom: Range | None, random: np.random.Generator
) -> NDArray[np.complex64]:
    angle, hand = random.uniform(0, 2 * np.pi), 2 * int(random.integers(2)) - 1
    factor = math.exp(random.uniform(*np.log(zoom))) if zoom else 1
    return rotator.patch(centre, angle, hand, factor)


def counted(
    patch: NDArray[np.complex64], probe: Probe, random: np.random.Generator
) -> NDArray[np.float32]:
    """Returns a centred frame of photon counts."""
    far_field = fft.fft2(patch * probe, norm="ortho", overwrite_x=True)
    intensity = (np.square(far_field.real) + np.square(far_field.imag)).sum(axis=0)
    return poisson(fft.fftshift(intensity), random)
