"""Checks the network's stitched image against the measured frames, and refines it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.ambiguities import match_ambiguities, without_ramp
from longhaul.models.ptychonn.angles import is_concentrated
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.diffraction import Frames
from longhaul.models.ptychonn.misfit import NOISE_PRECISION, held_out, misfit, signal_to_noise
from longhaul.models.ptychonn.probes import Probe, similarity
from longhaul.models.ptychonn.refinement import Schedule, completed, is_better, validated
from longhaul.models.ptychonn.search import READ_AT_ONCE, Search
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.ptychonn.stitching import Picture
from longhaul.models.resumable_batches import ResumableBatches

# Below this misfit, the network's image is trusted.
TRUSTED_MISFIT = 0.2
# The network saw the held-out frames, so its image fits some of their noise. That lowers its misfit
# by up to this much, divided by their signal-to-noise ratio.
NOISE_FITTED = 0.01
# In dimmer frames, a probe that is fitted to the network's image fits the noise.
MIN_SNR_TO_FIT_PROBE = 0.2
# The network's image is a poor start if refinement lowers the misfit by this much.
POOR_BY = 0.1


@dataclass(frozen=True)
class Refinement:
    picture: Picture
    misfit: float
    passes: int
    estimate: pie.Estimate


@dataclass(frozen=True)
class Check:
    """Measures the misfit of the network's image and of its refinement, on frames that the
    refinement does not use."""

    settings: ScanInference
    frames: Frames  # the non-blank ones
    positions: NDArray[np.float64]
    picture: Picture  # the network's
    canvas: Canvas
    trained_region: NDArray[np.bool_]  # the pixels under training frames
    probes: list[Probe]  # from training
    guesses: list[Probe]  # those, or else one estimated from the frames
    search: Search
    batches: ResumableBatches

    @cached_property
    def misfit(self) -> float:
        """The misfit of the network's image."""
        return self._validation_misfit(self._solver(self.start))

    @property
    def validation_frames(self) -> int:
        return len(self._rows[1])

    @cached_property
    def refinement(self) -> Refinement | None:
        """The best of a few rPIE passes, or None if the scan is too small to hold out frames."""
        if not self.settings.refine or self.validation_frames == len(self.frames):
            return None
        best = validated(self.start, self._solver, Schedule(self._snr), self._rows, self.batches)
        schedule = Schedule(self._snr, is_start_poor=self.misfit - best.errors[-1] > POOR_BY)
        estimate, passes = completed(best, self._solver, schedule, self.batches)
        image = self._with_fixed_ramp(
            self.canvas.take(estimate.image, estimate.canvas), estimate.probe
        )
        picture = Picture.of(np.nan_to_num(image), self.picture.known)
        return Refinement(picture, float(best.errors[-1]), passes, estimate)

    @property
    def improved(self) -> Refinement | None:
        """The refinement, if it fits better than the network's image."""
        found = self.refinement
        return found if found and is_better(found.misfit, self.misfit) else None

    @property
    def kept(self) -> Refinement | None:
        """The refinement, unless the network's image fits clearly better."""
        if not (found := self.refinement):
            return None
        return None if is_better(self.misfit + NOISE_FITTED / self._snr, found.misfit) else found

    def misfit_of(self, other: Picture) -> float:
        """Returns another image's misfit, with the same probe."""
        return self._validation_misfit(
            self._solver(self.start.with_object(other.image, self.canvas))
        )

    @cached_property
    def _snr(self) -> float:
        """Of the frames where the sample has contrast, since much of a scan may be empty."""
        frames = self.search.frames
        batches = (frames[n : n + READ_AT_ONCE] for n in range(0, len(frames), READ_AT_ONCE))
        ratio = signal_to_noise((each, torch.zeros_like(each)) for each in batches)
        return max(ratio, NOISE_PRECISION)

    @cached_property
    def _rows(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return held_out(self.positions)

    @cached_property
    def start(self) -> pie.Estimate:
        image = self.picture.image

        def with_probe(probe: Probe) -> pie.Estimate:
            return pie.Estimate.clear(self.positions, probe).with_object(image, self.canvas)

        if self._snr < MIN_SNR_TO_FIT_PROBE:
            starts = [with_probe(each).with_counts(self.search.mean.sum()) for each in self.guesses]
            return min(starts, key=lambda each: self._validation_misfit(self._solver(each)))
        search = self.search.starting_from(image, self.canvas)
        return with_probe(search.fitted_to_image(self.guesses))

    def _solver(self, start: pie.Estimate) -> pie.Solver:
        return pie.Solver(start, self.frames, self.search.between)

    def _validation_misfit(self, solver: pie.Solver) -> float:
        return misfit(solver.modelled(self._rows[1]))

    def _with_fixed_ramp(self, image: NDArray[Any], probe: Probe) -> NDArray[Any]:
        """Fixes the refined image's phase ramp.

        It takes the network's ramp where that is trusted. Otherwise it gets none or, for a phase of
        many radians, the ramp that the probe implies.
        """
        first, known = self.picture.image, self.picture.known
        if self.trained_region.any():
            return match_ambiguities(image, first, self.trained_region & known, None)
        flat = np.full(
            image.shape, np.abs(first[known]).mean() * np.exp(1j * np.angle(first[known].sum()))
        )
        if is_concentrated(without_ramp(image, known)):
            return match_ambiguities(
                image, first if self.misfit < TRUSTED_MISFIT else flat, known, None
            )
        earlier = max(self.guesses, key=lambda each: similarity(each, probe))
        return match_ambiguities(image, first, known, (probe, earlier))
