"""Stitches the frames' patches into one image of the scan."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from longhaul.models.ptychonn.angles import Mask, integrated, is_concentrated, unwrapped, wrapped
from longhaul.models.ptychonn.canvas import Canvas, Size, central

# The sums at each pixel: amplitude + i × count; then, as unit phasors, the phase and its
# differences down and across.
SUMS = 4


@dataclass(frozen=True)
class Picture:
    """Amplitude and unwrapped phase, each float32 (rows, columns), with NaN where unknown."""

    amplitude: NDArray[np.float32]
    phase: NDArray[np.float32]

    @classmethod
    def of(cls, image: NDArray[Any], known: Mask) -> Self:
        image = np.where(known, image, np.nan)
        return cls(np.abs(image).astype(np.float32), unwrapped(image))

    @property
    def known(self) -> Mask:
        return np.isfinite(self.phase)

    @property
    def image(self) -> NDArray[np.complex64]:
        return np.asarray(self.amplitude * np.exp(1j * self.phase), np.complex64)


def terms_of(amplitude: NDArray[Any], phase: NDArray[Any], size: Size) -> NDArray[np.complex64]:
    """Returns what the central `size` pixels of each patch add to the sums."""
    terms = np.zeros((len(phase), SUMS, *size), np.complex64)
    terms[:, 0] = central(amplitude, size) + np.complex64(1j)
    phase, units = central(phase, size), terms[:, 1]
    units.real, units.imag = np.cos(phase), np.sin(phase)
    # With `*`, NumPy swaps a large batch's operands to reuse a temporary, which changes last bits.
    np.multiply(units[:, 1:], units[:, :-1].conj(), out=terms[:, 2, :-1])
    np.multiply(units[:, :, 1:], units[:, :, :-1].conj(), out=terms[:, 3, :, :-1])
    return terms


class Stitcher:
    """Sums the central `size` pixels of patches, each at its position."""

    def __init__(self, canvas: Canvas, size: Size) -> None:
        self.canvas, self._size = canvas, size
        self.sums = np.zeros((SUMS, *canvas.shape), np.complex64)

    def add(self, amplitude: NDArray[Any], phase: NDArray[Any], positions: NDArray[Any]) -> None:
        """Adds patches (n, rows, columns) at positions (n, 2)."""
        terms = terms_of(amplitude, phase, self._size)
        for each, window in zip(terms, self.canvas.windows(positions, self._size), strict=True):
            self.sums[:, *window] += each

    def averaged(self) -> Picture:
        """Averages the patches. It is less noisy than `integrated`, if their phases agree."""
        totals, units = self.sums[:2]
        counts = np.where(totals.imag > 0, totals.imag, np.nan)
        return Picture(totals.real / counts, unwrapped(np.where(totals.imag > 0, units, np.nan)))

    def integrated(self, *, keeps_ramp: bool) -> Picture:
        """Integrates the patches' phase gradients.

        A frame does not determine its patch's mean phase, so the network guesses it. Those guesses
        fail on a sample of many radians, while the gradients stay right. A ramp may come from beam
        drift on the detector, so it is removed from a flat sample unless `keeps_ramp`.
        """
        mean = self.averaged()
        known, averaged = mean.known, np.nan_to_num(mean.phase)
        down, across = (
            # Patches that only touch give no gradient across their border.
            np.where(sums != 0, np.angle(sums), wrapped(np.diff(averaged, axis=axis, append=0)))
            for axis, sums in enumerate(self.sums[2:])
        )
        phase = integrated(down, across, known)
        islands, count = ndimage.label(known)
        if not keeps_ramp:
            level = phase - _ramp_in(phase - averaged, islands)
            phase = (
                level
                if is_concentrated(np.exp(1j * _minus_region_means(level, islands)[known]))
                else phase
            )
        # Each connected region takes its constant phase from the averaged image.
        phase = _minus_region_means(phase, islands)
        towards = np.exp(1j * (averaged - phase))
        sums = (
            np.bincount(islands.ravel(), x.ravel(), count + 1) for x in (towards.imag, towards.real)
        )
        centre = averaged[known].mean()
        phase += centre + wrapped(np.arctan2(*sums) - centre)[islands]
        return Picture(mean.amplitude, np.where(known, phase, np.nan).astype(np.float32))


def _minus_region_means(values: NDArray[Any], islands: NDArray[Any]) -> NDArray[np.float64]:
    sizes = np.bincount(islands.ravel()).clip(min=1)
    return np.asarray(values - (np.bincount(islands.ravel(), values.ravel()) / sizes)[islands])


def _ramp_in(phase: NDArray[Any], islands: NDArray[Any]) -> NDArray[np.float64]:
    """Fits one ramp to all connected regions, each with its own constant."""
    grid = np.indices(phase.shape)
    places = np.stack([_minus_region_means(grid[axis], islands) for axis in (0, 1)], axis=-1)
    slopes = np.linalg.lstsq(places[islands > 0], phase[islands > 0], rcond=None)[0]
    return np.asarray(places @ slopes)
