"""Holding the network's picture to the scan's own frames, and refining it by them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from longhaul.models.ptychonn import diagnosis, pie
from longhaul.models.ptychonn.ambiguities import in_terms_of, levelled
from longhaul.models.ptychonn.angles import is_concentrated
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.diffraction import Frames
from longhaul.models.ptychonn.fit import held_out, misfit, signal_to_noise
from longhaul.models.ptychonn.orientations import (
    AS_STATED,
    ORIENTATIONS,
    UP_TO_REVERSAL,
    Orientation,
)
from longhaul.models.ptychonn.probes import Probe, likeness
from longhaul.models.ptychonn.search import Search
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.ptychonn.stitching import Picture
from longhaul.models.sweeps import Sweeps

MAX_MISFIT = 0.5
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
SURE_MISFIT = 0.2
OPPOSITE_CORRELATION = -0.2
# A picture is too faint if this many times its phase leaves this share of its misfit.
FAINT_BY, FAINT_FACTOR = 1.5, 0.75


@dataclass(frozen=True)
class Refinement:
    picture: Picture
    misfit: float
    passes: int
    estimate: pie.Estimate


@dataclass(frozen=True)
class Check:
    """The frames that judge both pictures have no part in the refinement."""

    settings: ScanInference
    frames: Frames  # those that are not blank
    positions: NDArray[np.float64]
    picture: Picture  # the network's
    canvas: Canvas
    learnt: NDArray[np.bool_]  # the pixels under frames that trained
    probes: list[Probe]  # from training. With none, one is found from the frames
    search: Search
    sweeps: Sweeps

    @cached_property
    def misfit(self) -> float:
        """Of the network's picture."""
        return self._judged(self._solver(self._start))

    @property
    def judges(self) -> int:
        return len(self._rows[1])

    @cached_property
    def refinement(self) -> Refinement | None:
        """The best of a few passes. A scan that can spare no frames to judge them gets none."""
        if not self.settings.refine or self.judges == len(self.frames):
            return None
        state, misfits = _arrays_of(self._start), np.full(MOST_PASSES, np.inf)
        changes = np.zeros(MOST_PASSES)
        # At a low dose, long steps and momentum would carry noise into the slow changes of phase.
        share = min(signal_to_noise(self._solver(self._start).modelled(self._rows[1])), 1.0)
        first = replace(FIRST_STEPS, image=FIRST_STEPS.image * max(share, LEAST_STEP_SHARE))
        later = replace(LATER_STEPS, image=first.image, momentum=share * LATER_STEPS.momentum)
        best = {f"best_{name}": values.copy() for name, values in state.items()}

        def run_pass(numbers: slice) -> None:
            number = numbers.start
            if _has_settled(misfits[:number], changes[:number]):
                return
            solver = self._solver(replace(self._start, errors=np.zeros(number), **state))
            reseats = number % pie.RESEAT_EVERY == pie.RESEAT_EVERY - 1
            steps = replace(later, reseats=reseats) if number else first
            solver.run_pass(steps, 0, self._rows[0])
            if steps.positions:
                solver.locate(self._rows[1], steps.positions)
            misfits[number] = self._judged(solver)
            changes[number] = self._slow_change(after := solver.estimate())
            for name, values in _arrays_of(after).items():
                state[name][...] = values
                if _best_of(misfits) == number:
                    best[f"best_{name}"][...] = values

        totals = state | best | {"misfits": misfits, "changes": changes}
        self.sweeps.accumulate("refinement", MOST_PASSES, 1, totals, run_pass, "passes")
        estimate = replace(self._start, **{name: best[f"best_{name}"] for name in state})
        known, image = self.picture.known, self.canvas.take(estimate.image, estimate.canvas)
        image = self._with_a_ramp(image, estimate.probe)
        picture = Picture.of(np.nan_to_num(image), known)
        number = _best_of(misfits)
        return Refinement(picture, float(misfits[number]), number + 1, estimate)

    @property
    def kept(self) -> Refinement | None:
        """The refinement, if it is the better picture."""
        found = self.refinement
        return found if found and _is_better(found.misfit, self.misfit) else None

    def fault(self, *, is_new: bool) -> str | None:
        """Why neither picture is to be trusted. A scan that is new has had no check before."""
        limit, kept = self.settings.max_misfit or MAX_MISFIT, self.kept
        best = kept.misfit if kept else self.misfit
        if best <= limit and limit > MAX_MISFIT:
            # Whoever has raised the limit has looked at the picture.
            return None
        if best <= limit and kept and self.misfit > limit and self._is_opposite(kept.picture):
            return (
                "the frames show the opposite phase to the network's. The sample lay on the other "
                "side of focus than in training, or the labels follow another convention"
            )
        if best <= limit and not kept and is_new and self._is_too_faint():
            return (
                "the frames show a far stronger phase than the picture does, so the model has not "
                "learnt such a sample. Train it on one"
                + ", or set infer.refine"
                * (not self.settings.refine)
            )
        # Refining can explain half of the frames' variation with the wrong axes and a bent probe.
        if best <= limit and is_new and self.misfit > SURE_MISFIT and self._fault_of_the_axes:
            return self._fault_of_the_axes
        if best <= limit:
            estimate = kept.estimate if kept else self._start
            return diagnosis.about_scale(self.search, estimate, best) if is_new else None
        refined = f" ({self.refinement.misfit:.2f} refined)" if self.refinement else ""
        return (
            f"the picture does not explain the frames: the misfit is {self.misfit:.2f}{refined}, "
            f"and the limit is {limit:g}. {self._cause()}"
        )

    @cached_property
    def _rows(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return held_out(self.positions)

    @cached_property
    def _start(self) -> pie.Estimate:
        search = self.search.starting_from(self.picture.image, self.canvas)
        probe = search.fitted_to_image(self.probes or [search.without_probe().probe])
        return pie.Estimate.clear(self.positions, probe).showing(self.picture.image, self.canvas)

    def _solver(self, start: pie.Estimate) -> pie.Solver:
        return pie.Solver(start, self.frames, self.search.between)

    def _judged(self, solver: pie.Solver) -> float:
        return misfit(solver.modelled(self._rows[1]))

    def _with_a_ramp(self, image: NDArray[Any], probe: Probe) -> NDArray[Any]:
        """The network's, where that is sure; else none, or with many radians, the probe's."""
        first, known = self.picture.image, self.picture.known
        if self.learnt.any():
            return in_terms_of(image, first, self.learnt & known, None)
        flat = np.full(
            image.shape, np.abs(first[known]).mean() * np.exp(1j * np.angle(first[known].sum()))
        )
        if is_concentrated(levelled(image, known)):
            return in_terms_of(image, first if self.misfit < SURE_MISFIT else flat, known, None)
        earlier = max(self.probes or [self._start.probe], key=lambda each: likeness(each, probe))
        return in_terms_of(image, first, known, (probe, earlier))

    def _slow_change(self, estimate: pie.Estimate) -> float:
        """Of the phase in the last pass, as a root mean square, less a plane."""
        before = estimate.image - estimate.image_velocity
        turns = self.canvas.take(np.angle(estimate.image * before.conj()), estimate.canvas)
        cell = max(min(self.frames.shape) // 4, 1)
        smooth = ndimage.uniform_filter(np.nan_to_num(turns), cell)[::cell, ::cell]
        known = self.picture.known[::cell, ::cell]
        places = np.column_stack([np.argwhere(known), np.ones(known.sum())])
        rest = smooth[known] - places @ np.linalg.lstsq(places, smooth[known], rcond=None)[0]
        return float(np.linalg.norm(rest) / np.sqrt(max(len(rest), 1)))

    def _is_too_faint(self) -> bool:
        """A picture with half of the phase leaves only a quarter unexplained."""
        stronger = replace(self.picture, phase=FAINT_BY * self.picture.phase)
        found = self._judged(self._solver(self._start.showing(stronger.image, self.canvas)))
        return found < FAINT_FACTOR * self.misfit

    def _is_opposite(self, other: Picture) -> bool:
        known = self.picture.known
        ours, theirs = (x.phase[known] - x.phase[known].mean() for x in (other, self.picture))
        lengths = np.linalg.norm(ours) * np.linalg.norm(theirs)
        return bool(ours @ theirs < OPPOSITE_CORRELATION * lengths)

    @cached_property
    def _trials(self) -> dict[Orientation, float]:
        """The misfit that each orientation comes to, from a clear object."""
        if not self.probes:
            return {each: self.search.without_probe(each).misfit for each in UP_TO_REVERSAL}
        return {
            each: min(self.search.with_probe(probe, each).misfit for probe in self.probes)
            for each in ORIENTATIONS
        }

    @property
    def _fault_of_the_axes(self) -> str | None:
        leaders, has_probe = diagnosis.leaders(self._trials), bool(self.probes)
        return (
            None if leaders == [AS_STATED] else diagnosis.about_axes(leaders, has_probe=has_probe)
        )

    def _cause(self) -> str:
        if self._fault_of_the_axes:
            return f"Cause: {self._fault_of_the_axes}"
        if self._trials[AS_STATED] < MAX_MISFIT / 2:
            return (
                "The probe and the positions fit, so the model has not learnt such a sample, or "
                "so few counts. Train it for longer, or on more"
                + ", or set infer.refine"
                * (not self.settings.refine)
            )
        return f"Likely causes: {diagnosis.CAUSES}"


def _arrays_of(estimate: pie.Estimate) -> dict[str, Any]:
    names = ("image", "probe", "positions", "image_velocity", "probe_velocity")
    return {name: getattr(estimate, name).copy() for name in names}


def _best_of(misfits: NDArray[np.float64]) -> int:
    return int(np.flatnonzero(misfits <= TIE_FACTOR * misfits.min() + TIE_MARGIN)[-1])


def _is_better(new: float, old: float) -> bool:
    return new < BETTER_FACTOR * old - BETTER_MARGIN


def _has_settled(misfits: NDArray[np.float64], changes: NDArray[np.float64]) -> bool:
    before, lately = misfits[:-PATIENCE], misfits[-PATIENCE:]
    if not len(before) or _is_better(lately.min(), before.min()):
        return False
    return bool(_best_of(misfits) < len(before) or changes[-1] < SLOW_CHANGE_RAD)
