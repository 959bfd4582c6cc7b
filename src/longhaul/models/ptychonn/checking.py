"""Holding the network's picture to the scan's own frames, beside its refinement."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.ambiguities import in_terms_of, levelled
from longhaul.models.ptychonn.angles import is_concentrated
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.diffraction import Frames
from longhaul.models.ptychonn.fit import held_out, misfit
from longhaul.models.ptychonn.probes import Probe, likeness
from longhaul.models.ptychonn.refinement import is_better, refined
from longhaul.models.ptychonn.search import Search
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.ptychonn.stitching import Picture
from longhaul.models.sweeps import Sweeps

# Below this, the network has known what it saw.
SURE_MISFIT = 0.2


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
    probes: list[Probe]  # from training
    guesses: list[Probe]  # those, or else one that was found from the frames
    search: Search
    sweeps: Sweeps

    @cached_property
    def misfit(self) -> float:
        """Of the network's picture."""
        return self._judged(self._solver(self.start))

    @property
    def judges(self) -> int:
        return len(self._rows[1])

    @cached_property
    def refinement(self) -> Refinement | None:
        """The best of a few passes. A scan that can spare no frames to judge them gets none."""
        if not self.settings.refine or self.judges == len(self.frames):
            return None
        estimate = refined(self.start, self._solver, *self._rows, self.sweeps)
        image = self._with_a_ramp(self.canvas.take(estimate.image, estimate.canvas), estimate.probe)
        picture = Picture.of(np.nan_to_num(image), self.picture.known)
        return Refinement(picture, float(estimate.errors[-1]), len(estimate.errors), estimate)

    @property
    def kept(self) -> Refinement | None:
        """The refinement, if it is the better picture."""
        found = self.refinement
        return found if found and is_better(found.misfit, self.misfit) else None

    def misfit_of(self, other: Picture) -> float:
        """With the same probe."""
        return self._judged(self._solver(self.start.showing(other.image, self.canvas)))

    @cached_property
    def _rows(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        return held_out(self.positions)

    @cached_property
    def start(self) -> pie.Estimate:
        search = self.search.starting_from(self.picture.image, self.canvas)
        probe = search.fitted_to_image(self.guesses)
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
        earlier = max(self.guesses, key=lambda each: likeness(each, probe))
        return in_terms_of(image, first, known, (probe, earlier))
