"""Iterative reconstruction by rPIE (Maiden, Johnson and Li, 2017), in batches of frames.

A probe's modes add as intensities (Thibault and Menzel, 2013). Patches are cut from the object at
whole pixels, and the probe is shifted by the remaining fraction.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray

from longhaul.models.ptychonn.canvas import Canvas, nearest
from longhaul.models.ptychonn.diffraction import (
    Frames,
    Indices,
    far_field,
    filled,
    near_field,
    over_modes,
    phase_ramps,
    power,
    validity,
)
from longhaul.models.ptychonn.probes import with_counts

# Each batch is one update, so a short scan uses small batches. The largest still fit in the cache.
UPDATES_PER_PASS = 20
BATCH_PIXELS = 2**18
MIN_BATCH_LIMIT = 8
# How far a position may move: in one pass, and in total as a fraction of a frame's side.
MAX_STEP_PX = 0.7
MAX_SHIFT_FRACTION = 0.25
# Correct positions would drift, eventually by pixels, to absorb other model errors. So a position
# starts to move only once its update is this large, or this fraction of the others have moved.
MIN_MOVE_PX, MOVED_FRACTION = 0.25, 0.3
# A frame with this many times the median misfit may be too far off for gradient steps to fix.
LOST_MISFIT = 3.0
MAX_LOST_FRACTION = 0.04
SEARCH_OFFSETS_PX = np.indices((9, 9)).reshape(2, -1).T * 2.0 - 8


@dataclass(frozen=True)
class Steps:
    """The step size for each unknown in one pass. 0 holds it fixed."""

    image: float = 1.0
    probe: float = 0.0
    positions: float = 0.0
    regularisation: float = 0.25  # rPIE's α
    # Without it, defocus and low-frequency phase take many more passes to converge.
    momentum: float = 0.0
    searches_positions: bool = (
        False  # whether to grid-search the positions of the worst-fitting frames
    )


STARTING = Steps()
SEARCHING = Steps(probe=0.3, momentum=0.7)
# Small steps, so that the result does not keep the noise of whichever frames came last.
SETTLING = Steps(0.5, 0.1, 1.0, 1.0)
# As fractions of the passes. Positions that moved sooner would absorb the other errors.
POSITIONS_FROM, SETTLING_FROM = 0.2, 0.75
POSITION_STEP = 2.0
SEARCH_POSITIONS_EVERY = 6


def scheduled(number: int, passes: int, *, refine_positions: bool = True) -> Steps:
    if number >= passes * SETTLING_FROM:
        return replace(SETTLING, positions=SETTLING.positions * refine_positions)
    if number < 2:
        # The probe is held fixed until the object has some structure.
        return replace(STARTING, probe=SEARCHING.probe * number)
    if not refine_positions or number < passes * POSITIONS_FROM:
        return SEARCHING
    return replace(
        SEARCHING, positions=POSITION_STEP, searches_positions=number % SEARCH_POSITIONS_EVERY == 0
    )


@dataclass(frozen=True)
class Estimate:
    """The state of a reconstruction. Passes can resume from any estimate."""

    image: NDArray[np.complex64]  # on `canvas`
    probe: NDArray[np.complex64]  # (modes, rows, columns), centred
    positions: NDArray[np.float64]  # (n, 2)
    first_positions: NDArray[np.float64]
    errors: NDArray[np.float64]  # for each pass, Σ(|Ψ| − √I)² / ΣI
    # The change in the last pass, for momentum.
    image_velocity: NDArray[np.complex64]
    probe_velocity: NDArray[np.complex64]

    @classmethod
    def clear(cls, positions: NDArray[np.float64], probe: NDArray[Any]) -> Self:
        """Returns an estimate with a fully transparent object."""
        image = np.ones(canvas_for(positions, probe.shape[1:]).shape, np.complex64)
        probe = probe.astype(np.complex64)
        return cls(image, probe, positions, positions, np.zeros(0), 0 * image, 0 * probe)

    @property
    def canvas(self) -> Canvas:
        return canvas_for(self.first_positions, self.probe.shape[1:])

    def with_object(self, image: NDArray[Any], source_canvas: Canvas) -> Self:
        """Returns a copy with this object. NaN and uncovered pixels take the nearest value."""
        values = self.canvas.take(image.astype(np.complex64), source_canvas, np.nan)
        gaps = ~np.isfinite(values)
        return self if gaps.all() else replace(self, image=filled(values, gaps))

    def with_counts(self, counts: float) -> Self:
        """Returns a copy whose probe is scaled so that a frame has about this many counts."""
        transmission = float(np.mean(np.square(np.abs(self.image)))) or 1.0
        return replace(self, probe=with_counts(self.probe, counts / transmission))


def canvas_for(positions: NDArray[np.float64], frame: tuple[int, ...]) -> Canvas:
    """Returns a canvas with a margin for position refinement."""
    return Canvas.around(positions, tuple(n + 2 * (int(n * MAX_SHIFT_FRACTION) + 1) for n in frame))


def batch_size(count: int, frame: tuple[int, ...]) -> int:
    most = max(BATCH_PIXELS // (frame[0] * frame[1]), MIN_BATCH_LIMIT)
    return min(max(count // UPDATES_PER_PASS, 1), most)


class Solver:
    """Runs rPIE passes on an estimate, on its frames' device.

    `known` marks object pixels that are given, and stay fixed. `between` is called before each
    batch, and may raise to stop the work.
    """

    # The operations are so small that autograd's bookkeeping would take much of their time.
    @torch.inference_mode()
    def __init__(
        self,
        start: Estimate,
        frames: Frames,
        between: Callable[[], None] = lambda: None,
        known: NDArray[np.bool_] | None = None,
    ) -> None:
        self._start, self._frames, self._between = start, frames, between
        self._canvas, self._errors = start.canvas, list(start.errors)
        self._image = torch.tensor(start.image, device=frames.device)
        self._probe = torch.tensor(start.probe, device=frames.device)
        velocities = (start.image_velocity, start.probe_velocity)
        self._velocities = [torch.tensor(each, device=frames.device) for each in velocities]
        self._positions = start.positions.copy()
        self._max_shift = np.floor(np.array(frames.shape) * MAX_SHIFT_FRACTION)
        self._free = None if known is None else torch.tensor(~known, device=frames.device).float()
        self._intensity = torch.zeros(self._image.shape, device=frames.device)

    def estimate(self) -> Estimate:
        tensors = (self._image, self._probe, *self._velocities)
        image, probe, *velocities = (each.cpu().numpy().copy() for each in tensors)
        first, errors = self._start.first_positions, np.array(self._errors)
        return Estimate(image, probe, self._positions.copy(), first, errors, *velocities)

    def modelled(self, rows: Indices) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields batches of (measured, modelled) magnitudes for those frames."""
        for batch in self._batches(rows, BATCH_PIXELS):
            yield self._frames[batch], self._magnitudes_at(self._positions[batch])

    @torch.inference_mode()
    def run_pass(self, steps: Steps, seed: int, rows: Indices | None = None) -> float:
        """Fits those frames, or all, once each.

        The order depends on the seed and the pass number.
        """
        rows = np.arange(len(self._frames)) if rows is None else rows
        order = np.random.default_rng([seed, len(self._errors)]).permutation(rows)
        before = self._image.clone(), self._probe.clone()
        self._image.add_(self._velocities[0], alpha=steps.momentum)
        self._probe.add_(self._velocities[1], alpha=steps.momentum)
        misfits, counts = self._fit(order, steps)
        self._velocities = [self._image - before[0], self._probe - before[1]]
        if steps.positions:
            # A shift of the whole scan is ambiguous, so keep its median at the stated positions.
            shifts = self._positions[order] - self._start.first_positions[order]
            self._place(order, self._positions[order] - np.median(shifts, axis=0))
        if steps.searches_positions:
            worst = np.argsort(-misfits, kind="stable")[: int(MAX_LOST_FRACTION * len(order))]
            for row in order[worst[misfits[worst] > LOST_MISFIT * np.median(misfits)]]:
                self._search_position(row)
        self._errors.append(float(misfits.sum()) / (counts or 1))
        return float(self._errors[-1])

    @torch.inference_mode()
    def match_flux(self) -> None:
        """Scales the probe, so that the valid pixels have as many counts as were measured."""
        measured, modelled = 0.0, 0.0
        for ours, theirs in self.modelled(np.arange(len(self._frames))):
            measured += float(ours.clamp(min=0).square().sum())
            modelled += float((theirs * validity(ours)).square().sum())
        self._probe *= (measured / (modelled or 1)) ** 0.5

    @torch.inference_mode()
    def locate(self, rows: Indices, step: float) -> None:
        """Refines the positions of frames without letting them update the object or the probe."""
        self._fit(rows, Steps(image=0, positions=step))

    def _fit(self, order: Indices, steps: Steps) -> tuple[NDArray[np.float64], float]:
        """Returns each frame's Σ(|Ψ| − √I)² before its update, and the ΣI of all of them."""
        misfits, counts, pulls = [], [], []
        for batch in self._batches(order, len(order)):
            measured = self._frames[batch]
            windows, ramps, probes = self._illumination(self._positions[batch])
            patches = self._patches(windows)
            spectra = far_field(patches * probes)
            modulus = over_modes(power(spectra)).sqrt_()
            misfit = _residual(measured, modulus)
            misfits.append(torch.linalg.vector_norm(misfit, dim=(1, 2)))
            counts.append(torch.linalg.vector_norm(measured.clamp_(min=0)))
            changes = near_field(spectra.mul_(misfit.div_(modulus.add_(1e-9))[:, None]))
            # The intensity only weights the updates, so its subpixel shift does not matter.
            gradients, intensity = (
                over_modes(changes * probes.conj()),
                power(self._probe).sum(0)[None],
            )
            if steps.positions:
                pulls.append(_position_gradients(patches[:, 0], gradients, intensity))
            if steps.probe:
                self._move_probe(patches, changes, ramps, steps.probe)
            if steps.image:
                self._move_image(windows, gradients, intensity, steps)
        if pulls:
            self._move_positions(order, torch.cat(pulls).cpu().numpy(), steps.positions)
        total = float(torch.stack(counts).double().square().sum())
        return torch.cat(misfits).double().square().cpu().numpy(), total

    def _search_position(self, row: int) -> None:
        offsets = SEARCH_OFFSETS_PX[(np.abs(SEARCH_OFFSETS_PX) <= self._max_shift).all(axis=1)]
        places = np.vstack([self._positions[row], self._start.first_positions[row] + offsets])
        measured = self._frames[np.array([row])]
        misfits = [
            torch.linalg.vector_norm(
                _residual(measured, self._magnitudes_at(places[some])), dim=(1, 2)
            )
            for some in self._batches(np.arange(len(places)), BATCH_PIXELS)
        ]
        self._positions[row] = places[int(torch.cat(misfits).argmin())]

    def _magnitudes_at(self, positions: NDArray[np.float64]) -> torch.Tensor:
        windows, _, probes = self._illumination(positions)
        return over_modes(power(far_field(self._patches(windows) * probes))).sqrt_()

    def _batches(self, rows: Indices, count: int) -> Iterator[Indices]:
        size = batch_size(count, self._frames.shape)
        for start in range(0, len(rows), size):
            self._between()
            yield rows[start : start + size]

    def _illumination(
        self, positions: NDArray[np.float64]
    ) -> tuple[list[tuple[slice, slice]], torch.Tensor | None, torch.Tensor]:
        """Returns each frame's window, the phase ramp that shifts its probe, and the shifted
        probe."""
        windows = self._canvas.windows(positions, self._frames.shape)
        fractions = positions - nearest(positions)
        if not fractions.any():
            return windows, None, self._probe[None]
        ramps = phase_ramps(fractions, self._probe)
        return windows, ramps, near_field(ramps * far_field(self._probe))

    def _patches(self, windows: list[tuple[slice, slice]]) -> torch.Tensor:
        return torch.stack([self._image[window] for window in windows])[:, None]

    def _move_image(
        self,
        windows: list[tuple[slice, slice]],
        gradients: torch.Tensor,
        intensity: torch.Tensor,
        steps: Steps,
    ) -> None:
        # Where a batch's frames overlap, their updates are weighted by their probe intensity.
        views = [self._intensity[window] for window in windows]
        for view in views:
            view.add_(intensity[0])
        shared, alpha = torch.stack(views), steps.regularisation
        for view in views:
            view.zero_()
        weights = shared.add_(intensity.max() - intensity, alpha=alpha).reciprocal_()
        if self._free is not None:
            weights *= torch.stack([self._free[window] for window in windows])
        for window, change in zip(windows, gradients.mul_(weights), strict=True):
            self._image[window].add_(change, alpha=steps.image)

    def _move_probe(
        self, patches: torch.Tensor, changes: torch.Tensor, ramps: torch.Tensor | None, step: float
    ) -> None:
        # All frames share the probe, so half of them give as good an update, in half the time.
        some = slice(-(-len(patches) // 2))
        patches, ramps = patches[some], None if ramps is None else ramps[some]
        gradients = changes[some].mul_(patches.conj())
        if ramps is None:
            gradient = gradients.sum(0)
        else:
            gradient = near_field(far_field(gradients).mul_(ramps.conj()).sum(0))
        self._probe += gradient * (step / power(patches).sum(0).max())

    def _move_positions(self, rows: Indices, pulls: NDArray[np.float32], step: float) -> None:
        # Damp frames that cover no edge, since they say little about their position.
        stiffness = pulls[:, 2:].astype(np.float64) + 0.1 * pulls[:, 2].mean() + 1e-30
        moves = np.nan_to_num(step * pulls[:, :2] / stiffness).clip(-MAX_STEP_PX, MAX_STEP_PX)
        has_moved = (self._positions != self._start.first_positions).any(axis=1)
        is_pulled = np.hypot(*moves.T) > MIN_MOVE_PX * step
        is_free = has_moved[rows] | is_pulled | (has_moved.mean() > MOVED_FRACTION)
        self._place(rows, self._positions[rows] + moves * is_free[:, np.newaxis])

    def _place(self, rows: Indices, positions: NDArray[np.float64]) -> None:
        first = self._start.first_positions[rows]
        self._positions[rows] = positions.clip(first - self._max_shift, first + self._max_shift)


def _residual(measured: torch.Tensor, modelled: torch.Tensor) -> torch.Tensor:
    """Returns the residual.

    It is 0 at a missing pixel, which therefore keeps its modelled value.
    """
    return (measured - modelled).mul_(validity(measured))


def _position_gradients(
    patches: torch.Tensor, gradients: torch.Tensor, intensity: torch.Tensor
) -> torch.Tensor:
    """Returns (n, 3): the misfit's descent direction (down, across), and its curvature.

    Every other row of pixels is enough for this.
    """
    down = patches[:, 2::2, 1:-1] - patches[:, :-2:2, 1:-1]
    across = patches[:, 1:-1:2, 2:] - patches[:, 1:-1:2, :-2]
    inner = (slice(None), slice(1, -1, 2), slice(1, -1))
    towards = gradients[inner].conj().resolve_conj()
    falls = [(slope * towards).sum((1, 2)).real / 2 for slope in (down, across)]
    curvature = (power(down) + power(across)).flatten(1) @ intensity[inner].flatten() / 8
    return torch.stack([*falls, curvature], 1)
