"""Metrics of a crystal: its fit to the measured magnitude, and its error against the truth."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from longhaul.models.autophasenn.recipes import centred

# The shift is searched on grids with these steps, each centred on the previous best. scikit-image's
# registration uses one grid, and takes six times as long for this precision on 64³.
SHIFT_STEPS_PX = (0.25, 0.05, 0.01)
SHIFT_GRID = np.arange(-4, 5)
# At the noise floor χ² falls very slowly, and which of two good solutions is lower is chance.
CONVERGENCE_TOLERANCE = 0.1
ERRORS = ("object_error", "amplitude_error", "phase_error_rad")


def chi2(found: NDArray[Any], measured: NDArray[Any]) -> float:
    """Σ(found − measured)² / Σ measured²"""
    return _energy(found - measured) / _energy(measured)


def misfit(chi2: float, measured: NDArray[Any]) -> float:
    """Returns χ² divided by that of the best flat magnitude, which a single voxel would give.

    For a Bragg peak this is nearly χ² itself. For pure noise it is about 1, however low χ² is.
    """
    flat = float(measured.var(dtype=np.float64)) * measured.size / _energy(measured)
    return chi2 / max(flat, 1e-12) if flat else 1.0


def best_gain(found: NDArray[Any], measured: NDArray[Any]) -> float:
    """Returns the factor on `found` that minimises χ²."""
    energy = _energy(found)
    return float((found * measured).sum(dtype=np.float64)) / energy if energy else 1.0


def peak_offset_px(magnitude: NDArray[Any]) -> float:
    """Returns the brightest voxel's distance from the centre."""
    peak = np.unravel_index(magnitude.argmax(), magnitude.shape)
    return float(np.linalg.norm(np.subtract(peak, np.array(magnitude.shape) // 2)))


def overhang(magnitude: NDArray[Any]) -> float:
    """Returns the crystal's largest relative overlap with itself when shifted by half the box.

    That is its autocorrelation on the box's faces, which is 0, up to noise, if it fits in half the
    box.
    """
    intensity = np.square(magnitude, dtype=np.float64)
    stacks = (np.moveaxis(intensity, axis, 0) for axis in range(3))
    faces = (fft.rfft2(each[::2].sum(axis=0) - each[1::2].sum(axis=0)) for each in stacks)
    return float(max(np.abs(face).max() for face in faces) / intensity.sum())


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


def aligned(crystal: NDArray[Any], truth: NDArray[Any]) -> NDArray[np.complex64]:
    """Returns the crystal or its twin, with the shift and constant phase that best match `truth`.

    A magnitude determines none of the three. The result has the shape of `truth`, which may be
    larger.
    """
    ours, theirs = fft.fftn(centred(crystal, truth.shape)), fft.fftn(truth)
    # The twin, conj(crystal(−r)), has the conjugate spectrum.
    fits = [(spectrum, *_best_shift(theirs * spectrum.conj())) for spectrum in (ours, ours.conj())]
    spectrum, overlap, (z, y, x) = max(fits, key=lambda fit: abs(fit[1]))
    turn = np.exp(1j * np.angle(overlap)) * z[:, None, None] * y[:, None] * x
    return np.asarray(fft.ifftn(spectrum * turn.astype(np.complex64)), np.complex64)


def _best_shift(cross: NDArray[Any]) -> tuple[complex, list[NDArray[Any]]]:
    """Returns the peak cross-correlation, and for each axis the phase ramp of that shift."""
    shift = np.array(np.unravel_index(np.abs(fft.ifftn(cross)).argmax(), cross.shape), float)
    for step_px in SHIFT_STEPS_PX:
        tried = shift[:, None] + step_px * SHIFT_GRID
        ramps = [
            np.exp(2j * np.pi * np.outer(fft.fftfreq(side), shifts)).astype(np.complex64)
            for side, shifts in zip(cross.shape, tried, strict=True)
        ]
        overlaps = cross
        for ramp in ramps:
            overlaps = np.tensordot(overlaps, ramp, (0, 0))
        best = np.unravel_index(np.abs(overlaps).argmax(), overlaps.shape)
        shift = tried[range(3), best]
    return complex(overlaps[best]), [ramp[:, n].conj() for ramp, n in zip(ramps, best, strict=True)]


def errors(crystal: NDArray[Any], truth: NDArray[Any]) -> dict[str, float]:
    """Returns an aligned crystal's errors.

    They are Σ|difference|² / Σ|truth|², the same for the amplitudes, and the RMS phase error
    weighted by the product of the amplitudes.
    """
    ours, theirs = np.abs(crystal), np.abs(truth)
    inside = theirs > 0
    weights = (ours * theirs)[inside] + 1e-30
    turns = np.angle(crystal[inside] * truth[inside].conj())
    whole = _energy(np.abs(crystal - truth)) / _energy(theirs)
    phase = float(np.sqrt(np.average(np.square(turns), weights=weights)))
    return dict(zip(ERRORS, (whole, chi2(ours, theirs), phase), strict=True))


def _energy(values: NDArray[Any]) -> float:
    return float(np.square(values, dtype=np.float64).sum())
