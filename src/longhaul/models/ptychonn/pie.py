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

from longhaul.models.ptychonn import batching
from longhaul.models.ptychonn.batching import Batches
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.diffraction import Frames, Indices, filled, validity
from longhaul.models.ptychonn.probes import brightness, with_counts
from longhaul.models.ptychonn.updates import Steps as Steps
from longhaul.models.ptychonn.updates import Unknowns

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

STARTING = Steps()
SEARCHING = Steps(image=1.2, probe=0.3, regularisation=0.5, momentum=0.8)
# These steps shrink to none, so that the result does not keep the noise of the last frames.
SETTLING = Steps(image=0.9, probe=0.15, positions=1.0, regularisation=1.0)
# As fractions of the passes. Positions that moved sooner would absorb the other errors.
POSITIONS_FROM, SETTLING_FROM = 0.2, 0.75
POSITION_STEP = 2.0
SEARCH_POSITIONS_EVERY = 6
# In the last passes, frames do not share their sub-pixel shifts.
EXACT_PASSES = 2


def scheduled(number: int, passes: int, *, refine_positions: bool = True) -> Steps:
    if number >= passes * SETTLING_FROM:
        left = (passes - number) / (passes * (1 - SETTLING_FROM))
        return replace(
            SETTLING,
            image=SETTLING.image * left,
            probe=SETTLING.probe * left,
            positions=SETTLING.positions * refine_positions,
            exact_shifts=number >= passes - EXACT_PASSES,
        )
    if number < 2:
        # The probe is held fixed until the object has some structure.
        return replace(STARTING, probe=SEARCHING.probe * number)
    # A short run has too few settling passes to remove the noise of long steps.
    steps = replace(SEARCHING, image=min(SEARCHING.image, (passes - number) / 5))
    if not refine_positions or number < passes * POSITIONS_FROM:
        return steps
    return replace(
        steps, positions=POSITION_STEP, searches_positions=number % SEARCH_POSITIONS_EVERY == 0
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
        self._start, self._frames, self._errors = start, frames, list(start.errors)
        arrays = (start.image, start.probe, start.image_velocity, start.probe_velocity)
        self._image, self._probe, *self._velocities = (
            torch.tensor(np.ascontiguousarray(each), device=frames.device) for each in arrays
        )
        self._positions = start.positions.copy()
        self._max_shift = np.floor(np.array(frames.shape) * MAX_SHIFT_FRACTION)
        free = None if known is None else torch.tensor(np.ascontiguousarray(~known)).to(self._image)
        self._unknowns = Unknowns(self._image, self._probe, start.canvas, free, between)

    def estimate(self) -> Estimate:
        tensors = (self._image, self._probe, *self._velocities)
        image, probe, *velocities = (each.cpu().numpy().copy() for each in tensors)
        first, errors = self._start.first_positions, np.array(self._errors)
        return Estimate(image, probe, self._positions.copy(), first, errors, *velocities)

    def modelled(self, rows: Indices) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields batches of (measured, modelled) magnitudes for those frames."""
        batches = self._in_order(rows, self._positions[rows])
        modelled = self._unknowns.magnitudes(batches)
        for batch, magnitudes in zip(batches.slices, modelled, strict=True):
            yield self._frames[rows[batch]], magnitudes

    @torch.inference_mode()
    def run_pass(self, steps: Steps, seed: int, rows: Indices | None = None) -> float:
        """Fits those frames, or all, once each.

        The order depends on the seed and the pass number.
        """
        rows = np.arange(len(self._frames)) if rows is None else rows
        random = np.random.default_rng([seed, len(self._errors)])
        order, size = random.permutation(rows), batching.batch_size(len(rows), self._frames.shape)
        if steps.exact_shifts:
            batches = batching.in_order(order, self._positions[order], size)
        else:
            batches = batching.by_shift(order, self._positions[order], size, random)
        light = np.nan_to_num(brightness(self._probe.cpu().numpy())) + 1e-30
        order, area = batches.rows, float((light / light.max()).sum())
        before = self._image.clone(), self._probe.clone()
        self._image.add_(self._velocities[0], alpha=steps.momentum)
        self._probe.add_(self._velocities[1], alpha=steps.momentum)
        misfits, counts = self._fit(batches, steps, area)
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
        self._fit(self._in_order(rows, self._positions[rows]), Steps(image=0, positions=step))

    def _fit(
        self, batches: Batches, steps: Steps, area: float = 1.0
    ) -> tuple[NDArray[np.float64], float]:
        """Returns each frame's Σ(|Ψ| − √I)² before its update, and the ΣI of all of them."""
        results = self._unknowns.fit(self._frames, batches, steps, area)
        found = results.cpu().numpy().astype(np.float64)
        if steps.positions:
            self._move_positions(batches.rows, found[:, 2:], steps.positions)
        return np.square(found[:, 0]), float(np.square(found[:, 1]).sum())

    def _search_position(self, row: int) -> None:
        offsets = SEARCH_OFFSETS_PX[(np.abs(SEARCH_OFFSETS_PX) <= self._max_shift).all(axis=1)]
        places = np.vstack([self._positions[row], self._start.first_positions[row] + offsets])
        measured = self._frames[np.array([row])]
        valid, batches = validity(measured), self._in_order(np.full(len(places), row), places)
        misfits = [
            torch.linalg.vector_norm(modelled.sub_(measured).mul_(valid), dim=(1, 2))
            for modelled in self._unknowns.magnitudes(batches)
        ]
        self._positions[row] = places[int(torch.cat(misfits).argmin())]

    def _in_order(self, rows: Indices, positions: NDArray[np.float64]) -> Batches:
        return batching.in_order(rows, positions, batching.batch_limit(self._frames.shape))

    def _move_positions(self, rows: Indices, pulls: NDArray[np.float64], step: float) -> None:
        # Damp frames that cover no edge, since they say little about their position.
        stiffness = (pulls[:, 2:] + 0.1 * pulls[:, 2].mean()) / 4 + 1e-30
        moves = np.nan_to_num(step * pulls[:, :2] / stiffness).clip(-MAX_STEP_PX, MAX_STEP_PX)
        has_moved = (self._positions != self._start.first_positions).any(axis=1)
        is_pulled = np.hypot(*moves.T) > MIN_MOVE_PX * step
        is_free = has_moved[rows] | is_pulled | (has_moved.mean() > MOVED_FRACTION)
        self._place(rows, self._positions[rows] + moves * is_free[:, np.newaxis])

    def _place(self, rows: Indices, positions: NDArray[np.float64]) -> None:
        first = self._start.first_positions[rows]
        self._positions[rows] = positions.clip(first - self._max_shift, first + self._max_shift)
