"""Iterative phase retrieval: error reduction and hybrid input-output, with shrink-wrap.

After Fienup (Appl. Opt. 21, 2758, 1982) and Marchesini et al. (Phys. Rev. B 68, 140101, 2003).
A crystal is a cube of half the magnitude's side, as the network gives it.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from longhaul.models.autophasenn.settings import Refinement

Crystal = NDArray[np.complex64]


def refine(
    start: Crystal,
    magnitude: NDArray[np.float32],
    settings: Refinement,
    valid: NDArray[np.bool_] | None = None,
) -> tuple[Crystal, NDArray[np.float64]]:
    """The crystal, and its χ² at the start and after each iteration.

    The first support is where `start` is not zero. `magnitude` has its zero frequency centred.
    Where it is not `valid`, the crystal's own far field is kept, and no misfit is counted.
    """
    measured = fft.ifftshift(magnitude)
    missing = np.nonzero(fft.ifftshift(~valid)) if valid is not None else (slice(0),)
    measured[missing] = 0
    energy = float(np.square(measured).sum(dtype=np.float64))
    # Where the crystal lies changes no magnitude, so it goes in the corner.
    box = tuple(slice(n) for n in start.shape)
    crystal, support, chi2 = start, start != 0, []
    # What hybrid input-output feeds back. Under error reduction that is the crystal itself.
    guess: Crystal | None = None

    def far_field() -> tuple[Crystal, NDArray[np.float32]]:
        wave = _padded_fft(crystal, measured.shape)
        modulus = np.abs(wave)
        misfit = modulus - measured
        misfit[missing] = 0
        chi2.append(float(np.square(misfit).sum()) / energy)
        return wave, modulus

    cycle = [True] * settings.hio + [False] * settings.er
    for number, is_hio in enumerate([False] * settings.er + cycle * settings.cycles, 1):
        wave, modulus = far_field()
        unmeasured = wave[missing]
        if is_hio and guess is not None:
            wave = fft.fftn(guess)
            modulus = np.abs(wave)
        wave *= measured / np.maximum(modulus, np.float32(1e-12))
        wave[missing] = unmeasured
        fitted = fft.ifftn(wave, overwrite_x=True) if is_hio else _cropped_ifft(wave, start.shape)
        if settings.shrink_every and number % settings.shrink_every == 0:
            amplitude = np.abs(fitted[box])
            blurred = ndimage.gaussian_filter(amplitude, settings.blur_px, mode="constant")
            support = blurred >= settings.threshold * blurred.max()
        if is_hio:
            if guess is None:
                guess = np.zeros_like(fitted)
                guess[box] = crystal
            guess -= np.float32(settings.beta) * fitted
            np.copyto(guess[box], fitted[box], where=support)
        else:
            guess = None
        crystal = fitted[box] * support
    far_field()
    return crystal, np.array(chi2)


def random_start(magnitude: NDArray[np.float32], random: np.random.Generator) -> Crystal:
    """The whole box, with random phases and the energy that the magnitude implies."""
    shape = tuple(n // 2 for n in magnitude.shape)
    level = np.sqrt(np.square(magnitude).mean(dtype=np.float64) / np.prod(shape))
    return np.asarray(level * np.exp(2j * np.pi * random.random(shape)), np.complex64)


def _padded_fft(crystal: Crystal, shape: tuple[int, ...]) -> Crystal:
    """Axis by axis, which skips the rows that are known to be zero."""
    for axis, side in enumerate(shape):
        crystal = fft.fft(crystal, side, axis)
    return crystal


def _cropped_ifft(wave: Crystal, shape: tuple[int, ...]) -> Crystal:
    for axis in (2, 1, 0):
        wave = fft.ifft(wave, axis=axis, overwrite_x=True)
        wave = wave[(slice(None),) * axis + (slice(shape[axis]),)]
    return wave
