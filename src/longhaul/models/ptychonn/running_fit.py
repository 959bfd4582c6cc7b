"""Checks a growing image against its latest frames, as inference checks a finished one."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from longhaul.models.live import Fit, LiveRequest
from longhaul.models.ptychonn import pie
from longhaul.models.ptychonn.canvas import Canvas, Size
from longhaul.models.ptychonn.checking import Check
from longhaul.models.ptychonn.diffraction import Frames, magnitudes_of
from longhaul.models.ptychonn.measured import check_of
from longhaul.models.ptychonn.misfit import misfit
from longhaul.models.ptychonn.prediction import Layout
from longhaul.models.ptychonn.probes import Probe
from longhaul.models.ptychonn.rejection import MAX_MISFIT
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.ptychonn.stitching import Picture, Stitcher
from longhaul.models.resumable_batches import ResumableBatches
from longhaul.prepare.samples import FRAMES, POSITIONS, VALID, Batch

# The number of latest frames that the image is checked against, and the fewest that will do.
RECENT_FRAMES, MIN_FRAMES = 128, 48
# The running misfit is of this many of them. While it is too high, one in so many is a whole check.
FITTED_FRAMES, CHECK_EVERY = 32, 20
# A scan's first line is a strip, narrower than the probe, and cannot explain all of its frames.
STRIP_COVERAGE, STRIP_LIMIT = 0.7, 0.75


class _Unsaved(ResumableBatches):
    """For a check without refinement, which is too quick to be worth resuming."""

    def __init__(self) -> None:
        self.remembered = lambda _name, make: make()

    def stop_if_told(self) -> None:
        """It never is."""


@dataclass(frozen=True)
class RecentFrames:
    """The latest frames that are not blank, as they were measured, with their positions."""

    batches: tuple[Batch, ...] = ()

    def __len__(self) -> int:
        return sum(len(batch[POSITIONS]) for batch in self.batches)

    def then(self, batch: Batch) -> "RecentFrames":
        if not len(batch[POSITIONS]):
            return self
        later = RecentFrames((*self.batches[1:], batch))
        return later if len(later) >= RECENT_FRAMES else RecentFrames((*self.batches, batch))

    def joined(self) -> Batch:
        return {name: np.concatenate([b[name] for b in self.batches]) for name in self.batches[0]}

    @property
    def positions(self) -> NDArray[np.float64]:
        return np.concatenate([np.zeros((0, 2)), *(batch[POSITIONS] for batch in self.batches)])

    @property
    def shape(self) -> Size:
        return tuple(self.batches[0][FRAMES].shape[1:])

    @property
    def canvas(self) -> Canvas:
        """All that their probes reach."""
        return Canvas.around(self.positions, self.shape)

    def check(
        self,
        request: LiveRequest[ScanInference],
        stitched: tuple[Picture, Picture],
        canvas: Canvas,
        size: Size,
    ) -> Check:
        """Checks the averaged and the integrated image, and picks one, as inference does."""
        batch, everyone = self.joined(), np.ones(len(self), bool)
        samples = request.dataset(
            lambda start, stop: {name: values[start:stop] for name, values in batch.items()},
            len(self),
            request.measured,
        )
        unrefined = replace(request, settings=request.settings.model_copy(update={"refine": False}))
        layout = _Within(batch[POSITIONS], everyone, everyone, size, canvas)
        return check_of(
            unrefined.inference("", samples, None, Path(), _Unsaved()), stitched, layout
        )


@dataclass(frozen=True)
class _Within(Layout):
    """Some frames, in an image that others have contributed to."""

    whole: Canvas

    @cached_property
    def canvas(self) -> Canvas:
        return self.whole


class RunningFit:
    """Measures the misfit with a probe that it keeps, which takes a twentieth of a whole check.

    That is the training's probe, until the image does not fit. A whole check then refits the probe,
    and tries the integrated phase, as inference would.
    """

    def __init__(self, request: LiveRequest[ScanInference], size: Size) -> None:
        self._request, self._size = request, size
        self._trained = [each.unpacked() for each in request.trained_on.probes or ()]
        self._probes, self._is_integrated, self._until_check = self._trained, False, 0

    def measure(self, recent: RecentFrames, sums: Stitcher, warnings: list[str]) -> Fit:
        batch, counts = recent.joined(), sums.sums[0].imag
        # Take the frames around which the image is most complete.
        windows = sums.canvas.windows(batch[POSITIONS], tuple(n // 2 for n in recent.shape))
        covered = np.array([np.mean(counts[window] > 0) for window in windows])
        rows = np.argsort(-covered, kind="stable")[:FITTED_FRAMES]
        limit = self._request.settings.max_misfit or MAX_MISFIT
        limit = max(limit, STRIP_LIMIT) if covered[rows].mean() < STRIP_COVERAGE else limit
        self._until_check -= 1
        if probes := [each for each in self._probes if each.shape[1:] == recent.shape]:
            picture = sums.integrated(keeps_ramp=False) if self._is_integrated else sums.averaged()
            some = {name: values[rows] for name, values in batch.items()}
            found = min(self._with_probe(some, picture, sums.canvas, each) for each in probes)
            if found <= limit or self._until_check > 0:
                return Fit(found, limit, warnings)
        stitched = sums.averaged(), sums.integrated(keeps_ramp=False)
        check = recent.check(self._request, stitched, sums.canvas, self._size)
        self._until_check, fits = CHECK_EVERY, check.misfit <= limit
        self._probes = [check.start.probe] if probes and fits else self._trained
        self._is_integrated = fits and check.picture is stitched[1]
        return Fit(check.misfit, limit, warnings)

    def _with_probe(self, batch: Batch, picture: Picture, canvas: Canvas, probe: Probe) -> float:
        frames = Frames.held(magnitudes_of(batch[FRAMES], batch[VALID]), self._request.device)
        start = pie.Estimate.clear(batch[POSITIONS], probe).with_object(picture.image, canvas)
        solver = pie.Solver(start, frames)
        solver.match_flux()
        return misfit(solver.modelled(np.arange(len(frames))))
