"""Iterative passes from the network's picture, for as long as frames that they do not use gain."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.diffraction import Indices
from longhaul.models.ptychonn.fit import misfit, signal_to_noise
from longhaul.models.sweeps import Sweeps

MOST_PASSES = 40
FIRST_STEPS = pie.Steps(image=0.7, regularisation=0.5)
LATER_STEPS = replace(FIRST_STEPS, probe=0.2, positions=pie.POSITION_STEP, momentum=0.7)
LEAST_STEP_SHARE = 0.08
# A misfit is better if it is this share of another, less this much. Refining ends when so many
# passes have brought no such gain.
BETTER_FACTOR, BETTER_MARGIN = 0.95, 0.002
PATIENCE = 5
# Slow changes of phase go on improving while the misfit hardly moves, so a later pass wins a tie.
TIE_FACTOR, TIE_MARGIN = 1.03, 0.001
# And refining goes on while a pass moves them by this much.
SLOW_CHANGE_RAD = 0.008


def refined(
    start: pie.Estimate,
    solver_of: Callable[[pie.Estimate], pie.Solver],
    fitted: Indices,
    judges: Indices,
    sweeps: Sweeps,
) -> pie.Estimate:
    """The best pass's estimate. Its `errors` are the judges' misfits, up to that pass."""
    state, misfits, changes = _arrays_of(start), np.full(MOST_PASSES, np.inf), np.zeros(MOST_PASSES)
    best = {f"best_{name}": values.copy() for name, values in state.items()}
    # At a low dose, long steps and momentum would carry noise into the slow changes of phase.
    share = min(signal_to_noise(solver_of(start).modelled(judges)), 1.0)
    first = replace(FIRST_STEPS, image=FIRST_STEPS.image * max(share, LEAST_STEP_SHARE))
    later = replace(LATER_STEPS, image=first.image, momentum=share * LATER_STEPS.momentum)

    def run_pass(numbers: slice) -> None:
        number = numbers.start
        if _has_settled(misfits[:number], changes[:number]):
            return
        solver = solver_of(replace(start, errors=np.zeros(number), **state))
        reseats = number % pie.RESEAT_EVERY == pie.RESEAT_EVERY - 1
        steps = replace(later, reseats=reseats) if number else first
        solver.run_pass(steps, 0, fitted)
        if steps.positions:
            solver.locate(judges, steps.positions)
        after = solver.estimate()
        misfits[number], changes[number] = misfit(solver.modelled(judges)), _slow_change(after)
        for name, values in _arrays_of(after).items():
            state[name][...] = values
            if _best_of(misfits) == number:
                best[f"best_{name}"][...] = values

    totals = state | best | {"misfits": misfits, "changes": changes}
    sweeps.accumulate("refinement", MOST_PASSES, 1, totals, run_pass, "passes")
    kept = {name: best[f"best_{name}"] for name in state}
    return replace(start, errors=misfits[: _best_of(misfits) + 1], **kept)


def is_better(new: float, old: float) -> bool:
    return new < BETTER_FACTOR * old - BETTER_MARGIN


def _arrays_of(estimate: pie.Estimate) -> dict[str, Any]:
    names = ("image", "probe", "positions", "image_velocity", "probe_velocity")
    return {name: getattr(estimate, name).copy() for name in names}


def _slow_change(estimate: pie.Estimate) -> float:
    """Of the phase in the last pass, as a root mean square, less a plane."""
    frame, before = estimate.probe.shape[1:], estimate.image - estimate.image_velocity
    turns, cell = np.nan_to_num(np.angle(estimate.image * before.conj())), max(min(frame) // 4, 1)
    smooth = ndimage.uniform_filter(turns, cell)[::cell, ::cell]
    scanned = estimate.canvas.covered(estimate.positions, (2 * cell, 2 * cell))[::cell, ::cell]
    places = np.column_stack([np.argwhere(scanned), np.ones(scanned.sum())])
    rest = smooth[scanned] - places @ np.linalg.lstsq(places, smooth[scanned], rcond=None)[0]
    return float(np.sqrt(np.mean(rest**2)))


def _best_of(misfits: NDArray[np.float64]) -> int:
    return int(np.flatnonzero(misfits <= TIE_FACTOR * misfits.min() + TIE_MARGIN)[-1])


def _has_settled(misfits: NDArray[np.float64], changes: NDArray[np.float64]) -> bool:
    before, lately = misfits[:-PATIENCE], misfits[-PATIENCE:]
    if not len(before) or is_better(lately.min(), before.min()):
        return False
    return bool(_best_of(misfits) < len(before) or changes[-1] < SLOW_CHANGE_RAD)
