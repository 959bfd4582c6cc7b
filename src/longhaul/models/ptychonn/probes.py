"""Operations on probes, which are complex (modes, rows, columns): shifts, defocus and modes."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Probe = NDArray[np.complex64]

# Each added mode's power, as a fraction of the first mode's.
NEW_MODE_FRACTION = 0.1


def far_field_of(probe: NDArray[Any]) -> NDArray[Any]:
    """Returns the far field, with zero frequency in the corner and no ramp for a centred probe."""
    return np.fft.fft2(np.fft.ifftshift(probe, (-2, -1)), norm="ortho")


def from_far_field(spectrum: NDArray[Any]) -> Probe:
    probe = np.fft.fftshift(np.fft.ifft2(spectrum, norm="ortho"), (-2, -1))
    return probe.astype(np.complex64).reshape(-1, *spectrum.shape[-2:])


def brightness(probe: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.square(np.abs(probe), dtype=np.float64).sum(axis=0))


def with_counts(probe: NDArray[Any], counts: float) -> Probe:
    """Scales a probe so that its total intensity is `counts`."""
    return np.asarray(probe * math.sqrt(counts / brightness(probe).sum()), np.complex64)


def similarity(probe: Probe, other: Probe) -> float:
    """Returns the first modes' cosine similarity: 1 if they differ only by a complex factor."""
    lengths = float(np.linalg.norm(probe[0]) * np.linalg.norm(other[0]))
    return float(abs(np.vdot(probe[0], other[0]))) / (lengths or 1)


def centre_of(probe: Probe) -> NDArray[np.float64]:
    """Returns the intensity's centre of mass, as (row, column)."""
    intensity = brightness(probe)
    return np.array(
        [(intensity * each).sum() / intensity.sum() for each in np.indices(intensity.shape)]
    )


def beam_centre(probe: NDArray[Any]) -> NDArray[np.float64]:
    """Returns the far field's centre of mass, in cycles per pixel."""
    intensity = brightness(far_field_of(probe))
    return np.array(
        [(intensity * each).sum() / intensity.sum() for each in _frequencies(intensity.shape)]
    )


def shifted(probe: Probe, by_px: NDArray[np.float64]) -> Probe:
    rows, columns = _frequencies(probe.shape[1:])
    ramp = np.exp(-2j * np.pi * (rows * by_px[0] + columns * by_px[1]))
    return from_far_field(far_field_of(probe) * ramp)


def defocused(probe: NDArray[Any], width_px: float) -> Probe:
    """Propagates a probe far enough to spread its focus over `width_px`.

    The sign is the direction.
    """
    spectrum = far_field_of(probe)
    intensity = brightness(spectrum)
    rows, columns = _frequencies(intensity.shape)
    down, across = beam_centre(probe)
    squares = (rows - down) ** 2 + (columns - across) ** 2
    # The radius of the disc that holds 90% of the intensity.
    order = np.argsort(squares, axis=None)
    within = np.searchsorted(intensity.ravel()[order].cumsum(), 0.9 * intensity.sum())
    radius = max(math.sqrt(squares.ravel()[order][within]), 1 / min(intensity.shape))
    return from_far_field(spectrum * np.exp(-0.5j * np.pi * width_px / radius * squares))


def defocus_px(probe: Probe) -> float:
    """Estimates the `width_px` with which `defocused` would produce this probe from its focus."""
    widths = np.linspace(-1, 1, 65) * min(probe.shape[1:])
    peaks = [np.square(brightness(defocused(probe[:1], -width))).sum() for width in widths]
    return float(widths[np.argmax(peaks)])


def widened(probe: Probe, changes_px: Iterable[float]) -> list[Probe]:
    """Returns the probe widened by each of these amounts. Negative ones move towards the focus."""
    side = math.copysign(1, defocus_px(probe))
    return [defocused(probe, side * change) if change else probe for change in changes_px]


def refocused(probe: Probe, factors: Iterable[float]) -> list[Probe]:
    """Returns the probe at each of these multiples of its distance from the focus."""
    width_px = defocus_px(probe)
    return [defocused(probe, (factor - 1) * width_px) for factor in factors]


def with_modes(probe: Probe, count: int) -> Probe:
    """Returns `count` modes. Missing ones are the first mode times a polynomial, at low power."""
    rows, columns = (np.fft.fftshift(each) for each in _frequencies(probe.shape[1:]))
    powers = [(total - n, n) for total in range(1, count) for n in range(total + 1)]
    mode_power = NEW_MODE_FRACTION * brightness(probe[:1]).sum()
    added = [
        with_counts(probe[:1] * rows**down * columns**across, mode_power)
        for down, across in powers[len(probe) - 1 : count - 1]
    ]
    return np.concatenate([probe[:count], *added])


def orthogonal(probe: Probe) -> Probe:
    """Returns orthogonal modes that give the same frames, strongest first."""
    if len(probe) == 1:
        return probe
    flat = probe.reshape(len(probe), -1).astype(np.complex128)
    _, vectors = np.linalg.eigh(flat @ flat.conj().T)
    return np.asarray(vectors.conj().T[::-1] @ flat, np.complex64).reshape(probe.shape)


def _frequencies(shape: tuple[int, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
    return np.fft.fftfreq(shape[0])[:, np.newaxis], np.fft.fftfreq(shape[1])[np.newaxis]
