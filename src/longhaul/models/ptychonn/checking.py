"""Checks the network's stitched image against the measured frames, and refines it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.ambiguities import match_ambiguities, without_ramp
from longhaul.models.ptychonn.angles import is_concentrated
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.diffraction import Frames
from longhaul.models.ptychonn.misfit import held_out, misfit
from longhaul.models.ptychonn.probes import Probe, similarity
from longhaul.models.ptychonn.refinement import is_better, refined
from longhaul.models.ptychonn.search import Search
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.ptychonn.stitching import Picture
from longhaul.models.resumable_batches import ResumableBatches

# Below this misfit, the network's image is trusted.
TRUSTED_MISFIT = 0.2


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
        estimate = refined(self.start, self._solver, *self._rows, self.batches)
        image = self._with_fixed_ramp(
            self.canvas.take(estimate.image, estimate.canvas), estimate.probe
        )
        picture = Picture.of(np.nan_to_num(image), self.picture.known)
        return Refinement(picture, float(estimate.errors[-1]), len(estimate.errors), estimate)

    @property
    def kept(self) -> Refinement | None:
        """The refinement, if it fits better than the network's image."""
        found = self.refinement
        return found if found and is_better(found.misfit, self.misfit) else None

    def misfit_of(self, other: Picture) -> float:
        """Returns another image's misfit, with the same probe."""
        return self._validation_misfit(
            self._solver(self.start.with_object(other.image, self.canvas))
        )

    @cached_property
    def _rows(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return held_out(self.positions)

    @cached_property
    def start(self) -> pie.Estimate:
        search = self.search.starting_from(self.picture.image, self.canvas)
        probe = search.fitted_to_image(self.guesses)
        return pie.Estimate.clear(self.positions, probe).with_object(
            self.picture.image, self.canvas
        )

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
