"""Refines the network's image with rPIE passes, stopping early on held-out frames."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.diffraction import Indices
from longhaul.models.ptychonn.misfit import misfit, signal_to_noise
from longhaul.models.resumable_batches import ResumableBatches

MAX_PASSES = 40
FIRST_STEPS = pie.Steps(image=0.7, regularisation=0.5)
LATER_STEPS = replace(FIRST_STEPS, probe=0.2, positions=pie.POSITION_STEP, momentum=0.7)
MIN_STEP_SCALE = 0.08
# A misfit improves on another if it is below this factor of it, less this margin. Refinement stops
# after PATIENCE passes without such an improvement.
BETTER_FACTOR, BETTER_MARGIN = 0.95, 0.002
PATIENCE = 5
# Low-frequency phase keeps improving while the misfit barely moves, so a later pass wins a tie.
TIE_FACTOR, TIE_MARGIN = 1.03, 0.001
# Refinement also continues while a pass changes the low-frequency phase by this much.
SLOW_CHANGE_RAD = 0.008


def refined(
    start: pie.Estimate,
    solver_of: Callable[[pie.Estimate], pie.Solver],
    fitted: Indices,
    validation: Indices,
    batches: ResumableBatches,
) -> pie.Estimate:
    """Returns the best pass's estimate. Its `errors` are the validation misfits up to that pass."""
    state, misfits, changes = _arrays_of(start), np.full(MAX_PASSES, np.inf), np.zeros(MAX_PASSES)
    best = {f"best_{name}": values.copy() for name, values in state.items()}
    # At low dose, large steps and momentum would put noise into the low-frequency phase.
    step_scale = min(signal_to_noise(solver_of(start).modelled(validation)), 1.0)
    first = replace(FIRST_STEPS, image=FIRST_STEPS.image * max(step_scale, MIN_STEP_SCALE))
    later = replace(LATER_STEPS, image=first.image, momentum=step_scale * LATER_STEPS.momentum)

    def run_pass(numbers: slice) -> None:
        number = numbers.start
        if _has_converged(misfits[:number], changes[:number]):
            return
        solver = solver_of(replace(start, errors=np.zeros(number), **state))
        searches_positions = number % pie.SEARCH_POSITIONS_EVERY == pie.SEARCH_POSITIONS_EVERY - 1
        steps = replace(later, searches_positions=searches_positions) if number else first
        solver.run_pass(steps, 0, fitted)
        if steps.positions:
            solver.locate(validation, steps.positions)
        after = solver.estimate()
        misfits[number], changes[number] = misfit(solver.modelled(validation)), _slow_change(after)
        for name, values in _arrays_of(after).items():
            state[name][...] = values
            if _best_of(misfits) == number:
                best[f"best_{name}"][...] = values

    totals = state | best | {"misfits": misfits, "changes": changes}
    batches.accumulate("refinement", MAX_PASSES, 1, totals, run_pass, "passes")
    kept = {name: best[f"best_{name}"] for name in state}
    return replace(start, errors=misfits[: _best_of(misfits) + 1], **kept)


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


def _has_converged(misfits: NDArray[np.float64], changes: NDArray[np.float64]) -> bool:
    before, recent = misfits[:-PATIENCE], misfits[-PATIENCE:]
    if not len(before) or is_better(recent.min(), before.min()):
        return False
    return bool(_best_of(misfits) < len(before) or changes[-1] < SLOW_CHANGE_RAD)
