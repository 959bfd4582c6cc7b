"""Short reconstructions of a small part of a scan, which find its probe and its orientation."""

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
from longhaul.models.ptychonn.fit import held_out, misfit
from longhaul.models.ptychonn.orientations import AS_STATED, Orientation, oriented
from longhaul.models.ptychonn.probes import Probe, defocused, from_far_field, refocused
from longhaul.models.sweeps import Arrays, Remembered

SAMPLED_FRAMES, READ_AT_ONCE = 256, 8
TRIAL_FRAMES = 80
BRIEF_PASSES, FULL_PASSES = 2, 5
TRIAL_STEPS = pie.Steps(probe=0.5)
# Of a defocused probe, as shares of a frame's side. Each is tried on both sides of the focus.
WIDTHS = (0.1, 0.2, 0.3, 0.42, 0.56, 0.72, 0.92)
NEARBY = (0.85, 1.0, 1.15)
# How far a known probe's defocus may have drifted, and what a change to it must gain.
DRIFTS = (0.8, 0.9, 1.1, 1.25)
REFOCUS_STEPS = 0.07 * np.arange(1, 7)
PROBE_PASSES, BETTER_FACTOR = 3, 0.9


@dataclass(frozen=True)
class Trial:
    misfit: float
    probe: Probe


def mean_frame(frames: Frames) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """In counts, and which of its pixels were ever valid. The others take their neighbours'."""
    totals, seen = np.zeros(frames.shape), np.zeros(frames.shape)
    for rows in _sample_of(frames):
        magnitudes = frames[rows].cpu().numpy()
        totals += np.square(magnitudes.clip(min=0)).sum(axis=0)
        seen += (magnitudes >= 0).sum(axis=0)
    centred = filled(np.fft.fftshift(totals / seen.clip(min=1)), np.fft.fftshift(seen == 0))
    return np.fft.ifftshift(centred), seen > 0


def _sample_of(frames: Frames) -> list[Indices]:
    """In batches. A stride could fall in step with the scan's lines, so they are drawn."""
    rows = np.sort(np.random.default_rng(len(frames)).permutation(len(frames))[:SAMPLED_FRAMES])
    return np.array_split(rows, -(-len(rows) // READ_AT_ONCE))


@dataclass(frozen=True)
class Search:
    frames: Frames  # neighbours, which overlap as the whole scan's do
    rows: Indices  # theirs, among the scan's
    positions: NDArray[np.float64]
    mean: NDArray[np.float64]  # the whole scan's mean frame
    valid: NDArray[np.bool_]
    between: Callable[[], None]
    remembered: Remembered
    # The object to start from, if it is not to be a clear one, and where that lies.
    image: tuple[NDArray[Any], Canvas] | None = None

    @classmethod
    def of(
        cls,
        frames: Frames,
        positions: NDArray[np.float64],
        between: Callable[[], None],
        remembered: Remembered,
    ) -> Self:
        """About the most central of the frames that show much of the sample."""
        (mean, valid), batches, contrasts = mean_frame(frames), _sample_of(frames), []
        for rows in batches:
            magnitudes = frames[rows].cpu().numpy()
            apart = (magnitudes - np.sqrt(mean)) * (magnitudes >= 0)
            contrasts += np.square(apart).sum(axis=(1, 2)).tolist()
        lively = positions[np.concatenate(batches)[contrasts >= np.median(contrasts)]]
        centre = lively[np.hypot(*(lively - np.median(positions, axis=0)).T).argmin()]
        rows = np.sort(np.argsort(np.hypot(*(positions - centre).T), kind="stable")[:TRIAL_FRAMES])
        near = frames.only(rows).in_memory()
        return cls(near, rows, positions[rows], mean, valid, between, remembered)

    def at(self, positions: NDArray[np.float64]) -> Self:
        """With these in place of the whole scan's."""
        return replace(self, positions=positions[self.rows])

    def starting_from(self, image: NDArray[Any], lying_on: Canvas) -> Self:
        canvas = pie.canvas_for(self.positions, self.frames.shape)
        return replace(self, image=(canvas.take(image, lying_on, np.nan), canvas))

    def magnified(self, scale: float) -> Self:
        """Its positions and the image that it starts from, both."""
        assert self.image
        (image, lying_on), positions = self.image, scale * self.positions
        canvas = pie.canvas_for(positions, self.frames.shape)
        offset = np.divide(canvas.origin, scale) - lying_on.origin
        image = filled(image, ~np.isfinite(image))
        image = ndimage.affine_transform(
            image, np.eye(2) / scale, offset, canvas.shape, mode="nearest"
        )
        return replace(self, positions=positions, image=(image, canvas))

    def with_probe(self, probe: Probe, orientation: Orientation = AS_STATED) -> Trial:
        return self._kept(lambda: self._tried(probe, orientation), "probe", probe, orientation)

    def refocused(self, probe: Probe, orientation: Orientation) -> Probe:
        """Moved along the beam, for as long as its trials get better."""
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
        """The mean frame gives the probe's far field but for its phase, which is mostly defocus."""

        def search() -> Trial:
            focus = from_far_field(np.sqrt(self.mean))
            widths = np.outer(WIDTHS, (1, -1)).ravel() * min(self.frames.shape)
            brief = (self._tried(defocused(focus, px), orientation, BRIEF_PASSES) for px in widths)
            best = widths[np.argmin([trial.misfit for trial in brief])]
            trials = (self._tried(defocused(focus, best * near), orientation) for near in NEARBY)
            return min(trials, key=lambda trial: trial.misfit)

        return self._kept(search, "focus", orientation)

    def fitted_to_image(self, probes: Sequence[Probe]) -> Probe:
        """The best of the probes for the image as it is, allowing for drift, and at this flux."""

        def best_of(probes: Sequence[Probe], passes: int = 0) -> Trial:
            trials = []
            for probe in probes:
                solver = self._solver(probe, AS_STATED)
                for _ in range(passes):
                    solver.run_pass(replace(TRIAL_STEPS, image=0), 0)
                solver.match_flux()
                trials.append(self._judged(solver))
            return min(trials, key=lambda trial: trial.misfit)

        def search() -> Trial:
            given = best_of(probes)
            drifted = best_of([given.probe, *refocused(given.probe, DRIFTS)])
            fitted = best_of([drifted.probe], PROBE_PASSES)
            return fitted if fitted.misfit < BETTER_FACTOR * given.misfit else given

        return self._kept(search, "image", *probes).probe

    def cross_validated(self, probe: Probe) -> NDArray[np.float64]:
        """A trial's misfit on the frames that it fitted, and on some that it did not."""
        solver, (fitted, judges) = self._solver(probe, AS_STATED), held_out(self.positions)
        for number in range(FULL_PASSES):
            solver.run_pass(TRIAL_STEPS if number else pie.STARTING, 0, fitted)
        return np.array([misfit(solver.modelled(rows)) for rows in (fitted, judges)])

    def _tried(self, probe: Probe, orientation: Orientation, passes: int = FULL_PASSES) -> Trial:
        solver = self._solver(probe, orientation)
        for number in range(passes):
            solver.run_pass(TRIAL_STEPS if number else pie.STARTING, 0)
        return self._judged(solver)

    def _solver(self, probe: Probe, orientation: Orientation) -> pie.Solver:
        start = pie.Estimate.clear(oriented(self.positions, orientation), probe)
        start = start.showing(*self.image) if self.image else start
        return pie.Solver(start.with_counts(self.mean.sum()), self.frames, self.between)

    def _judged(self, solver: pie.Solver) -> Trial:
        return Trial(misfit(solver.modelled(np.arange(len(self.frames)))), solver.estimate().probe)

    def _kept(self, search: Callable[[], Trial], *given: Any) -> Trial:
        """So that a stop or a kill costs one trial at most."""

        def arrays() -> Arrays:
            return {name: np.asarray(value) for name, value in vars(search()).items()}

        parts = (self.positions, self.frames.shape, self.image[0] if self.image else 0, *given)
        name = hashlib.sha256(b"".join(np.asarray(each).tobytes() for each in parts)).hexdigest()
        kept = self.remembered(f"trial-{name[:16]}", arrays)
        return Trial(float(kept["misfit"]), kept["probe"])
