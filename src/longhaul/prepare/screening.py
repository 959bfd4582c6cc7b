"""A scan's frames with their missing pixels found, and its positions with their strays."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.prepare.detector import LEAST_FRAMES, Detector, Mask
from longhaul.prepare.masks import DetectorMask, bad_in, cleared
from longhaul.prepare.stray_positions import MOST_STRAY_SHARE, apart_from_the_rest, never_written

# A detector's faults are found in this many runs of frames, spread over the scan.
SAMPLED_RUNS, RUN_FRAMES, SAMPLED_BYTES = 64, 4, 2**24
FRAMES_LOOKED_AT = 4


@dataclass(frozen=True)
class ScreenedScan:
    stored_frames: Callable[[int, int], NDArray[Any]]  # from start to stop
    stored_positions: NDArray[np.float64]
    frame_shape: tuple[int, ...]
    frame_bytes: int
    masks: list[DetectorMask]
    saturation: float | None  # as its file states it
    where: str  # names the positions in an error

    @cached_property
    def detector(self) -> Detector:
        count = len(self.stored_positions)
        most = max(SAMPLED_BYTES // self.frame_bytes, 2 * LEAST_FRAMES) // RUN_FRAMES
        runs = np.random.default_rng(count).permutation(-(-count // RUN_FRAMES))
        starts = (np.sort(runs[: min(most, SAMPLED_RUNS)]) * RUN_FRAMES).tolist()
        frames = [
            cleared(self.stored_frames(at, min(at + RUN_FRAMES, count)), self._each_frames, at)
            for at in starts
        ]
        masked = bad_in([mask for mask in self.masks if mask.is_one_image], 0, 1)
        always = None if masked is None else masked[0]
        return Detector.measured(np.concatenate(frames), always, self.saturation)

    @cached_property
    def positions(self) -> NDArray[np.float64]:
        """A blank frame that has none on the scan takes another's."""
        stored, moved = self.stored_positions, self._moved
        return np.where(moved[:, np.newaxis], stored[np.argmin(moved)], stored)

    def frames(self, start: int, stop: int) -> tuple[NDArray[Any], Mask]:
        """With 0 at their missing pixels, and which are valid."""
        frames, valid = self._screened(start, stop)
        for row in np.flatnonzero(self._moved[start:stop]):
            if valid[row].any():
                raise self._stray(start + int(row))
        return frames, valid

    @property
    def _each_frames(self) -> list[DetectorMask]:
        return [mask for mask in self.masks if not mask.is_one_image]

    @cached_property
    def _moved(self) -> Mask:
        positions = self.stored_positions
        unwritten = never_written(positions)
        moved = unwritten & self._look_blank(np.flatnonzero(unwritten).tolist())
        apart = np.zeros(len(positions), bool)
        apart[~moved] = apart_from_the_rest(positions[~moved], max(self.frame_shape))
        rows = np.flatnonzero(apart).tolist()
        if not (apart | moved).all() and self._look_blank(rows):
            return moved | apart
        is_a_region = len(rows) > max(MOST_STRAY_SHARE * len(positions), 1)
        if is_a_region and np.isfinite(positions).all():
            return moved
        raise self._stray(next((row for row in rows if not self._look_blank([row])), rows[0]))

    def _look_blank(self, rows: Sequence[int]) -> bool:
        """By the first and the last few. `frames` holds each one to it."""
        some = {*rows[:FRAMES_LOOKED_AT], *rows[-FRAMES_LOOKED_AT:]}
        return not any(self._screened(row, row + 1)[1].any() for row in some)

    def _screened(self, start: int, stop: int) -> tuple[NDArray[Any], Mask]:
        masked = bad_in(self._each_frames, start, stop)
        return self.detector.screened(self.stored_frames(start, stop), masked)

    def _stray(self, row: int) -> LonghaulError:
        down, across = self.stored_positions[row]
        return LonghaulError(
            f"{self.where}: the position of frame {row}, counted from 0, is ({down:g}, {across:g}) "
            "in pixels, which is nowhere near the rest of the scan. Correct it in the file, or "
            "remove it with its frame."
        )
