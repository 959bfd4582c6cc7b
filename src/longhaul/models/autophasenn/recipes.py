"""The arithmetic of the upsampling recipes, on one volume at a time.

A diffraction volume has its zero frequency at index n // 2 of each axis. A centred box keeps that
index in the middle.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

About = Literal["brightest", "mass", "middle"]
Size = tuple[int, ...]

# A bound on a single-precision FFT's error, as a fraction of its largest value.
SINGLE_ERROR = 2e-6
CORNERS_OVER_MIDDLE = 4
WRAPPED_FRACTION = 0.1
COLUMNS = 256


def centred(volume: NDArray[Any], size: Size, about: About = "middle") -> NDArray[Any]:
    """Returns a box of `size` centred on the voxel that `about` selects, padded with zeros."""
    taken, placed = [], []
    for centre, have, want in zip(_centre(volume, about), volume.shape, size, strict=True):
        start = centre - want // 2
        taken.append(slice(max(start, 0), min(start + want, have)))
        placed.append(slice(taken[-1].start - start, taken[-1].stop - start))
    box = np.zeros(size, volume.dtype)
    box[tuple(placed)] = volume[tuple(taken)]
    return box


def _centre(volume: NDArray[Any], about: About) -> Sequence[int]:
    if about == "middle" or not volume.any():
        return [n // 2 for n in volume.shape]
    if about == "brightest":
        return [int(n) for n in np.unravel_index(np.abs(volume).argmax(), volume.shape)]
    intensity = np.square(np.abs(volume), dtype=np.float64)
    profiles = [intensity.sum(axis=others) for others in ((1, 2), (0, 2), (0, 1))]
    return [round(float(np.average(np.arange(len(each)), weights=each))) for each in profiles]


def object_of(
    diffraction: NDArray[Any], ratios: Size, threshold: float, *, shifted: bool
) -> tuple[NDArray[np.complex64], float]:
    """Returns the object, zeroed where its modulus is under `threshold`, and its largest modulus.

    The object is ifftn(ifftshift(diffraction)), ifftshifted again if `shifted`, on a grid that is
    `ratios` times as coarse.
    """
    for dtype in (np.complex64, np.complex128):
        with np.errstate(over="ignore", invalid="ignore"):
            crystal = _inverse(diffraction.astype(dtype, copy=False), ratios, shifted)
            modulus = np.abs(crystal)
        largest = float(modulus.max())
        # One voxel more or less changes every magnitude, so redo a borderline case in double
        # precision.
        tolerance = SINGLE_ERROR * largest
        if np.isfinite(largest) and not (
            threshold and np.abs(modulus - threshold).min() < tolerance
        ):
            break
    # Multiplying by a mask would leave -0, whose phase is π.
    crystal = np.where(modulus < threshold, 0, crystal)
    with np.errstate(over="ignore"):
        return crystal.astype(np.complex64, copy=False), largest


def _inverse(diffraction: NDArray[Any], ratios: Size, shifted: bool) -> NDArray[Any]:
    crystal = np.fft.ifftn(np.fft.ifftshift(diffraction))
    crystal = np.fft.ifftshift(crystal) if shifted else crystal
    if max(ratios) == 1:
        return crystal
    kept = tuple(n // ratio for n, ratio in zip(crystal.shape, ratios, strict=True))
    spectrum = centred(np.fft.fftshift(np.fft.fftn(crystal, norm="forward")), kept)
    return np.fft.ifftn(np.fft.ifftshift(spectrum), norm="forward")


def lies_in_corners(crystal: NDArray[Any]) -> bool:
    """Returns whether the object is centred on index 0, so that padding would split it."""
    corners = middle = crystal
    for axis, side in enumerate(crystal.shape):
        near = np.arange(-(side // 4), side // 4 + 1)
        corners, middle = corners.take(near, axis), middle.take(near + side // 2, axis, mode="wrap")
    return bool(np.abs(corners).sum() > CORNERS_OVER_MIDDLE * np.abs(middle).sum())


def peaks_in_corners(magnitude: NDArray[Any]) -> bool:
    """Returns whether the peak is split among the corners, as fftn leaves it."""
    peak = np.unravel_index(magnitude.argmax(), magnitude.shape)
    wrapped = min(magnitude[-1, 0, 0], magnitude[0, -1, 0], magnitude[0, 0, -1])
    is_near = all((index + 1) % side < 3 for index, side in zip(peak, magnitude.shape, strict=True))
    return is_near and bool(wrapped > WRAPPED_FRACTION * magnitude[peak])


def magnitude_of(crystal: NDArray[np.complex64], size: Size) -> NDArray[np.float32]:
    """Returns abs(fftshift(fftn(...))) of the object, padded to `size`.

    The object's position affects only the phases, so only its bounding box is transformed. That
    uses DFT matrices, which beat an FFT at these sizes.
    """
    support = crystal != 0
    if not support.any():
        return np.zeros(size, np.float32)
    plane = support.any(axis=0)
    lines = support.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)
    box = crystal[tuple(slice(held[0], held[-1] + 1) for held in map(np.flatnonzero, lines))]
    deep, down, across = box.shape
    # The last axis goes first, while the volume is small. The others use real matrices, which
    # halves their work.
    wave = _folded(_folded(box, 0), 1).reshape(-1, across) @ _forward(size[2])[:across]
    numbers = _waves(size[1], down) @ wave.view(np.float32).reshape(deep, down, -1)
    numbers, magnitude = numbers.reshape(deep, -1), np.empty(size, np.float32)
    planes = magnitude.reshape(size[0], -1)
    # A few columns at a time, so that the complex volume never leaves the cache.
    for start in range(0, planes.shape[1], COLUMNS):
        block = _waves(size[0], deep) @ numbers[:, 2 * start : 2 * (start + COLUMNS)]
        np.abs(block.view(np.complex64), out=planes[:, start : start + COLUMNS])
    return magnitude


def _folded(box: NDArray[np.complex64], axis: int) -> NDArray[np.complex64]:
    """Returns the sums of mirrored pairs of planes, then -i times their differences."""
    planes, half = box.swapaxes(0, axis), box.shape[axis] // 2
    sums, differences = planes + planes[::-1], (planes[:half] - planes[::-1][:half]) * -1j
    sums[len(planes) - half :] = differences
    return sums.swapaxes(0, axis)


@lru_cache(maxsize=256)
def _waves(size: int, held: int) -> NDArray[np.float32]:
    """(size, held): cosines for the sums of `_folded`, and sines for its differences."""
    places, half = np.arange(held) - (held - 1) / 2, held // 2
    angles = 2 * np.pi / size * np.outer(np.arange(size) - size // 2, places)
    # A central plane is its own mirror image, and was added to itself.
    cosines = np.cos(angles) * np.where(places, 1, 0.5)
    return np.hstack([cosines[:, : held - half], np.sin(angles[:, :half])], dtype=np.float32)


@lru_cache(maxsize=16)
def _forward(n: int) -> NDArray[np.complex64]:
    return np.fft.fftshift(np.fft.fft(np.eye(n)), axes=1).astype(np.complex64)
