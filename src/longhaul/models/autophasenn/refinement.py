"""Iterative phase retrieval: error reduction and hybrid input-output, with shrink-wrap.

After Fienup (Appl. Opt. 21, 2758, 1982) and Marchesini et al. (Phys. Rev. B 68, 140101, 2003).
A crystal is a cube of half the magnitude's side, as the network gives it. Tensors are batches,
(n, z, y, x), on any device. `refine` never waits for that device.
"""

import math
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from longhaul.models.autophasenn.padded_dft import PaddedDft, along_each_axis
from longhaul.models.autophasenn.scoring import SPACE, aligned, errors
from longhaul.models.autophasenn.settings import Refinement

# Two solutions whose object error is below this count as the same crystal.
SAME_WITHIN = 0.02
# A restart is a ball of this fraction of the box, with random phases. It begins with one long run
# of hybrid input-output, which gets past strain at which short runs stagnate.
BALL_DIAMETER, SEARCH_HIO = 0.75, 120
# During that run the support stays loose, since a tight one erodes a strained crystal. The blur is
# a fraction of the box.
SEARCH_BLUR, SEARCH_THRESHOLD = 1 / 16, 0.1
BLUR_REACH = 4  # standard deviations
SMALLEST_INTENSITY = 1e-30  # of the measured peak
# A CPU is fastest on a batch that stays in its cache, and a GPU on one that outlasts the launch of
# its kernels.
CPU_BATCH_VOXELS, GPU_BATCH_VOXELS = 64**3, 32 * 64**3


def batch_size(side: int, device: torch.device) -> int:
    """Returns how many magnitudes of that side to refine or align at once.

    It is not a setting, because hybrid input-output would amplify its effect on rounding.
    """
    return max((CPU_BATCH_VOXELS if device.type == "cpu" else GPU_BATCH_VOXELS) // side**3, 1)


def refine(
    starts: Tensor, magnitudes: Tensor, settings: Refinement, valid: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns the refined crystals, and each one's χ² at the start and after each iteration.

    The initial support is where `starts` is nonzero. A magnitude has its zero frequency centred.
    Where it is not `valid`, the crystal's own far field is kept, and does not count towards χ².
    One magnitude may serve all the starts.
    """
    measured, dft = _Measured(magnitudes, valid), PaddedDft(starts.shape[-1], starts.device)
    crystal, support, beta = starts / measured.unit, starts != 0, settings.beta
    blur = _blur_matrix(starts.shape[-1], settings.blur_px, starts.device)

    def shrink_wrap(crystal: Tensor) -> Tensor:
        blurred = along_each_axis(blur, crystal.abs())
        return blurred >= settings.threshold * blurred.amax(SPACE, keepdim=True)

    wave = dft.forward(crystal)
    chi2, reciprocal = measured.compare(wave)
    history = [chi2]
    # The input that hybrid input-output feeds back is the crystal, plus a part outside the support
    # that fills the padded volume. That part is kept as a far field, which saves transforming it.
    # `guess` is the input within the crystal's box. Under error reduction, it is the crystal.
    guess, outside = crystal, None

    cycle = [True] * settings.hio + [False] * settings.er
    schedule, total = [False] * settings.er + cycle * settings.cycles, None
    averaged = [len(schedule) - n * len(cycle) for n in range(settings.average or 0)]
    for number, is_hio in enumerate(schedule + [False] * settings.er * bool(averaged), 1):
        # In place where it can be, since the time goes into moving these arrays.
        if is_hio and outside is not None:
            fitted_wave = outside + wave
            measured.impose(fitted_wave, measured.intensity(fitted_wave).rsqrt_(), wave)
        else:
            fitted_wave = wave.clone() if is_hio else wave
            measured.impose(fitted_wave, reciprocal)
        fitted = dft.inverse(fitted_wave)
        if wraps := settings.shrink_every and number % settings.shrink_every == 0:
            support = shrink_wrap(fitted)
        crystal = fitted * support
        if number in averaged:
            total = crystal if total is None else total + aligned(crystal, total)
            if number == len(schedule):
                crystal = total / len(averaged)
                support = shrink_wrap(crystal) if settings.shrink_every else support
        if is_hio:
            outside = torch.zeros_like(wave) if outside is None else outside
            if wraps:  # Some of the input has changed sides.
                outside.add_(wave).sub_(dft.forward(guess * support))
            wave = dft.forward(crystal)
            outside.sub_(fitted_wave, alpha=beta).add_(wave, alpha=beta)
            guess = torch.where(support, fitted, guess.sub(fitted, alpha=beta))
        else:
            wave, guess, outside = dft.forward(crystal), crystal, None
        chi2, reciprocal = measured.compare(wave)
        history.append(chi2)
    return crystal * measured.unit, torch.stack(history, 1).double()


class _Measured:
    """Magnitudes in units of their own peaks, so that squares neither overflow nor vanish."""

    def __init__(self, magnitudes: Tensor, valid: Tensor | None) -> None:
        magnitudes = magnitudes if valid is None else magnitudes * valid
        self.unit = magnitudes.amax(SPACE, keepdim=True)
        self._magnitudes = magnitudes / self.unit
        self._energy = self._magnitudes.square().sum(SPACE)
        self._valid = None if valid is None else valid.float()
        self._missing = None if valid is None else (~valid).float()
        self._floor = torch.full((), SMALLEST_INTENSITY, device=magnitudes.device)

    def intensity(self, wave: Tensor) -> Tensor:
        real, imaginary = wave.unbind(1)
        return self._floor.addcmul(real, real).addcmul_(imaginary, imaginary)

    def compare(self, wave: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a far field's χ², and the reciprocal of its modulus."""
        intensity = self.intensity(wave)
        reciprocal = intensity.rsqrt()
        misfit = intensity.mul_(reciprocal).sub_(self._magnitudes)
        if self._valid is not None:
            misfit *= self._valid
        return misfit.mul_(misfit).sum(SPACE) / self._energy, reciprocal

    def impose(self, wave: Tensor, reciprocal: Tensor, own: Tensor | None = None) -> None:
        """Gives `wave` the measured modulus, in place, and overwrites `reciprocal`.

        Where nothing was measured, it takes the values of `own`, or else stays as it is.
        """
        factors = reciprocal.mul_(self._magnitudes)
        if self._missing is None:
            wave *= factors[:, None]
        elif own is None:
            wave *= factors.add_(self._missing)[:, None]
        else:
            wave.mul_(factors[:, None]).addcmul_(own, self._missing[:, None])


def _blur_matrix(side: int, sigma_px: float, device: torch.device) -> Tensor:
    """Returns a Gaussian blur, up to a factor. A convolution may run in TF32, and is slower."""
    places = torch.arange(side, device=device)
    distances = (places[:, None] - places).abs()
    is_near = distances <= int(BLUR_REACH * sigma_px + 0.5)
    return (distances / sigma_px).square().mul(-0.5).exp() * is_near


def best_of_starts(
    first: Tensor, first_chi2: float, magnitude: Tensor, settings: Refinement, valid: Tensor | None
) -> tuple[Tensor, float, float]:
    """Restarts from random phases until the solution with the lowest χ² has been found twice.

    A single start may stagnate, at a good-looking χ², on a mixture of the crystal and its twin.
    Returns the best solution, its χ², and its object error against the closest other one. The
    tensors are batches of one volume.
    """
    found, difference = [(first_chi2, first)], math.nan
    for solution in _restarts(magnitude, settings, valid):
        found = sorted([*found, solution], key=lambda each: each[0])
        best, others = found[0][1], torch.cat([each for _, each in found[1:]])
        difference = float(errors(aligned(others, best), best)["object_error"].min())
        if difference < SAME_WITHIN:
            break
    return found[0][1], found[0][0], difference


def _restarts(
    magnitude: Tensor, settings: Refinement, valid: Tensor | None
) -> Iterator[tuple[float, Tensor]]:
    """Yields each further start's χ² and solution. They are solved a batch at a time."""
    side, on_host = magnitude.shape[-1] // 2, magnitude[0].cpu().numpy()
    ball = np.linalg.norm(np.indices((side,) * 3) / (side - 1) - 0.5, axis=0) < BALL_DIAMETER / 2
    blur_px = SEARCH_BLUR * side
    search = Refinement(hio=SEARCH_HIO, cycles=1, blur_px=blur_px, threshold=SEARCH_THRESHOLD)
    seeds, size = range(1, settings.starts), batch_size(2 * side, magnitude.device)
    for first in range(0, len(seeds), size):
        randoms = (np.random.default_rng([seed, 1]) for seed in seeds[first : first + size])
        starts = np.stack([random_start(on_host, random) * ball for random in randoms])
        crystals, _ = refine(
            torch.from_numpy(starts).to(magnitude.device), magnitude, search, valid
        )
        crystals, history = refine(crystals, magnitude, settings, valid)
        yield from zip(history[:, -1].tolist(), crystals[:, None], strict=True)


def random_start(
    magnitude: NDArray[np.float32], random: np.random.Generator
) -> NDArray[np.complex64]:
    """Returns the whole box with random phases, at the energy that one magnitude implies.

    NumPy draws them, so that every device starts from the same.
    """
    shape = tuple(n // 2 for n in magnitude.shape)
    level = np.sqrt(np.square(magnitude).mean(dtype=np.float64) / np.prod(shape))
    return np.asarray(level * np.exp(2j * np.pi * random.random(shape)), np.complex64)
