"""The arithmetic of the iterative solver, on the device. Nothing here waits for the device.

On a CPU, each sweep over a batch costs a tenth of a Fourier transform if torch vectorises it, and
up to two transforms if not. So there is no complex `abs` or division: complex values are only
multiplied, or else handled as pairs of reals. The transforms' scale is applied once, to the probe.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch import view_as_real as as_real

from longhaul.models.ptychonn.batching import Batches
from longhaul.models.ptychonn.canvas import Canvas, Size
from longhaul.models.ptychonn.diffraction import Frames, uploaded

# Added to an intensity, so that its reciprocal is finite.
TINY = 1e-18
# About this many rows of a patch give its position's gradient, and its peak transmission.
SAMPLED_ROWS = 32
# The probe changes slowly, so this many batches share the object's weights.
WEIGHTS_EVERY = 4
# A larger batch averages more noise away, so its probe's step is up to this many times as long.
MAX_PROBE_GAIN = 3.0


@dataclass(frozen=True)
class Steps:
    """The step size for each unknown in one pass. 0 holds it fixed."""

    image: float = 1.0
    probe: float = 0.0
    positions: float = 0.0
    regularisation: float = 0.25  # rPIE's α
    # Without it, defocus and low-frequency phase take many more passes to converge.
    momentum: float = 0.0
    # Whether to grid-search the positions of the worst-fitting frames.
    searches_positions: bool = False
    # Whether each frame has its own sub-pixel shift, which is slower, instead of its batch's.
    exact_shifts: bool = False


@dataclass(frozen=True)
class Unknowns:
    """The object and the probe, both contiguous. `fit` changes them in place."""

    image: Tensor
    probe: Tensor  # (modes, rows, columns)
    canvas: Canvas
    free: Tensor | None  # like `image`: 1 where it may change, and 0 elsewhere
    between: Callable[[], None]  # called before each batch

    def fit(self, frames: Frames, batches: Batches, steps: Steps, area: float) -> Tensor:
        """Updates the object and the probe from each batch in turn. The probe lights `area` pixels.

        Returns a row for each frame, from before its update: the norms of its residual and of its
        magnitudes and, if positions move, the columns of `_position_gradients`.
        """
        spectrum, tiny = self._spectrum(), self.image.real.new_full((), TINY)
        offsets, columns = self._offsets(batches).tolist(), []
        # The frames of a batch share the correction of a spot that they all light.
        overlaps = batches.overlaps(area) if steps.image else np.ones(len(offsets))
        # A slight overlap is partial, and needs no damping. This lengthens a step by up to a third.
        overlaps += 1 / overlaps - 1
        overlap = float(overlaps.mean())
        image_steps = (steps.image * overlap / overlaps).tolist()
        for number, (batch, starts, ramps) in enumerate(self._placed(batches)):
            patches, probes = self._cut(self.image, starts), _inverse(ramps * spectrum)
            if number % WEIGHTS_EVERY == 0:
                weights, corrected = _weights(probes[:1], steps.regularisation, overlap, tiny)
            waves = torch.fft.fft2(patches * probes)
            found = _project(waves, frames[batches.rows[batch]], tiny)
            waves = _inverse(waves)
            if steps.probe:
                _move_probe(spectrum, patches, waves, ramps, steps.probe)
            if steps.image or steps.positions:
                updates = _over_modes(waves.mul_(probes.conj_physical_().mul_(weights)))
            if steps.positions:
                found += _position_gradients(patches, updates, corrected)
            if steps.image:
                if self.free is not None:
                    updates *= self._cut(self.free, starts)[:, 0]
                self._add(updates, offsets[batch], image_steps[batch])
            columns.append(found)
        if steps.probe:
            self.probe.copy_(_inverse(spectrum) * math.sqrt(spectrum[0].numel()))
        return torch.stack([torch.cat(column) for column in zip(*columns, strict=True)], 1)

    def magnitudes(self, batches: Batches) -> Iterator[Tensor]:
        """Yields the modelled magnitudes of each batch."""
        spectrum, zero = self._spectrum(), self.image.real.new_zeros(())
        for _, starts, ramps in self._placed(batches):
            waves = self._cut(self.image, starts) * _inverse(ramps * spectrum)
            yield _intensity(torch.fft.fft2(waves), zero).sqrt_()

    def _spectrum(self) -> Tensor:
        """The probe's, scaled so that unscaled transforms give an orthonormal far field."""
        spectrum: Tensor = torch.fft.fft2(self.probe) * self.probe[0].numel() ** -1.5
        return spectrum

    def _offsets(self, batches: Batches) -> NDArray[np.int64]:
        """Returns where each patch starts in the flattened object."""
        corners = batches.pixels - np.array(self.probe.shape[1:]) // 2 - self.canvas.origin
        return np.asarray(corners @ (self.canvas.shape[1], 1))

    def _placed(self, batches: Batches) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yields each batch, where each row of its patches starts in the flattened object, and the
        phase ramps (1 or n, 1, rows, columns) that shift its probe."""
        device, (_, rows, columns) = self.image.device, self.probe.shape
        offsets = uploaded(torch.from_numpy(self._offsets(batches)), device)[:, None]
        lines = torch.arange(rows, device=device) * self.canvas.shape[1]
        shifts = uploaded(torch.from_numpy(batches.shifts).float(), device)
        parts = 1 if len(shifts) == len(batches.sizes) else batches.sizes
        for batch, firsts, down, across in zip(
            batches.slices,
            torch.split(offsets, batches.sizes),
            torch.split(_phase_ramps(shifts[:, 0], rows)[:, None, :, None], parts),
            torch.split(_phase_ramps(shifts[:, 1], columns)[:, None, None, :], parts),
            strict=True,
        ):
            self.between()
            yield batch, (firsts + lines).view(-1), down * across

    def _cut(self, image: Tensor, starts: Tensor) -> Tensor:
        """Returns patches (n, 1, rows, columns)."""
        _, rows, columns = self.probe.shape
        lines = image.view(-1).unfold(0, columns, 1)
        return lines.index_select(0, starts).view(-1, 1, rows, columns)

    def _add(self, updates: Tensor, offsets: list[int], steps: list[float]) -> None:
        """Adds overlapping patches in turn, since a GPU's atomic additions have no fixed order."""
        image, values = as_real(self.image), as_real(updates).flatten(2)
        size, line = values.shape[1:], image.stride(0)
        for first, last in _pairs(offsets, updates.shape[1:], self.canvas.shape[1]):
            strides = (2 * (offsets[last] - offsets[first]), line, 1)
            windows = image.as_strided((1 + (last > first), *size), strides, 2 * offsets[first])
            both = values[first : last + 1 : last - first or 1]
            windows.add_(both, alpha=min(steps[first], steps[last]))


def _pairs(offsets: list[int], frame: Size, width: int) -> Iterator[tuple[int, int]]:
    """Yields pairs of patches that do not overlap, since one is too little work for two threads.

    The second starts later in the object. A patch with no partner is paired with itself.
    """
    half = len(offsets) // 2
    for first, last in enumerate(range(half, 2 * half)):
        (top, left), (row, column) = divmod(offsets[first], width), divmod(offsets[last], width)
        if row - top >= frame[0] or (row > top and abs(column - left) >= frame[1]):
            yield first, last
        else:
            yield from ((first, first), (last, last))
    if len(offsets) % 2:
        yield 2 * half, 2 * half


def _phase_ramps(shifts: Tensor, side: int) -> Tensor:
    angles = torch.outer(shifts, torch.fft.fftfreq(side, device=shifts.device) * (-2 * math.pi))
    return torch.complex(angles.cos(), angles.sin())


def _inverse(spectra: Tensor) -> Tensor:
    """The inverse transform, unscaled."""
    waves: Tensor = torch.fft.ifft2(spectra, norm="forward")
    return waves


def _over_modes(values: Tensor) -> Tensor:
    """Sums (n, modes, …) over the modes."""
    return values[:, 0] if values.shape[1] == 1 else values.sum(1)


def _intensity(waves: Tensor, floor: Tensor) -> Tensor:
    """Returns Σ|waves|² over the modes, and at least `floor`."""
    pairs = as_real(waves)
    return torch.add(*_over_modes(torch.addcmul(floor, pairs, pairs)).unbind(-1))


def _stride(patches: Tensor) -> int:
    return max(patches.shape[-2] // SAMPLED_ROWS, 2)


def _project(waves: Tensor, measured: Tensor, tiny: Tensor) -> list[Tensor]:
    """Replaces far fields by the changes that would give them the measured magnitudes.

    Returns the norms of each frame's residual, and of its magnitudes.
    """
    intensity = _intensity(waves, tiny)
    reciprocal = intensity.rsqrt()
    residual = torch.addcmul(measured, intensity, reciprocal, value=-1, out=intensity)
    # A missing pixel is -1, so its residual becomes 0, and it keeps its modelled value.
    residual.addcmul_(residual, measured.clamp(max=0))
    norms = [torch.linalg.vector_norm(x, dim=(1, 2)) for x in (residual, measured.clamp_(min=0))]
    waves.mul_(residual.mul_(reciprocal).unsqueeze(1))
    return norms


def _weights(
    probe: Tensor, regularisation: float, overlap: float, tiny: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns rPIE's weights for the object's gradient, and the fraction of an error that they
    correct at each value that `_position_gradients` samples. `overlap` frames light each spot."""
    light = _intensity(probe, tiny)[0]
    floor = light.max() * (regularisation + overlap - 1)
    weights = torch.add(floor, light, alpha=1 - regularisation).reciprocal_()
    corrected = light.mul_(weights)[1 : -1 : _stride(light), 1:-1, None].expand(-1, -1, 2)
    return (weights / weights.numel()).to(probe.dtype), corrected.flatten(1)


def _move_probe(
    spectrum: Tensor, patches: Tensor, changes: Tensor, ramps: Tensor, step: float
) -> None:
    step *= min(max(math.sqrt(len(patches)) / 2, 1), MAX_PROBE_GAIN) / spectrum[0].numel() ** 2
    # All frames share the probe, so half of them give as good an update, in half the time.
    patches, changes, ramps, stride = patches[::2], changes[::2], ramps[::2], _stride(patches)
    conjugates = patches.conj_physical()
    peak = (conjugates[:, :, ::stride] * patches[:, :, ::stride]).sum(0).real.max()
    gradients = conjugates.mul_(changes) if len(spectrum) == 1 else conjugates * changes
    if len(ramps) == 1:
        gradient = torch.fft.fft2(gradients.sum(0)).mul_(ramps[0].conj())
    else:
        gradient = torch.fft.fft2(gradients).mul_(ramps.conj()).sum(0)
    as_real(spectrum).addcdiv_(as_real(gradient), peak, value=step)


def _position_gradients(patches: Tensor, updates: Tensor, corrected: Tensor) -> list[Tensor]:
    """Returns each frame's pull down and across, and its stiffness. Both are from differences over
    two pixels, and the stiffness sums both axes."""
    values, stride = as_real(patches[:, 0]).flatten(2), _stride(patches)
    middle = values[:, 1:-1:stride]
    down = values[:, 2::stride, 2:-2] - values[:, :-2:stride, 2:-2]
    across = middle[..., 4:] - middle[..., :-4]
    towards = as_real(updates).flatten(2)[:, 1:-1:stride, 2:-2]
    squares = down.square().addcmul_(across, across).mul_(corrected)
    return [each.sum((1, 2)) for each in (down.mul_(towards), across.mul_(towards), squares)]
