"""Iterative phase retrieval: error reduction and hybrid input-output, with shrink-wrap.

After Fienup (Appl. Opt. 21, 2758, 1982) and Marchesini et al. (Phys. Rev. B 68, 140101, 2003).
A crystal is a cube of half the magnitude's side, as the network gives it.
"""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import fft, ndimage

from longhaul.models.autophasenn.scoring import aligned, errors
from longhaul.models.autophasenn.settings import Refinement

Crystal = NDArray[np.complex64]

# Two solutions whose object error is below this count as the same crystal.
SAME_WITHIN = 0.02
# A restart is a ball of this fraction of the box, with random phases. It begins with one long run
# of hybrid input-output, which gets past strain at which short runs stagnate.
BALL_DIAMETER, SEARCH_HIO = 0.75, 120
# During that run the support stays loose, since a tight one erodes a strained crystal. The blur is
# a fraction of the box.
SEARCH_BLUR, SEARCH_THRESHOLD = 1 / 16, 0.1


def refine(
    start: Crystal,
    magnitude: NDArray[np.float32],
    settings: Refinement,
    valid: NDArray[np.bool_] | None = None,
) -> tuple[Crystal, NDArray[np.float64]]:
    """Returns the refined crystal, and its χ² at the start and after each iteration.

    The initial support is where `start` is nonzero. `magnitude` has its zero frequency centred.
    Where it is not `valid`, the crystal's own far field is kept, and does not count towards χ².
    """
    measured = fft.ifftshift(magnitude)
    missing = np.nonzero(fft.ifftshift(~valid)) if valid is not None else (slice(0),)
    measured[missing] = 0
    energy = float(np.square(measured).sum(dtype=np.float64))
    # The crystal's position does not affect the magnitude, so put it in the corner.
    box = tuple(slice(n) for n in start.shape)
    crystal, support, chi2 = start, start != 0, []
    # The input that hybrid input-output feeds back. None under error reduction, which uses the
    # crystal.
    guess: Crystal | None = None

    def far_field() -> tuple[Crystal, NDArray[np.float32]]:
        wave = _padded_fft(crystal, measured.shape)
        modulus = np.abs(wave)
        misfit = modulus - measured
        misfit[missing] = 0
        chi2.append(float(np.square(misfit).sum()) / energy)
        return wave, modulus

    cycle = [True] * settings.hio + [False] * settings.er
    schedule, total = [False] * settings.er + cycle * settings.cycles, np.zeros_like(start)
    averaged = [len(schedule) - n * len(cycle) for n in range(settings.average or 0)]
    for number, is_hio in enumerate(schedule + [False] * settings.er * bool(averaged), 1):
        wave, modulus = far_field()
        unmeasured = wave[missing]
        if is_hio and guess is not None:
            wave = fft.fftn(guess)
            modulus = np.abs(wave)
        wave *= measured / np.maximum(modulus, np.float32(1e-12))
        wave[missing] = unmeasured
        fitted = fft.ifftn(wave, overwrite_x=True) if is_hio else _cropped_ifft(wave, start.shape)
        if settings.shrink_every and number % settings.shrink_every == 0:
            support = _shrink_wrap(fitted[box], settings)
        if is_hio:
            if guess is None:
                guess = np.zeros_like(fitted)
                guess[box] = crystal
            guess -= np.float32(settings.beta) * fitted
            np.copyto(guess[box], fitted[box], where=support)
        else:
            guess = None
        crystal = fitted[box] * support
        if number in averaged:
            total += aligned(crystal, total) if total.any() else crystal
            if number == len(schedule):
                crystal = total / np.float32(len(averaged))
                support = _shrink_wrap(crystal, settings) if settings.shrink_every else support
    far_field()
    return crystal, np.array(chi2)


def best_of_starts(
    first: Crystal,
    first_chi2: float,
    magnitude: NDArray[np.float32],
    settings: Refinement,
    valid: NDArray[np.bool_],
) -> tuple[Crystal, float, float]:
    """Restarts from random phases until the solution with the lowest χ² has been found twice.

    A single start may stagnate, at a good-looking χ², on a mixture of the crystal and its twin.
    Returns the best solution, its χ², and its object error against the closest other one.
    """
    found, difference = [(first_chi2, first)], math.nan
    places = np.indices(first.shape) / (len(first) - 1) - 0.5
    ball = np.linalg.norm(places, axis=0) < BALL_DIAMETER / 2
    blur_px = SEARCH_BLUR * len(first)
    search = Refinement(hio=SEARCH_HIO, cycles=1, blur_px=blur_px, threshold=SEARCH_THRESHOLD)
    for seed in range(1, settings.starts):
        start = random_start(magnitude, np.random.default_rng([seed, 1]))
        start, _ = refine(start * ball, magnitude, search, valid)
        crystal, history = refine(start, magnitude, settings, valid)
        found = sorted([*found, (float(history[-1]), crystal)], key=lambda each: each[0])
        best, *others = (each for _, each in found)
        difference = min(errors(aligned(each, best), best)["object_error"] for each in others)
        if difference < SAME_WITHIN:
            break
    return found[0][1], found[0][0], difference


def _shrink_wrap(crystal: Crystal, settings: Refinement) -> NDArray[np.bool_]:
    blurred = ndimage.gaussian_filter(np.abs(crystal), settings.blur_px, mode="constant")
    return np.asarray(blurred >= settings.threshold * blurred.max())


def random_start(magnitude: NDArray[np.float32], random: np.random.Generator) -> Crystal:
    """Returns the whole box with random phases, at the energy that the magnitude implies."""
    shape = tuple(n // 2 for n in magnitude.shape)
    level = np.sqrt(np.square(magnitude).mean(dtype=np.float64) / np.prod(shape))
    return np.asarray(level * np.exp(2j * np.pi * random.random(shape)), np.complex64)


def _padded_fft(crystal: Crystal, shape: tuple[int, ...]) -> Crystal:
    """Transforms one axis at a time, which skips the rows that are known to be zero."""
    for axis, side in enumerate(shape):
        crystal = fft.fft(crystal, side, axis)
    return crystal


def _cropped_ifft(wave: Crystal, shape: tuple[int, ...]) -> Crystal:
    for axis in (2, 1, 0):
        wave = fft.ifft(wave, axis=axis, overwrite_x=True)
        wave = wave[(slice(None),) * axis + (slice(shape[axis]),)]
    return wave
