"""The misfit: how well an image explains the measured frames. It needs no labels.

It is the fraction of the frames' variance across positions that the image leaves unexplained, after
subtracting shot noise. It is 0 for a perfect image, 1 for a featureless one, and higher for one
with false features. Whatever all frames have in common is ignored, so a background or a slightly
wrong probe does not mask the sample.
"""

from collections.abc import Iterable
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from longhaul.models.ptychonn.diffraction import Indices, validity

# One frame in this many is held out for validation, within these bounds.
HELD_OUT_ONE_IN, MIN_HELD_OUT, MAX_HELD_OUT = 10, 8, 256
INNER_FRACTION = 0.7
MIN_FRAMES = 12
# From this many photons on, √counts has a variance of 1/4 and almost no bias.
MANY_PHOTONS = 16
TABLE_STEPS = 64  # for each unit of √photons
# The noise estimate's relative precision. A smaller signal cannot be told from none.
NOISE_PRECISION = 0.01
MAX_MISFIT = 100.0


def held_out(positions: NDArray[np.float64]) -> tuple[Indices, Indices]:
    """Splits frames into those to fit and those to validate on. A tiny scan uses all for both.

    Validation frames lie well inside the scan, where other frames cover the same area.
    """
    count = len(positions)
    if count < MIN_FRAMES:
        return np.arange(count), np.arange(count)
    held_out_count = min(max(count // HELD_OUT_ONE_IN, MIN_HELD_OUT), MAX_HELD_OUT, count // 4)
    low, high = positions.min(axis=0), positions.max(axis=0)
    outward = np.abs((2 * positions - low - high) / np.maximum(high - low, 1)).max(axis=1)
    inner = np.argsort(outward, kind="stable")[: int(INNER_FRACTION * count)]
    validation = np.sort(np.random.default_rng(count).permutation(inner)[:held_out_count])
    return np.setdiff1d(np.arange(count), validation), validation


def misfit(batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """Returns the misfit of batches of (measured, modelled) magnitudes, each (n, rows, columns)."""
    explained, signal, _ = _variations(batches)
    return float(np.clip(np.nan_to_num(1 - explained / signal, nan=MAX_MISFIT), 0, MAX_MISFIT))


def signal_to_noise(batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> float:
    """Returns the measured frames' variance due to the sample, over that due to shot noise."""
    _, signal, noise = _variations(batches)
    return signal / (noise or 1e-30)


def _variations(batches: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> tuple[float, float, float]:
    """Returns sums of squares: what the model explains, the signal, and the noise."""
    totals, photon, centres = torch.zeros(()), None, None
    for measured, modelled in batches:
        valid, roots = validity(measured), measured.clamp(min=0)
        photon = photon or _root_of_a_photon(roots)
        roots /= photon
        noise, bias = _tables(roots.device)
        scaled = modelled.nan_to_num(0, 0).div_(photon)
        residual = _looked_up(bias, scaled * TABLE_STEPS).sub_(scaled).add_(roots).mul_(valid)
        counts = valid.sum(0)
        sums = [counts, _looked_up(noise, roots.square()).mul_(valid).sum(0)]
        # A variance is the same about any centre. About the mean, float32 is precise enough.
        centres = centres or [each.sum(0) / counts.clamp(min=1) for each in (roots, residual)]
        for values, centre in zip((roots, residual), centres, strict=True):
            sums += [values.addcmul_(valid, centre, value=-1).sum(0), values.square_().sum(0)]
        totals = totals + torch.stack(sums).double()
    counts, variances, roots, squares, residual, residual_squares = totals
    counts = counts.clamp(min=1)
    noise_total = float((variances * (1 - 1 / counts)).sum())
    varied = float((squares - roots.square() / counts).sum())
    left = float((residual_squares - residual.square() / counts).sum())
    signal = max(varied - noise_total, NOISE_PRECISION * noise_total, 1e-30)
    return varied - left, signal, noise_total


def _looked_up(table: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    """Returns the entries nearest to `places`, which it overwrites. The last serves beyond."""
    nearest = places.clamp_(max=len(table) - 1).add_(0.5).int()
    return table.index_select(0, nearest.flatten()).view(places.shape)


def _root_of_a_photon(roots: torch.Tensor) -> float:
    """Estimates √(one photon) in frames that may be scaled. If unclear, it underestimates noise."""
    if not roots.any():
        return 1.0
    least = float(roots[roots > 0].min())
    photons = (roots / least).square().clamp(max=MANY_PHOTONS)
    is_a_unit = bool((roots == 0).any() and ((photons - photons.round()).abs() < 0.01).all())
    return least if is_a_unit else min(least, 1.0)


@cache
def _tables(device: torch.device) -> list[torch.Tensor]:
    """Returns an unbiased estimate of Var(√counts) by count, and the bias of √counts by √mean."""
    roots = np.arange(8 * TABLE_STEPS) / TABLE_STEPS
    means, counts = roots[:, np.newaxis] ** 2, np.arange(160)
    probabilities = np.cumprod(np.hstack([np.exp(-means), means / counts[1:]]), axis=1)
    expected = probabilities @ np.sqrt(counts)
    excess = means[:, 0] - expected**2 - (1 - probabilities[:, 0]) / 4
    few = probabilities[:, 1:MANY_PHOTONS]
    # Ridge regression, or the estimates would swing widely from one count to the next.
    fitted = np.linalg.solve(few.T @ few + 1e-3 * np.eye(few.shape[1]), few.T @ excess)
    tables = np.r_[0, 0.25 + fitted, 0.25], roots - expected
    return [torch.from_numpy(table).to(device, torch.float32) for table in tables]
