"""Probes: a first guess from the frames, defocus, and modes. All are (modes, rows, columns)."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

Probe = NDArray[np.complex64]

# Of the first mode's power, in each mode that is added.
NEW_MODE_SHARE = 0.1


def far_field_of(probe: NDArray[Any]) -> NDArray[Any]:
    """With the zero frequency in the corner, and no phase for a probe in the middle."""
    return np.fft.fft2(np.fft.ifftshift(probe, (-2, -1)), norm="ortho")


def from_far_field(spectrum: NDArray[Any]) -> Probe:
    probe = np.fft.fftshift(np.fft.ifft2(spectrum, norm="ortho"), (-2, -1))
    return probe.astype(np.complex64).reshape(-1, *spectrum.shape[-2:])


def brightness(probe: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.square(np.abs(probe), dtype=np.float64).sum(axis=0))


def with_counts(probe: NDArray[Any], counts: float) -> Probe:
    """Scaled, so that its frame holds that many."""
    return np.asarray(probe * math.sqrt(counts / brightness(probe).sum()), np.complex64)


def likeness(probe: Probe, other: Probe) -> float:
    """Of their first modes: 1 if they differ by no more than a factor."""
    lengths = float(np.linalg.norm(probe[0]) * np.linalg.norm(other[0]))
    return float(abs(np.vdot(probe[0], other[0]))) / (lengths or 1)


def centre_of(probe: Probe) -> NDArray[np.float64]:
    """Of its light, as (row, column)."""
    light = brightness(probe)
    return np.array([(light * each).sum() / light.sum() for each in np.indices(light.shape)])


def beam_centre(probe: NDArray[Any]) -> NDArray[np.float64]:
    """Of its far field, in cycles a pixel."""
    light = brightness(far_field_of(probe))
    return np.array([(light * each).sum() / light.sum() for each in _frequencies(light.shape)])


def shifted(probe: Probe, by_px: NDArray[np.float64]) -> Probe:
    rows, columns = _frequencies(probe.shape[1:])
    ramp = np.exp(-2j * np.pi * (rows * by_px[0] + columns * by_px[1]))
    return from_far_field(far_field_of(probe) * ramp)


def defocused(probe: NDArray[Any], width_px: float) -> Probe:
    """Propagated as far as would spread its own focus over that width. The sign is the side."""
    spectrum = far_field_of(probe)
    light = brightness(spectrum)
    rows, columns = _frequencies(light.shape)
    down, across = beam_centre(probe)
    squares = (rows - down) ** 2 + (columns - across) ** 2
    # The radius of the disc that holds nine tenths of the light.
    order = np.argsort(squares, axis=None)
    within = np.searchsorted(light.ravel()[order].cumsum(), 0.9 * light.sum())
    radius = max(math.sqrt(squares.ravel()[order][within]), 1 / min(light.shape))
    return from_far_field(spectrum * np.exp(-0.5j * np.pi * width_px / radius * squares))


def defocus_px(probe: Probe) -> float:
    """The width by which `defocused` would have made it from its sharpest focus."""
    widths = np.linspace(-1, 1, 65) * min(probe.shape[1:])
    peaks = [np.square(brightness(defocused(probe[:1], -width))).sum() for width in widths]
    return float(widths[np.argmax(peaks)])


def widened(probe: Probe, changes_px: Iterable[float]) -> list[Probe]:
    """Moved away from its focus by so much width each, or towards it."""
    side = math.copysign(1, defocus_px(probe))
    return [defocused(probe, side * change) if change else probe for change in changes_px]


def refocused(probe: Probe, factors: Iterable[float]) -> list[Probe]:
    """At each of these times its distance from the focus."""
    width_px = defocus_px(probe)
    return [defocused(probe, (factor - 1) * width_px) for factor in factors]


def with_modes(probe: Probe, count: int) -> Probe:
    """Its first `count` modes. Any that it lacks are faint, and odd or curved across the first."""
    rows, columns = (np.fft.fftshift(each) for each in _frequencies(probe.shape[1:]))
    powers = [(total - n, n) for total in range(1, count) for n in range(total + 1)]
    share = NEW_MODE_SHARE * brightness(probe[:1]).sum()
    added = [
        with_counts(probe[:1] * rows**down * columns**across, share)
        for down, across in powers[len(probe) - 1 : count - 1]
    ]
    return np.concatenate([probe[:count], *added])


def orthogonal(probe: Probe) -> Probe:
    """Modes that give the same frames, with the strongest first."""
    if len(probe) == 1:
        return probe
    flat = probe.reshape(len(probe), -1).astype(np.complex128)
    _, vectors = np.linalg.eigh(flat @ flat.conj().T)
    return np.asarray(vectors.conj().T[::-1] @ flat, np.complex64).reshape(probe.shape)


def _frequencies(shape: tuple[int, ...]) -> tuple[NDArray[Any], NDArray[Any]]:
    return np.fft.fftfreq(shape[0])[:, np.newaxis], np.fft.fftfreq(shape[1])[np.newaxis]
