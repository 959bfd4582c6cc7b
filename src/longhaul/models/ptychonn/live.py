"""Stitches a scan while its frames arrive.

Frames are predicted in the batches that inference would use, and stitched in order, so the sums are
those of inference. Frames that do not fill a batch yet are added only while the image is read.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import NAMES_LISTED
from longhaul.models.arrivals import Arrivals
from longhaul.models.live import Fit, LiveRequest, Preview
from longhaul.models.ptychonn.domain_shift import (
    DomainShift,
    compare_frames,
    frame_totals,
    shift_of,
)
from longhaul.models.ptychonn.inference import infer, inherited_orientation
from longhaul.models.ptychonn.orientations import oriented
from longhaul.models.ptychonn.prediction import OUTPUTS, predict_batch
from longhaul.models.ptychonn.rejection import MAX_MISFIT, rejection_reason
from longhaul.models.ptychonn.running_fit import MIN_FRAMES, RecentFrames, RunningFit
from longhaul.models.ptychonn.settings import PtychoNNSettings, ScanInference
from longhaul.models.ptychonn.stitching import Picture
from longhaul.models.ptychonn.tiled_stitching import TiledStitcher
from longhaul.models.request import REJECTED, Request
from longhaul.models.resumable_batches import Arrays
from longhaul.prepare.detector import BLANK_FRACTION, Detector
from longhaul.prepare.outlier_positions import find_outliers
from longhaul.prepare.samples import FRAMES, MAX_SCAN_PIXELS, POSITIONS, VALID, Batch
from longhaul.prepare.screening import frames_sampled
from longhaul.prepare.step import describe
from longhaul.training.devices import autocast

# More distant positions than this in one batch begin another region of the scan.
MAX_GLITCHES = 2
BATCHES_AHEAD = 8


@dataclass(frozen=True)
class StitchedImage(Picture):
    origin_px: tuple[int, int]  # the position of pixel [0, 0]
    misfit: float  # on the latest frames
    warnings: list[str]


@dataclass(frozen=True)
class _Progress:
    """What is known from the frames so far, besides their patches."""

    detector: Detector
    gain: float  # the factor applied to the frames
    totals: NDArray[np.float64]  # their `frame_totals`
    recent: RecentFrames = field(default_factory=RecentFrames)
    misplaced: tuple[int, ...] = ()  # the first few frames that are left out for their position


@dataclass(frozen=True)
class _Predicting:
    first: int  # the number of the batch's first frame
    measured: Batch
    totals: NDArray[np.float64]
    outputs: Future[Arrays]


class LiveScan:
    def __init__(self, request: LiveRequest[ScanInference]) -> None:
        self._request, settings = request, request.settings
        self._frame_shape = tuple(request.network.get_buffer("root_mean").shape)
        self._size = tuple(settings.stitch_px or n // 2 for n in self._frame_shape)
        self._orientation = inherited_orientation(request.origin, request.trained_on)
        assert isinstance(request.model, PtychoNNSettings)
        # Then a gain only scales the amplitude, and can wait until all the frames give it.
        self._is_normalised = request.model.input == "normalised"
        self._waiting = Arrivals(request.origin.raw_frame_shape)
        self._stitcher, self._done = TiledStitcher(self._size), 0
        self._progress: _Progress | None = None
        # The network runs in a thread of its own, while this one reads, prepares and stitches.
        self._network, self._predicting = ThreadPoolExecutor(1), deque[_Predicting]()
        self._fit = RunningFit(request, self._size)
        self._last_batch: tuple[NDArray[Any], NDArray[np.float64]] | None = None

    @property
    def count(self) -> int:
        return self._done + len(self._waiting)

    def add(self, frames: ArrayLike | None = None, positions: ArrayLike | None = None) -> None:
        waiting, size = self._waiting, self._request.settings.batch_size
        waiting.add(frames, positions)
        while len(waiting) >= size:
            batch = waiting.first(size)
            if self._progress is None:
                if len(waiting) < (count := frames_sampled(batch[0][0].nbytes)):
                    return
                self._progress = self._calibrated(waiting.first(count)[0])
            elif self._last_batch and _shows_all_was_blank(self._progress.detector, batch[0]):
                self._predicting.clear()
                waiting.put_back(*self._last_batch)
                self._stitcher, self._done = TiledStitcher(self._size), self._done - size
                self._progress = self._last_batch = None
                continue
            self._predicting.append(self._begin(self._progress, self._done, *batch))
            self._done, self._last_batch = self._done + size, batch
            waiting.drop(size)
            self._catch_up(leaving=BATCHES_AHEAD)

    def preview(self, max_px: int | None = None) -> Preview | None:
        with self._with_waiting() as progress:
            if not (progress and (canvas := self._stitcher.canvas)):
                return None
            step = math.ceil(max(canvas.shape) / max_px) if max_px else 1
            picture = self._at_training_flux(self._stitcher.thumbnail(step), progress)
        return Preview(vars(picture), canvas.shape)

    def image(self) -> StitchedImage:
        with self._with_waiting() as progress:
            if not (progress and (canvas := self._stitcher.canvas) and len(progress.recent)):
                raise LonghaulError("There is no image yet. Add frames and their positions first.")
            sums = self._stitcher.on(canvas)
        if progress.misplaced:
            raise LonghaulError(f"There is no image, since {_misplaced(progress)}. Correct it.")
        stitched = sums.averaged(), sums.integrated(keeps_ramp=False)
        check = progress.recent.check(self._request, stitched, canvas, self._size)
        if problem := rejection_reason(check, is_new=True):
            raise LonghaulError(
                f"On the latest {len(progress.recent)} frames, {problem}. Look at preview(). To "
                f"accept it, set max_misfit above {max(check.misfit, MAX_MISFIT):.2f}."
            )
        picture, warnings = (
            self._at_training_flux(check.picture, progress),
            self._warnings(progress),
        )
        return StitchedImage(
            picture.amplitude, picture.phase, canvas.origin, check.misfit, warnings
        )

    def fit_later(self) -> Callable[[], Fit] | None:
        with self._with_waiting() as progress:
            if not progress or len(progress.recent) < MIN_FRAMES:
                return None
            sums = self._stitcher.on(progress.recent.canvas)

        return partial(self._fit.measure, progress.recent, sums, self._warnings(progress))

    def state(self) -> tuple[int, Arrays]:
        self._catch_up()
        if not (self._progress and self._stitcher.canvas):
            return 0, {}
        known = vars(self._progress) | {
            "detector": self._progress.detector.model_dump_json(),
            "done": self._done,
        }
        arrays = {name: np.asarray(known[name]) for name in known.keys() - {"recent"}}
        return self._done, arrays | self._stitcher.state()

    def restore(self, state: Arrays) -> None:
        self._stitcher, self._done = TiledStitcher.restored(self._size, state), int(state["done"])
        detector = Detector.model_validate_json(str(state["detector"]))
        misplaced = tuple(state["misplaced"].tolist())
        self._progress = _Progress(
            detector, float(state["gain"]), state["totals"], misplaced=misplaced
        )

    @staticmethod
    def finish(request: Request[ScanInference]) -> list[Path]:
        """Unless `refine` is set, it refines only an image that would otherwise be rejected."""
        if "refine" not in request.settings.model_fields_set:
            try:
                unrefined = request.settings.model_copy(update={"refine": False})
                return infer(replace(request, settings=unrefined))
            except LonghaulError:
                if not (request.folder / REJECTED).exists():
                    raise
        return infer(request)

    @contextmanager
    def _with_waiting(self) -> Iterator[_Progress | None]:
        """Within the block, the stitcher also has the frames that wait for a full batch."""
        self._catch_up()
        progress, size = self._progress, self._request.settings.batch_size
        with self._stitcher.undone():
            if len(self._waiting):
                frames, positions = self._waiting.first(len(self._waiting))
                progress = progress or self._calibrated(frames)
                for at in range(0, len(frames), size):
                    batch = frames[at : at + size], positions[at : at + size]
                    progress = self._stitch(
                        progress, self._begin(progress, self._done + at, *batch)
                    )
            yield progress

    def _calibrated(self, frames: NDArray[Any]) -> _Progress:
        """Estimates from the first frames what inference estimates from frames across the scan."""
        request = self._request
        if request.masked is not None and request.masked.shape != frames.shape[1:]:
            raise LonghaulError(
                f"The mask is {describe(request.masked.shape)}, but the frames are "
                f"{describe(frames.shape[1:])}. Give one that fits."
            )
        detector = Detector.measured(frames, request.masked, request.saturation)
        progress = _Progress(detector, 1.0, np.zeros((2, *self._frame_shape)))
        if self._is_normalised:
            return progress
        _, prepared = self._prepared(detector, frames)
        totals = frame_totals(prepared[FRAMES], prepared[VALID])
        return replace(progress, gain=self._shift(totals).gain)

    def _prepared(self, detector: Detector, frames: NDArray[Any]) -> tuple[Batch, Batch]:
        """Returns raw frames as they are checked against, and as the network takes them."""
        request, screened = (
            self._request,
            dict(zip((FRAMES, VALID), detector.screened(frames), strict=True)),
        )
        measured = request.transformed(screened, 0, request.measured)
        prepared = request.transformed(measured, request.measured)
        if prepared[FRAMES].shape[1:] != self._frame_shape:
            raise LonghaulError(
                f"The model's steps make frames of {describe(prepared[FRAMES].shape[1:])} from "
                f"these, but its network takes {describe(self._frame_shape)}. Check the frames."
            )
        return measured, prepared

    def _begin(
        self, progress: _Progress, first: int, frames: NDArray[Any], stated: NDArray[np.float64]
    ) -> _Predicting:
        request, (measured, prepared) = self._request, self._prepared(progress.detector, frames)
        inputs = prepared[FRAMES], prepared[VALID]

        def predict() -> Arrays:
            with autocast(request.device, request.settings.computes_in):
                return predict_batch(request.network, request.device, *inputs, progress.gain)

        measured = measured | {POSITIONS: oriented(stated, self._orientation)}
        return _Predicting(first, measured, frame_totals(*inputs), self._network.submit(predict))

    def _catch_up(self, leaving: int = 0) -> None:
        while self._progress and len(self._predicting) > leaving:
            self._progress = self._stitch(self._progress, self._predicting[0])
            self._predicting.popleft()

    def _stitch(self, progress: _Progress, batch: _Predicting) -> _Progress:
        amplitude, phase = (batch.outputs.result()[name] for name in OUTPUTS)
        frames, positions = batch.measured[FRAMES], batch.measured[POSITIONS]
        lit = np.flatnonzero(np.isfinite(phase).all(axis=(1, 2)))
        is_misplaced = self._are_misplaced(positions[lit], progress.recent, max(frames.shape[1:]))
        rows = (
            slice(None)
            if len(lit) == len(frames) and not is_misplaced.any()
            else lit[~is_misplaced]
        )
        self._stitcher.add(amplitude[rows], phase[rows], positions[rows])
        kept = {name: values[rows] for name, values in batch.measured.items()}
        return replace(
            progress,
            totals=progress.totals + batch.totals,
            recent=progress.recent.then(kept),
            misplaced=(*progress.misplaced, *(batch.first + lit[is_misplaced]).tolist())[
                :NAMES_LISTED
            ],
        )

    def _are_misplaced(
        self, positions: NDArray[np.float64], recent: RecentFrames, frame_px: int
    ) -> NDArray[np.bool_]:
        """Flags an encoder's glitches, one of which would make the image too large to see."""
        is_bad, canvas = np.asarray(~(np.abs(positions) < 2**53).all(axis=1)), self._stitcher.canvas
        if is_bad.all() or (not is_bad.any() and canvas and canvas.holds(positions, (1, 1)).all()):
            return np.asarray(is_bad)
        known = np.concatenate([recent.positions, np.where(is_bad[:, None], np.nan, positions)])
        is_far = find_outliers(known, frame_px)[len(recent) :]
        is_far[~is_bad] &= ~canvas.holds(positions[~is_bad], (1, 1)) if canvas else True
        is_bad |= is_far if (is_far & ~is_bad).sum() <= MAX_GLITCHES else False
        if not is_bad.all():
            rows, columns = self._stitcher.canvas_with(positions[~is_bad]).shape
            if rows * columns > MAX_SCAN_PIXELS:
                raise LonghaulError(
                    f"The positions span {rows:,} × {columns:,}, which cannot be a scan in pixels. "
                    "Check their unit, and the geometry."
                )
        return np.asarray(is_bad)

    def _shift(self, totals: NDArray[np.float64]) -> DomainShift:
        network, settings = self._request.network, self._request.settings
        return shift_of(*compare_frames(network, totals), match_flux=settings.match_flux)

    def _at_training_flux(self, picture: Picture, progress: _Progress) -> Picture:
        gain = self._shift(progress.totals).gain if self._is_normalised else 1.0
        return Picture(picture.amplitude * np.float32(math.sqrt(gain)), picture.phase)

    def _warnings(self, progress: _Progress) -> list[str]:
        origin, trained_on = self._request.origin, self._request.trained_on
        origin = origin.model_copy(update={"frame_steps": trained_on.frame_steps})
        misplaced = [_misplaced(progress)] if progress.misplaced else []
        return origin.differences(trained_on) + self._shift(progress.totals).warnings + misplaced


def _misplaced(progress: _Progress) -> str:
    numbers = ", ".join(map(str, progress.misplaced))
    return f"the position of frame {numbers}, counted from 0, is nowhere near the rest of the scan"


def _shows_all_was_blank(detector: Detector, frames: NDArray[Any]) -> bool:
    """Whether these frames are so much brighter than the first ones that the shutter was closed."""
    # Two frames must agree, so that one stray flash decides nothing.
    some = (detector.screened(frames[np.newaxis, row])[0] for row in (len(frames) // 2, -1))
    return all(BLANK_FRACTION * each.sum(dtype=np.float64) > detector.counts for each in some)
