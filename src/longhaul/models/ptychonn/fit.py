"""How well an image explains the frames that were measured. It needs no labels.

The misfit is the share of the frames' variation from position to position that the image leaves
unexplained, once counting noise is allowed for. It is 0 for a perfect image, 1 for a featureless
one, and more for one that shows what is not there. Whatever all frames share counts for nothing,
so a background or a slightly wrong probe does not hide the sample.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from longhaul.models.ptychonn.diffraction import Indices, validity

# Frames are held out to judge by: one in this many, within these bounds.
HELD_OUT_ONE_IN, LEAST_HELD_OUT, MOST_HELD_OUT = 10, 8, 256
INNER_SHARE = 0.7
LEAST_FRAMES = 12
# From this many photons on, √counts has a variance of 1/4 and next to no bias.
MANY_PHOTONS = 16
TABLE_STEPS = 64  # for each unit of √photons
# The noise is known to about this share, so less variation than that cannot be told from none.
NOISE_PRECISION = 0.01
WORST = 100.0


def held_out(positions: NDArray[np.float64]) -> tuple[Indices, Indices]:
    """The frames to fit, and those to judge by. A scan that can spare none uses all for both.

    The judges lie well within the scan, where other frames light all that they do.
    """
    count = len(positions)
    if count < LEAST_FRAMES:
        return np.arange(count), np.arange(count)
    spared = min(max(count // HELD_OUT_ONE_IN, LEAST_HELD_OUT), MOST_HELD_OUT, count // 4)
    low, high = positions.min(axis=0), positions.max(axis=0)
    outward = np.abs((2 * positions - low - high) / np.maximum(high - low, 1)).max(axis=1)
    inner = np.argsort(outward, kind="stable")[: int(INNER_SHARE * count)]
    judges = np.sort(np.random.default_rng(count).permutation(inner)[:spared])
    return np.setdiff1d(np.arange(count), judges), judges


def misfit(batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """Of measured and modelled magnitudes, each (n, rows, columns)."""
    explained, signal, _ = _variations(batches)
    return float(np.clip(np.nan_to_num(1 - explained / signal, nan=WORST), 0, WORST))


def signal_to_noise(batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """How much the measured ones vary by the sample, over how much they do by counting."""
    _, signal, noise = _variations(batches)
    return signal / (noise or 1e-30)


def _variations(batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> tuple[float, float, float]:
    """As sums of squares: what the model explains, the signal, and the noise."""
    totals, photon = torch.zeros(()), None
    for measured, modelled in batches:
        valid, roots = validity(measured), measured.clamp(min=0)
        photon = photon or _root_of_a_photon(roots)
        roots /= photon
        noise, bias = (torch.from_numpy(table).to(roots) for table in _tables())
        scaled = modelled.nan_to_num(0, 0) / photon
        expected = scaled - bias[(scaled * TABLE_STEPS).round().clamp(max=len(bias) - 1).long()]
        variances = noise[roots.square().round().clamp(max=MANY_PHOTONS).long()]
        rest = ((roots - expected) * valid).double()
        sums = [valid, variances * valid, roots, roots.double().square(), rest, rest.square()]
        totals = totals + torch.stack([each.sum(0, dtype=torch.float64) for each in sums])
    counts, variances, roots, squares, rest, rest_squares = totals
    counts = counts.clamp(min=1)
    noise_total = float((variances * (1 - 1 / counts)).sum())
    varied = float((squares - roots.square() / counts).sum())
    left = float((rest_squares - rest.square() / counts).sum())
    signal = max(varied - noise_total, NOISE_PRECISION * noise_total, 1e-30)
    return varied - left, signal, noise_total


def _root_of_a_photon(roots: torch.Tensor) -> float:
    """Frames may have been scaled. Unless they show by what, too little noise is allowed for."""
    if not roots.any():
        return 1.0
    least = float(roots[roots > 0].min())
    photons = (roots / least).square().clamp(max=MANY_PHOTONS)
    is_a_unit = bool((roots == 0).any() and ((photons - photons.round()).abs() < 0.01).all())
    return least if is_a_unit else min(least, 1.0)


@cache
def _tables() -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """By count, an unbiased estimate of the variance of √counts; by √mean, its mean's shortfall."""
    roots = np.arange(8 * TABLE_STEPS) / TABLE_STEPS
    means, counts = roots[:, np.newaxis] ** 2, np.arange(160)
    chances = np.cumprod(np.hstack([np.exp(-means), means / counts[1:]]), axis=1)
    expected = chances @ np.sqrt(counts)
    excess = means[:, 0] - expected**2 - (1 - chances[:, 0]) / 4
    few = chances[:, 1:MANY_PHOTONS]
    # A ridge, or the estimates would swing widely from one count to the next.
    fitted = np.linalg.solve(few.T @ few + 1e-3 * np.eye(few.shape[1]), few.T @ excess)
    return np.r_[0, 0.25 + fitted, 0.25], roots - expected
