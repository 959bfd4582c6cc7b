"""Short trial reconstructions of a small part of a scan, to find its probe and orientation."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.diffraction import Frames, Indices, filled
from longhaul.models.ptychonn.misfit import held_out, misfit
from longhaul.models.ptychonn.orientations import AS_STATED, Orientation, oriented
from longhaul.models.ptychonn.probes import Probe, defocused, from_far_field, refocused
from longhaul.models.resumable_batches import Arrays, Remembered

SAMPLED_FRAMES, READ_AT_ONCE = 256, 8
TRIAL_FRAMES = 80
BRIEF_PASSES, FULL_PASSES = 2, 5
TRIAL_STEPS = pie.Steps(probe=0.5)
# Widths of a defocused probe, as fractions of a frame's side. Each is tried on both sides of focus.
WIDTHS = (0.1, 0.2, 0.3, 0.42, 0.56, 0.72, 0.92)
NEARBY = (0.85, 1.0, 1.15)
# Factors by which a known probe's defocus may have drifted.
DRIFTS = (0.8, 0.9, 1.1, 1.25)
REFOCUS_STEPS = 0.07 * np.arange(1, 7)
PROBE_PASSES, BETTER_FACTOR = 3, 0.9


@dataclass(frozen=True)
class Trial:
    misfit: float
    probe: Probe


def mean_frame(frames: Frames) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Returns the mean counts, and which pixels were ever valid. Others take the nearest value."""
    totals, seen = np.zeros(frames.shape), np.zeros(frames.shape)
    for rows in _sample_of(frames):
        magnitudes = frames[rows].cpu().numpy()
        totals += np.square(magnitudes.clip(min=0)).sum(axis=0)
        seen += (magnitudes >= 0).sum(axis=0)
    centred = filled(np.fft.fftshift(totals / seen.clip(min=1)), np.fft.fftshift(seen == 0))
    return np.fft.ifftshift(centred), seen > 0


def _sample_of(frames: Frames) -> list[Indices]:
    """Returns batches of random frames. A fixed stride could alias with the scan's lines."""
    rows = np.sort(np.random.default_rng(len(frames)).permutation(len(frames))[:SAMPLED_FRAMES])
    return np.array_split(rows, -(-len(rows) // READ_AT_ONCE))


@dataclass(frozen=True)
class Search:
    frames: Frames  # neighbouring frames, which overlap as in the whole scan
    rows: Indices  # their indices in the scan
    positions: NDArray[np.float64]
    mean: NDArray[np.float64]  # the whole scan's mean frame
    valid: NDArray[np.bool_]
    between: Callable[[], None]
    remembered: Remembered
    # The initial object and its canvas, or None for a transparent object.
    image: tuple[NDArray[Any], Canvas] | None = None

    @classmethod
    def of(
        cls,
        frames: Frames,
        positions: NDArray[np.float64],
        between: Callable[[], None],
        remembered: Remembered,
    ) -> Self:
        """Selects frames around the most central of the high-contrast frames."""
        (mean, valid), batches, contrasts = mean_frame(frames), _sample_of(frames), []
        for rows in batches:
            magnitudes = frames[rows].cpu().numpy()
            deviation = (magnitudes - np.sqrt(mean)) * (magnitudes >= 0)
            contrasts += np.square(deviation).sum(axis=(1, 2)).tolist()
        high_contrast = positions[np.concatenate(batches)[contrasts >= np.median(contrasts)]]
        centre = high_contrast[np.hypot(*(high_contrast - np.median(positions, axis=0)).T).argmin()]
        rows = np.sort(np.argsort(np.hypot(*(positions - centre).T), kind="stable")[:TRIAL_FRAMES])
        near = frames.only(rows).in_memory()
        return cls(near, rows, positions[rows], mean, valid, between, remembered)

    def at(self, positions: NDArray[np.float64]) -> Self:
        """Returns a copy with these positions, given for the whole scan."""
        return replace(self, positions=positions[self.rows])

    def starting_from(self, image: NDArray[Any], source_canvas: Canvas) -> Self:
        canvas = pie.canvas_for(self.positions, self.frames.shape)
        return replace(self, image=(canvas.take(image, source_canvas, np.nan), canvas))

    def magnified(self, scale: float) -> Self:
        """Scales both the positions and the initial object."""
        assert self.image
        (image, source_canvas), positions = self.image, scale * self.positions
        canvas = pie.canvas_for(positions, self.frames.shape)
        offset = np.divide(canvas.origin, scale) - source_canvas.origin
        image = filled(image, ~np.isfinite(image))
        image = ndimage.affine_transform(
            image, np.eye(2) / scale, offset, canvas.shape, mode="nearest"
        )
        return replace(self, positions=positions, image=(image, canvas))

    def with_probe(self, probe: Probe, orientation: Orientation = AS_STATED) -> Trial:
        return self._cached(
            lambda: self._run_trial(probe, orientation), "probe", probe, orientation
        )

    def refocused(self, probe: Probe, orientation: Orientation) -> Probe:
        """Moves the probe along the beam for as long as its trials improve."""
        best = self.with_probe(probe, orientation).misfit
        for factors in (1 + REFOCUS_STEPS, 1 - REFOCUS_STEPS):
            found = None
            for other in refocused(probe, factors):
                if (trial := self.with_probe(other, orientation).misfit) >= BETTER_FACTOR * best:
                    break
                found, best = other, trial
            if found is not None:
                return found
        return probe

    def without_probe(self, orientation: Orientation = AS_STATED) -> Trial:
        """Estimates a probe.

        The mean frame gives its far-field amplitude; the search is over defocus.
        """

        def search() -> Trial:
            focus = from_far_field(np.sqrt(self.mean))
            widths = np.outer(WIDTHS, (1, -1)).ravel() * min(self.frames.shape)
            brief = (
                self._run_trial(defocused(focus, px), orientation, BRIEF_PASSES) for px in widths
            )
            best = widths[np.argmin([trial.misfit for trial in brief])]
            trials = (
                self._run_trial(defocused(focus, best * near), orientation) for near in NEARBY
            )
            return min(trials, key=lambda trial: trial.misfit)

        return self._cached(search, "focus", orientation)

    def fitted_to_image(self, probes: Sequence[Probe]) -> Probe:
        """Returns the probe that best fits the fixed image, allowing for drift and matching the
        flux."""

        def best_of(probes: Sequence[Probe], passes: int = 0) -> Trial:
            trials = []
            for probe in probes:
                solver = self._solver(probe, AS_STATED)
                for _ in range(passes):
                    solver.run_pass(replace(TRIAL_STEPS, image=0), 0)
                solver.match_flux()
                trials.append(self._scored(solver))
            return min(trials, key=lambda trial: trial.misfit)

        def search() -> Trial:
            given = best_of(probes)
            drifted = best_of([given.probe, *refocused(given.probe, DRIFTS)])
            fitted = best_of([drifted.probe], PROBE_PASSES)
            return fitted if fitted.misfit < BETTER_FACTOR * given.misfit else given

        return self._cached(search, "image", *probes).probe

    def cross_validated(self, probe: Probe) -> NDArray[np.float64]:
        """Returns a trial's misfit on the frames that it fitted, and on held-out frames."""
        solver, (fitted, validation) = self._solver(probe, AS_STATED), held_out(self.positions)
        for number in range(FULL_PASSES):
            solver.run_pass(TRIAL_STEPS if number else pie.STARTING, 0, fitted)
        return np.array([misfit(solver.modelled(rows)) for rows in (fitted, validation)])

    def _run_trial(
        self, probe: Probe, orientation: Orientation, passes: int = FULL_PASSES
    ) -> Trial:
        solver = self._solver(probe, orientation)
        for number in range(passes):
            solver.run_pass(TRIAL_STEPS if number else pie.STARTING, 0)
        return self._scored(solver)

    def _solver(self, probe: Probe, orientation: Orientation) -> pie.Solver:
        start = pie.Estimate.clear(oriented(self.positions, orientation), probe)
        start = start.with_object(*self.image) if self.image else start
        return pie.Solver(start.with_counts(self.mean.sum()), self.frames, self.between)

    def _scored(self, solver: pie.Solver) -> Trial:
        return Trial(misfit(solver.modelled(np.arange(len(self.frames)))), solver.estimate().probe)

    def _cached(self, search: Callable[[], Trial], *given: Any) -> Trial:
        """Caches a trial on disk, so that a stop or a kill costs at most one trial."""

        def arrays() -> Arrays:
            return {name: np.asarray(value) for name, value in vars(search()).items()}

        parts = (self.positions, self.frames.shape, self.image[0] if self.image else 0, *given)
        name = hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in parts)).hexdigest()
        kept = self.remembered(f"trial-{name[:16]}", arrays)
        return Trial(float(kept["misfit"]), kept["probe"])
