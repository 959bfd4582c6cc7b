"""Metrics of a crystal: its fit to the measured magnitude, and its error against the truth.

Tensors are batches, (n, z, y, x), on any device, and a metric has a float64 for each volume.
Nothing here waits for that device.
"""

import math
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, fft

SPACE = (-3, -2, -1)
# The shift is searched on grids with these steps, each centred on the previous best.
SHIFT_STEPS_PX = (0.25, 0.05, 0.01)
SHIFT_GRID_POINTS = 9
# At the noise floor χ² falls very slowly, and which of two good solutions is lower is chance.
CONVERGENCE_TOLERANCE = 0.1
ERRORS = ("object_error", "amplitude_error", "phase_error_rad")


def energy(values: Tensor) -> Tensor:
    """Σ values². The lines are summed first, which is one pass and needs no copy."""
    lines: Tensor = torch.linalg.vector_norm(values, dim=-1)
    return lines.double().square().sum((-2, -1))


def _total(values: Tensor) -> Tensor:
    return values.sum(-1).double().sum((-2, -1))


def chi2(found: Tensor, measured: Tensor) -> Tensor:
    """Σ(found − measured)² / Σ measured²"""
    return energy(found - measured) / energy(measured)


def misfit(chi2: Tensor, measured: Tensor, valid: Tensor | None) -> Tensor:
    """Returns χ² divided by that of the best flat magnitude, which a single voxel would give.

    For a Bragg peak this is nearly χ² itself. For pure noise it is about 1, however low χ² is.
    """
    known = (measured if valid is None else measured * valid).double()
    count = measured[0].numel() if valid is None else valid.sum(SPACE)
    flat = 1 - known.sum(SPACE).square() / (count * energy(known))
    return torch.where(flat > 1e-12, chi2 / flat, 1)


def best_gain(found: Tensor, measured: Tensor) -> Tensor:
    """Returns the factor on `found` that minimises χ²."""
    own = energy(found)
    return torch.where(own > 0, _total(found * measured) / own, 1)


def peak_offset_px(magnitudes: Tensor) -> Tensor:
    """Returns the brightest voxel's distance from the centre."""
    return (_peak(magnitudes) - magnitudes.shape[-1] // 2).double().square().sum(-1).sqrt()


def overhang(magnitudes: Tensor) -> Tensor:
    """Returns the crystal's largest relative overlap with itself when shifted by half the box.

    That is its autocorrelation on the box's faces, which is 0, up to noise, if it fits in half the
    box.
    """
    intensity = magnitudes.double().square()
    stacks = (intensity.movedim(axis, 0) for axis in SPACE)
    faces = torch.stack([each[::2].sum(0) - each[1::2].sum(0) for each in stacks], 1)
    overlaps: Tensor = fft.rfft2(faces).abs()
    return overlaps.amax(SPACE) / intensity.sum(SPACE)


def iterations_to_converge(ours: NDArray[Any], random: NDArray[Any]) -> dict[str, float]:
    """Counts the mean iterations until each start reaches the random start's final χ².

    Both arrays are χ² by (volume, iteration), from iteration 0. A start that never gets there
    counts as one iteration more than were run.
    """
    goal = random[:, -1:] * (1 + CONVERGENCE_TOLERANCE)
    counts = [(np.minimum.accumulate(each, 1) > goal).sum(axis=1) for each in (ours, random)]
    return {
        "from_prediction": float(counts[0].mean()),
        "from_random_start": float(counts[1].mean()),
        "ratio": float(counts[1].sum() / max(counts[0].sum(), 1)),
        "volumes_faster": int((counts[0] < counts[1]).sum()),
        "volumes_never": int((counts[0] == ours.shape[1]).sum()),
    }


def aligned(crystals: Tensor, truths: Tensor) -> Tensor:
    """Returns each crystal or its twin, at the shift and constant phase that best match its truth.

    A magnitude determines none of the three. The result has the side of `truths`, which may be
    larger. One truth may serve all the crystals.
    """
    ours, theirs = fft.fftn(crystals, truths.shape[1:], SPACE), fft.fftn(truths, dim=SPACE)
    # The twin, conj(crystal(−r)), has the conjugate spectrum.
    twins = ours.conj().resolve_conj()
    (overlap, shift), (twin_overlap, twin_shift) = (_best_shift(theirs * x) for x in (twins, ours))
    is_twin = twin_overlap.abs() > overlap.abs()
    shift = torch.where(is_twin[:, None], twin_shift, shift)
    z, y, x = _ramps(-shift, truths.shape[-1]).unbind(1)
    z = z * (1j * torch.where(is_twin, twin_overlap, overlap).angle()).exp()[:, None]
    spectra = torch.where(is_twin[:, None, None, None], twins, ours)
    spectra.mul_(z[:, :, None, None]).mul_(y[:, None, :, None] * x[:, None, None])
    moved: Tensor = fft.ifftn(spectra, dim=SPACE)
    return moved


def _best_shift(cross: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each volume's peak cross-correlation, and its shift along the three axes."""
    count, side, points = len(cross), cross.shape[-1], SHIFT_GRID_POINTS
    shift = _peak(torch.hypot(*_parts(fft.ifftn(cross, dim=SPACE)))).double()
    grid = torch.arange(points, dtype=torch.float64, device=cross.device) - points // 2
    for step_px in SHIFT_STEPS_PX:
        tried = shift[:, :, None] + step_px * grid
        z, y, x = _ramps(tried, side).unbind(1)
        overlaps = (z @ cross.reshape(count, side, -1)).view(count, points, side, side)
        overlaps = y[:, None] @ overlaps @ x[:, None].mT
        moduli = overlaps.abs()
        shift = tried.gather(2, _peak(moduli)[:, :, None])[:, :, 0]
    best = moduli.flatten(1).argmax(1, keepdim=True)
    return overlaps.flatten(1).gather(1, best)[:, 0], shift


def _ramps(shifts_px: Tensor, side: int) -> Tensor:
    """Returns each shift's phase ramp, on a new last axis."""
    frequencies = fft.fftfreq(side, dtype=torch.float64, device=shifts_px.device)
    ramps: Tensor = (2j * math.pi * (shifts_px[..., None] * frequencies)).exp()
    return ramps.to(torch.complex64)


def _peak(cubes: Tensor) -> Tensor:
    """Returns each maximum's (z, y, x). torch.unravel_index would copy from the host, and wait."""
    side, flat = cubes.shape[-1], cubes.flatten(1).argmax(1)
    return torch.stack([flat // side**2, flat // side % side, flat % side], 1)


def errors(crystals: Tensor, truths: Tensor) -> dict[str, Tensor]:
    """Returns aligned crystals' errors.

    They are Σ|difference|² / Σ|truth|², the same for the amplitudes, and the RMS phase error
    weighted by the product of the amplitudes.
    """
    (a, b), (c, d) = _parts(crystals), _parts(truths)
    ours, theirs = a.hypot(b), c.hypot(d)
    weights = (ours * theirs).add_(theirs.sign(), alpha=1e-30)
    turns = (b * c).addcmul_(a, d, value=-1).atan2_((a * c).addcmul_(b, d))
    whole = (energy(a - c) + energy(b - d)) / energy(theirs)
    phase = _total(turns.square_().mul_(weights)) / _total(weights)
    return dict(zip(ERRORS, (whole, chi2(ours, theirs), phase.sqrt()), strict=True))


def _parts(values: Tensor) -> tuple[Tensor, Tensor]:
    """On a CPU, real kernels on these copies beat torch's complex `abs` and `angle`."""
    return values.real.contiguous(), values.imag.contiguous()
