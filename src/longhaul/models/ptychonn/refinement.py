"""Refines the network's image with rPIE passes: first with held-out frames, then with all."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.diffraction import Indices
from longhaul.models.ptychonn.misfit import misfit
from longhaul.models.resumable_batches import ResumableBatches

MIN_PASSES, MIN_PASSES_FROM_POOR_START, MAX_PASSES = 5, 20, 40
STEPS = pie.Steps(image=0.7, probe=0.2, regularisation=0.5, momentum=0.9)
MIN_IMAGE_STEP = 0.08
# At a signal-to-noise ratio of 1: the image's step, the variance of the Gaussian blur after each
# pass for a step of 1, and the width of a last blur. The blur acts as a smoothness prior.
NOISY_STEP, SMOOTHING_PX2, LAST_BLUR_PX = 0.5, 0.6, 0.3
# The signal-to-noise ratio at which the momentum and the probe's step are halved.
HALVING_SNR = 0.3
# A misfit improves on another if it is below this factor of it, less this margin. Validation ends
# after PATIENCE passes without such an improvement.
BETTER_FACTOR, BETTER_MARGIN = 0.95, 0.002
PATIENCE = 4
TIE_FACTOR, TIE_MARGIN = 1.03, 0.001
# The misfit barely sees the low-frequency phase, so passes go on while they change it by this much.
# Noise alone changes it by about the second figure, at a signal-to-noise ratio of 1.
SLOW_CHANGE_RAD, NOISY_CHANGE_RAD = 0.002, 0.006
MIN_FINAL_PASSES = 3


@dataclass(frozen=True)
class Schedule:
    """Steps and smoothing that suit the frames' signal-to-noise ratio."""

    snr: float
    is_start_poor: bool = False  # if so, its low frequencies are not worth keeping

    def steps(self, number: int) -> pie.Steps:
        image = min(max(NOISY_STEP * self.snr**0.5, MIN_IMAGE_STEP), STEPS.image)
        if not number:
            return pie.Steps(image=image, regularisation=STEPS.regularisation)
        damping, positions = self.snr / (self.snr + HALVING_SNR), pie.POSITION_STEP * (self.snr > 1)
        every = pie.SEARCH_POSITIONS_EVERY
        return replace(
            STEPS,
            image=image,
            probe=damping * STEPS.probe,
            positions=positions,
            momentum=damping * min((number + 1) / (number + 3), STEPS.momentum),
            searches_positions=bool(positions) and number % every == every - 1,
        )

    @property
    def passes(self) -> int:
        """At most. In a dim scan, more would replace the network's low frequencies with noise."""
        least = MIN_PASSES_FROM_POOR_START if self.is_start_poor else MIN_PASSES
        return max(round(MAX_PASSES * min(self.snr, 1)), least)

    @property
    def settled_rad(self) -> float:
        # Below a ratio of 1 the steps shorten, and so a poor start changes slowly.
        if self.is_start_poor and self.snr < 1:
            return SLOW_CHANGE_RAD
        return max(SLOW_CHANGE_RAD, NOISY_CHANGE_RAD / math.sqrt(self.snr))

    def smoothed(self, estimate: pie.Estimate) -> pie.Estimate:
        image = ndimage.gaussian_filter(
            estimate.image, (SMOOTHING_PX2 * self.steps(0).image / self.snr) ** 0.5
        )
        velocity = estimate.image_velocity + image - estimate.image
        return replace(estimate, image=image, image_velocity=velocity)

    def finished(self, estimate: pie.Estimate) -> pie.Estimate:
        image = ndimage.gaussian_filter(estimate.image, LAST_BLUR_PX / self.snr**0.5)
        return replace(estimate, image=image)


SolverOf = Callable[[pie.Estimate], pie.Solver]


def validated(
    start: pie.Estimate,
    solver_of: SolverOf,
    schedule: Schedule,
    rows: tuple[Indices, Indices],
    batches: ResumableBatches,
) -> pie.Estimate:
    """Fits the first `rows` for as long as the misfit of the second improves.

    Returns the best pass's estimate. Its `errors` are those misfits up to that pass.
    """
    (fitted, validation), misfits = rows, np.full(schedule.passes, np.inf)
    state = _arrays_of(start)
    best = {f"best_{name}": values.copy() for name, values in state.items()}

    def run_pass(numbers: slice) -> None:
        number = numbers.start
        if _has_converged(misfits[:number]):
            return
        solver = solver_of(replace(start, errors=np.zeros(number), **state))
        solver.run_pass(steps := schedule.steps(number), 0, fitted)
        if steps.positions:
            solver.locate(validation, steps.positions)
        after = schedule.smoothed(solver.estimate())
        misfits[number] = misfit(solver_of(after).modelled(validation))
        for name, values in _arrays_of(after).items():
            state[name][...] = values
            if _best_of(misfits) == number:
                best[f"best_{name}"][...] = values

    totals = state | best | {"misfits": misfits}
    batches.accumulate("validation", schedule.passes, 1, totals, run_pass, "passes")
    kept = {name: best[f"best_{name}"] for name in state}
    return replace(start, errors=misfits[: _best_of(misfits) + 1], **kept)


def completed(
    start: pie.Estimate, solver_of: SolverOf, schedule: Schedule, batches: ResumableBatches
) -> tuple[pie.Estimate, int]:
    """Goes on with all frames, until the low-frequency phase settles. Returns the passes in all."""
    state, first = _arrays_of(start), len(start.errors)
    changes = np.full(max(schedule.passes - first, MIN_FINAL_PASSES), np.inf)

    def run_pass(numbers: slice) -> None:
        if (changes[MIN_FINAL_PASSES - 1 :] < schedule.settled_rad).any():
            return
        number = first + numbers.start
        solver = solver_of(replace(start, errors=np.zeros(number), **state))
        solver.run_pass(schedule.steps(number), 0)
        after = schedule.smoothed(solver.estimate())
        changes[numbers.start] = _slow_change(after)
        for name, values in _arrays_of(after).items():
            state[name][...] = values

    totals = state | {"changes": changes}
    batches.accumulate("all frames", len(changes), 1, totals, run_pass, "passes")
    return schedule.finished(replace(start, **state)), first + int(np.isfinite(changes).sum())


def is_better(new: float, old: float) -> bool:
    return new < BETTER_FACTOR * old - BETTER_MARGIN


def _arrays_of(estimate: pie.Estimate) -> dict[str, Any]:
    names = ("image", "probe", "positions", "image_velocity", "probe_velocity")
    return {name: getattr(estimate, name).copy() for name in names}


def _slow_change(estimate: pie.Estimate) -> float:
    """Returns the RMS change of the low-frequency phase in the last pass, after removing a
    plane."""
    frame, before = estimate.probe.shape[1:], estimate.image - estimate.image_velocity
    turns, cell = np.nan_to_num(np.angle(estimate.image * before.conj())), max(min(frame) // 4, 1)
    smooth = ndimage.uniform_filter(turns, cell)[::cell, ::cell]
    scanned = estimate.canvas.covered(estimate.positions, (2 * cell, 2 * cell))[::cell, ::cell]
    design = np.column_stack([np.argwhere(scanned), np.ones(scanned.sum())])
    residual = smooth[scanned] - design @ np.linalg.lstsq(design, smooth[scanned], rcond=None)[0]
    return float(np.sqrt(np.mean(residual**2)))


def _best_of(misfits: NDArray[np.float64]) -> int:
    return int(np.flatnonzero(misfits <= TIE_FACTOR * misfits.min() + TIE_MARGIN)[-1])


def _has_converged(misfits: NDArray[np.float64]) -> bool:
    before, recent = misfits[:-PATIENCE], misfits[-PATIENCE:]
    return bool(len(before)) and not is_better(recent.min(), before.min())
