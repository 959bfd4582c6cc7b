"""Reconstructs a scan to cut training labels from, and checks that the result is good enough."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn import cdtools_engine, diagnosis, pie
from longhaul.models.ptychonn.ambiguities import normalised
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.diffraction import Frames, Indices, is_in_corners
from longhaul.models.ptychonn.misfit import MIN_FRAMES, held_out, misfit
from longhaul.models.ptychonn.orientations import (
    AS_STATED,
    ORIENTATIONS,
    REVERSED,
    UP_TO_REVERSAL,
    Orientation,
    format_orientation,
    oriented,
)
from longhaul.models.ptychonn.probes import Probe, orthogonal, with_modes
from longhaul.models.ptychonn.reconstruction import Reconstruction
from longhaul.models.ptychonn.search import Search
from longhaul.models.ptychonn.steps import Reconstruct
from longhaul.prepare.step import UnfitError

log = logging.getLogger(__name__)

MAX_MISFIT = 0.4
# The held-out validation frames are included in these final passes.
LAST_PASSES = 2
# Above these trial misfits, a given probe is refocused, and then replaced.
REFOCUS_FROM, REPLACE_FROM = 0.1, 0.5


@dataclass(frozen=True)
class LabellingResult:
    found: Reconstruction
    misfit: float
    problem: str | None  # why it cannot be used for labels


@dataclass(frozen=True)
class Labelling:
    step: Reconstruct
    frames: Frames
    numbers: Indices  # their indices in the whole scan
    stated: NDArray[np.float64]  # their positions
    search: Search
    probe: Probe | None
    image: tuple[NDArray[Any], Canvas] | None  # a user-supplied object, NaN outside it

    @property
    def validated_after(self) -> int:
        return max(self.step.passes - LAST_PASSES, 1)

    def first_estimate(self) -> pie.Estimate:
        orientation, probe = self._start
        probe = with_modes(probe, self.step.modes or len(probe))
        start = pie.Estimate.clear(oriented(self.stated, orientation), probe)
        return (start.with_object(*self.image) if self.image else start).with_counts(self._counts)

    def passes(self, start: pie.Estimate) -> Iterator[pie.Estimate]:
        """Yields the estimate after each remaining pass before validation.

        Each can be resumed from.
        """
        fitted, validation = held_out(self.stated)
        if self.step.engine == "cdtools":
            yield self._by_cdtools(start, fitted, validation)
            return
        solver = self._solver(start)
        for number in range(len(start.errors), self.validated_after):
            solver.run_pass(steps := self._steps(number), self.step.seed, fitted)
            if steps.positions and len(fitted) < len(self.frames):
                solver.locate(validation, steps.positions)
            yield solver.estimate()

    def finish(self, estimate: pie.Estimate) -> LabellingResult:
        solver = self._solver(estimate)
        score = misfit(solver.modelled(held_out(self.stated)[1]))
        # With too few frames to hold any out, the misfit proves nothing.
        score = score if self.image or len(self.frames) >= MIN_FRAMES else max(score, 1.0)
        for number in range(len(estimate.errors), self.step.passes):
            solver.run_pass(self._steps(number), self.step.seed)
        estimate = solver.estimate()
        return LabellingResult(self._finished(estimate), score, self._problem(estimate, score))

    @property
    def _counts(self) -> float:
        return float(self.search.mean.sum())

    @cached_property
    def _start(self) -> tuple[Orientation, Probe]:
        search, probe = self.search, self.probe
        if is_in_corners(search.mean):
            raise UnfitError(
                "the beam is in the frames' corners, and must be in their centre. Add an fftshift "
                "step before this one, or remove the one that is there"
            )
        if self.image:
            search = search.starting_from(*self.image)
            return AS_STATED, search.without_probe().probe if probe is None else probe
        if probe is None:
            return AS_STATED, self._found_probe()
        misfits = {each: search.with_probe(probe, each).misfit for each in ORIENTATIONS}
        orientation, *others = leaders = diagnosis.best_orientations(misfits)
        if others or orientation == REVERSED:
            raise UnfitError(diagnosis.axes_problem(leaders, has_probe=True))
        best = misfits[orientation]
        if best > REPLACE_FROM and search.without_probe(orientation).misfit < 0.6 * best:
            log.warning("The given probe does not fit the frames, so one is found from them.")
            return AS_STATED, self._found_probe()
        if orientation != AS_STATED:
            log.warning(
                "The frames fit the positions only as %s, so those are taken.",
                format_orientation(orientation),
            )
        if best > REFOCUS_FROM:
            probe = search.refocused(probe, orientation)
        return orientation, probe

    def _found_probe(self) -> Probe:
        trials = {each: self.search.without_probe(each) for each in UP_TO_REVERSAL}
        leaders = diagnosis.best_orientations(
            {each: trial.misfit for each, trial in trials.items()}
        )
        if leaders != [AS_STATED]:
            raise UnfitError(diagnosis.axes_problem(leaders, has_probe=False))
        return trials[AS_STATED].probe

    def _steps(self, number: int) -> pie.Steps:
        moves = self.step.refine_positions and not self.image
        return pie.scheduled(number, self.step.passes, refine_positions=moves)

    def _solver(self, start: pie.Estimate) -> pie.Solver:
        known = np.isfinite(start.canvas.take(*self.image, np.nan)) if self.image else None
        return pie.Solver(start, self.frames, self.search.between, known)

    def _by_cdtools(
        self, start: pie.Estimate, fitted: Indices, validation: Indices
    ) -> pie.Estimate:
        magnitudes = np.fft.fftshift(self.frames[fitted].cpu().numpy(), axes=(1, 2))
        positions, step = start.positions.copy(), self.step
        image, probe, positions[fitted] = cdtools_engine.solve(
            np.square(magnitudes.clip(min=0)),
            magnitudes >= 0,
            start.positions[fitted],
            start.probe,
            passes=step.passes,
            seed=step.seed,
            refine_positions=step.refine_positions,
            device=self.frames.device,
            between_passes=self.search.between,
        )
        canvas = Canvas.around(start.positions[fitted], self.frames.shape)
        solver = self._solver(
            replace(start.with_object(image, canvas), probe=probe, positions=positions)
        )
        for _ in range(5 * step.refine_positions):
            solver.locate(validation, pie.POSITION_STEP)
        errors = np.full(step.passes, np.nan)
        errors[-1] = solver.run_pass(pie.Steps(image=0), step.seed)
        return replace(solver.estimate(), errors=errors)

    def _finished(self, estimate: pie.Estimate) -> Reconstruction:
        orientation, first_probe = self._start
        both = np.concatenate([estimate.positions, estimate.first_positions])
        canvas = Canvas.around(both, self.frames.shape)
        found = Reconstruction(
            np.nan_to_num(canvas.take(estimate.image, estimate.canvas)),
            canvas,
            orthogonal(np.nan_to_num(estimate.probe)),
            self.numbers,
            estimate.positions,
            orientation,
            np.fft.fftshift(self.search.valid),
            estimate.errors,
        )
        is_given = self.probe is not None
        return found if self.image else normalised(found, first_probe, is_given=is_given)

    def _problem(self, estimate: pie.Estimate, score: float) -> str | None:
        limit = self.step.max_misfit or MAX_MISFIT
        cause = None
        # A user who raised the limit has already inspected the image.
        if not self.image and (score > limit or limit <= MAX_MISFIT):
            cause = diagnosis.scale_problem(self.search, estimate, score)
        if score <= limit:
            return cause
        if len(self.frames) < MIN_FRAMES and not self.image:
            return f"it has {len(self.frames)} frames, and it takes {MIN_FRAMES} frames to check"
        causes = diagnosis.CAUSES + "; labels of another scan or convention" * bool(self.image)
        return (
            f"the {'labels do' if self.image else 'reconstruction does'} not explain the frames: "
            f"the misfit is {score:.2f}, and the limit is {limit:g}. "
            + (f"Likely cause: {cause}" if cause else f"Likely causes: {causes}")
        )
