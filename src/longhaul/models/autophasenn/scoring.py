"""How well a crystal fits a magnitude, and how near it is to the truth."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import fft

from longhaul.models.autophasenn.recipes import centred

# The best shift is sought on grids of these steps, each about the best of the one before.
# scikit-image's registration has one grid, and takes six times as long to be as fine on 64³.
SHIFT_STEPS_PX = (0.25, 0.05, 0.01)
SHIFT_GRID = np.arange(-4, 5)
# At the noise floor χ² only creeps, and which of two good solutions is lower is chance.
RACE_TOLERANCE = 0.1
ERRORS = ("object_error", "amplitude_error", "phase_error_rad")


def chi2(found: NDArray[Any], measured: NDArray[Any]) -> float:
    """Σ(found − measured)² / Σ measured²"""
    return _energy(found - measured) / _energy(measured)


def misfit(chi2: float, measured: NDArray[Any]) -> float:
    """χ² over that of the best flat magnitude, which a single voxel would give.

    For a Bragg peak that is nearly χ² itself. For mere noise it is about 1, however low χ² is.
    """
    flat = float(measured.var(dtype=np.float64)) * measured.size / _energy(measured)
    return chi2 / max(flat, 1e-12) if flat else 1.0


def best_gain(found: NDArray[Any], measured: NDArray[Any]) -> float:
    """The factor on `found` that gives the lowest χ²."""
    energy = _energy(found)
    return float((found * measured).sum(dtype=np.float64)) / energy if energy else 1.0


def peak_offset_px(magnitude: NDArray[Any]) -> float:
    """How far the brightest voxel is from the middle."""
    peak = np.unravel_index(magnitude.argmax(), magnitude.shape)
    return float(np.linalg.norm(np.subtract(peak, np.array(magnitude.shape) // 2)))


def overhang(magnitude: NDArray[Any]) -> float:
    """The crystal's largest overlap with itself when moved by half the box, as a share of all.

    That is its autocorrelation on the box's faces: 0, but for noise, if it fits in half the box.
    """
    intensity = np.square(magnitude, dtype=np.float64)
    stacks = (np.moveaxis(intensity, axis, 0) for axis in range(3))
    faces = (fft.rfft2(each[::2].sum(axis=0) - each[1::2].sum(axis=0)) for each in stacks)
    return float(max(np.abs(face).max() for face in faces) / intensity.sum())


def race(ours: NDArray[Any], random: NDArray[Any]) -> dict[str, float]:
    """Mean iterations until each start first has the χ² with which the random one ends.

    Both are χ² by (volume, iteration), from iteration 0. A start that never gets there counts as
    one iteration more than were run.
    """
    goal = random[:, -1:] * (1 + RACE_TOLERANCE)
    counts = [(np.minimum.accumulate(each, 1) > goal).sum(axis=1) for each in (ours, random)]
    return {
        "from_prediction": float(counts[0].mean()),
        "from_random_start": float(counts[1].mean()),
        "ratio": float(counts[1].sum() / max(counts[0].sum(), 1)),
        "volumes_faster": int((counts[0] < counts[1]).sum()),
        "volumes_never": int((counts[0] == ours.shape[1]).sum()),
    }


def aligned(crystal: NDArray[Any], truth: NDArray[Any]) -> NDArray[np.complex64]:
    """The crystal or its twin, with the shift and constant phase that bring it nearest `truth`.

    A magnitude fixes none of the three. The result has the shape of `truth`, which may be larger.
    """
    ours, theirs = fft.fftn(centred(crystal, truth.shape)), fft.fftn(truth)
    # The twin, conj(crystal(−r)), has the conjugate spectrum.
    fits = [(spectrum, *_best_shift(theirs * spectrum.conj())) for spectrum in (ours, ours.conj())]
    spectrum, overlap, (z, y, x) = max(fits, key=lambda fit: abs(fit[1]))
    turn = np.exp(1j * np.angle(overlap)) * z[:, None, None] * y[:, None] * x
    return np.asarray(fft.ifftn(spectrum * turn.astype(np.complex64)), np.complex64)


def _best_shift(cross: NDArray[Any]) -> tuple[complex, list[NDArray[Any]]]:
    """The correlation at its peak, and for each axis the phase ramp that shifts by that much."""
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
    """Of an aligned crystal: Σ|difference|² / Σ|truth|², the same of the amplitudes, and the
    root mean square of the phase's error, weighted by the product of the amplitudes."""
    ours, theirs = np.abs(crystal), np.abs(truth)
    inside = theirs > 0
    weights = (ours * theirs)[inside] + 1e-30
    turns = np.angle(crystal[inside] * truth[inside].conj())
    whole = _energy(np.abs(crystal - truth)) / _energy(theirs)
    phase = float(np.sqrt(np.average(np.square(turns), weights=weights)))
    return dict(zip(ERRORS, (whole, chi2(ours, theirs), phase), strict=True))


def _energy(values: NDArray[Any]) -> float:
    return float(np.square(values, dtype=np.float64).sum())
