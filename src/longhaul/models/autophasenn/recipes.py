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


def centred(volume: NDArray[Any], size: Size, about: About = "middle") -> NDArray[Any]:
    """A box of `size` whose middle is the voxel that `about` names. What it lacks is zero."""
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


def object_of(diffraction: NDArray[Any], *, shifted: bool) -> NDArray[np.complex128]:
    """ifftn(ifftshift(diffraction)), and then an ifftshift if `shifted`.

    In double precision, since a threshold follows: one voxel more or less changes every magnitude.
    """
    matrices = [_inverse(n, shifted) for n in diffraction.shape]
    return _along_each_axis(diffraction.astype(np.complex128), matrices)


def shrunk(crystal: NDArray[np.complex128], ratios: Size) -> NDArray[np.complex128]:
    """The object on a grid that is `ratios` times as coarse, by cropping its spectrum."""
    if max(ratios) == 1:
        return crystal
    matrices = [_shrinking(n, n // ratio) for n, ratio in zip(crystal.shape, ratios, strict=True)]
    return _along_each_axis(crystal, matrices)


def magnitude_of(crystal: NDArray[np.complex64], size: Size) -> NDArray[np.float32]:
    """abs(fftshift(fftn(...))) of the object, padded to `size`.

    Where the object lies changes only the phases, so just the box that holds it is transformed.
    """
    support = crystal != 0
    if not support.any():
        return np.zeros(size, np.float32)
    plane = support.any(axis=0)
    lines = support.any(axis=(1, 2)), plane.any(axis=1), plane.any(axis=0)
    box = crystal[tuple(slice(held[0], held[-1] + 1) for held in map(np.flatnonzero, lines))]
    matrices = [_forward(n)[:held] for n, held in zip(size, box.shape, strict=True)]
    return np.asarray(np.abs(_along_each_axis(box, matrices)))


def _along_each_axis(volume: NDArray[Any], matrices: Sequence[NDArray[Any]]) -> NDArray[Any]:
    """Apply a matrix (before, after) to each axis. At these sizes that beats an FFT."""
    for matrix in matrices:
        # Each product takes the first axis and puts it last, so three restore the order.
        volume = volume.reshape(len(matrix), -1).T @ matrix
    return volume.reshape([matrix.shape[1] for matrix in matrices])


@lru_cache(maxsize=16)
def _inverse(n: int, shifted: bool) -> NDArray[np.complex128]:
    matrix = np.fft.ifft(np.fft.ifftshift(np.eye(n), axes=1))
    return np.fft.ifftshift(matrix, axes=1) if shifted else matrix


@lru_cache(maxsize=16)
def _shrinking(n: int, kept: int) -> NDArray[np.complex128]:
    start = n // 2 - kept // 2
    spectrum = np.fft.fftshift(np.fft.fft(np.eye(n)), axes=1)[:, start : start + kept]
    return np.asarray(spectrum @ _inverse(kept, False) * (kept / n))


@lru_cache(maxsize=16)
def _forward(n: int) -> NDArray[np.complex64]:
    return np.fft.fftshift(np.fft.fft(np.eye(n)), axes=1).astype(np.complex64)
