"""Stitches the frames' patches into one image of the scan."""

import math
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from longhaul.models.ptychonn.angles import Mask, integrated, is_concentrated, unwrapped, wrapped
from longhaul.models.ptychonn.canvas import Canvas, Size, central

# From Linux's mman.h. Without it, a mapping larger than the machine's memory is refused.
MAP_NORESERVE = 0x4000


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


class Stitcher:
    """Sums the central `size` pixels of patches, each at its position."""

    def __init__(self, canvas: Canvas, size: Size) -> None:
        self.canvas, self._size = canvas, size
        # Amplitude + i × count; then, as unit phasors, the phase and its differences down and
        # across.
        self.sums = np.zeros((4, *canvas.shape), np.complex64)

    def add(self, amplitude: NDArray[Any], phase: NDArray[Any], positions: NDArray[Any]) -> None:
        """Adds patches (n, rows, columns) at positions (n, 2)."""
        terms = np.zeros((len(positions), 4, *self._size), np.complex64)
        terms[:, 0] = central(amplitude, self._size) + np.complex64(1j)
        phase, units = central(phase, self._size), terms[:, 1]
        units.real, units.imag = np.cos(phase), np.sin(phase)
        terms[:, 2, :-1] = units[:, 1:] * units[:, :-1].conj()
        terms[:, 3, :, :-1] = units[:, :, 1:] * units[:, :, :-1].conj()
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


class GrowingStitcher:
    """A `Stitcher` for a scan whose extent is not known yet. Its sums are the same, bit for bit."""

    def __init__(self, size: Size, start: Stitcher | None = None) -> None:
        self._size, self._stitcher = size, start or Stitcher(Canvas((0, 0), (0, 0)), size)
        # The part of the stitcher's canvas that has patches.
        self.canvas = start.canvas if start else None
        self._journal: list[tuple[Canvas, NDArray[np.complex64]]] | None = None

    def canvas_with(self, positions: NDArray[Any]) -> Canvas:
        added = Canvas.around(positions, self._size)
        return self.canvas.joined(added) if self.canvas else added

    def add(self, amplitude: NDArray[Any], phase: NDArray[Any], positions: NDArray[Any]) -> None:
        if not len(positions):
            return
        self._make_room(positions)
        if self._journal is not None:
            places = (Canvas.around(each[np.newaxis], self._size) for each in positions)
            self._journal += [(place, self._view(place).copy()) for place in places]
        self._stitcher.add(amplitude, phase, positions)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Undoes what is added within the block."""
        canvas, self._journal = self.canvas, []
        try:
            yield
        finally:
            for place, sums in reversed(self._journal):
                self._view(place)[...] = sums
            self.canvas, self._journal = canvas, None

    def on(self, canvas: Canvas) -> Stitcher:
        """Returns a copy on another canvas, which may be smaller or larger."""
        copy = Stitcher(Canvas(canvas.origin, (0, 0)), self._size)
        copy.canvas, copy.sums = canvas, _mapped_zeros((4, *canvas.shape))
        if self.canvas and all((shared := self.canvas.overlap(canvas)).shape):
            copy.sums[:, *canvas.window_of(shared)] = self._view(shared)
        return copy

    def thumbnail(self, step: int) -> Picture:
        """Averages the patches at every `step`th pixel. The phase is wrapped around its mean."""
        assert self.canvas
        totals, units = self._view(self.canvas)[:2, ::step, ::step].copy()
        counts = np.where(totals.imag > 0, totals.imag, np.float32(np.nan))
        mean = np.angle(units.sum())
        return Picture(
            totals.real / counts, np.angle(units * np.exp(-1j * mean)) + mean + 0 * counts
        )

    def _view(self, place: Canvas) -> NDArray[np.complex64]:
        return self._stitcher.sums[:, *self._stitcher.canvas.window_of(place)]

    def _make_room(self, positions: NDArray[Any]) -> None:
        needed, room = self.canvas_with(positions), self._stitcher.canvas
        if room.joined(needed) != room:
            # The margins take no memory until they have patches.
            (top, left), (rows, columns) = needed.origin, needed.shape
            self._stitcher = self.on(Canvas((top - rows, left - columns), (3 * rows, 3 * columns)))
        self.canvas = needed


def _mapped_zeros(shape: tuple[int, ...]) -> NDArray[np.complex64]:
    """Unlike the heap's, these pages are zeroed only when they are used, and return when freed."""
    pages = mmap.mmap(-1, 8 * math.prod(shape), mmap.MAP_PRIVATE | MAP_NORESERVE)
    return np.frombuffer(pages, np.complex64).reshape(shape)
