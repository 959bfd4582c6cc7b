"""Screens a scan for missing pixels, blank frames and outlying positions."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.prepare.detector import MIN_FRAMES, Detector, Mask
from longhaul.prepare.masks import DetectorMask, apply_masks, combined_mask
from longhaul.prepare.outlier_positions import (
    MAX_OUTLIER_FRACTION,
    ends_in_zeros,
    find_outliers,
    find_unwritten,
)

log = logging.getLogger(__name__)

# Detector defects are estimated from this many runs of frames, spread over the scan.
SAMPLED_RUNS, RUN_FRAMES, SAMPLED_BYTES = 64, 4, 2**24
FRAMES_CHECKED = 4


def frames_sampled(frame_bytes: int) -> int:
    """The number of frames from which a detector's defects are estimated."""
    return min(max(SAMPLED_BYTES // frame_bytes, 2 * MIN_FRAMES), SAMPLED_RUNS * RUN_FRAMES)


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
        max_runs = frames_sampled(self.frame_bytes) // RUN_FRAMES
        runs = np.random.default_rng(count).permutation(-(-count // RUN_FRAMES))
        starts = (np.sort(runs[:max_runs]) * RUN_FRAMES).tolist()
        frames = [
            apply_masks(
                self.stored_frames(at, min(at + RUN_FRAMES, count)), self._per_frame_masks, at
            )
            for at in starts
        ]
        masked = combined_mask([mask for mask in self.masks if mask.is_one_image], 0, 1)
        always = None if masked is None else masked[0]
        return Detector.measured(np.concatenate(frames), always, self.saturation)

    @cached_property
    def positions(self) -> NDArray[np.float64]:
        """The positions, in which a blank frame with no valid position borrows another frame's."""
        stored, moved = self.stored_positions, self._moved
        return np.where(moved[:, np.newaxis], stored[np.argmin(moved)], stored)

    def frames(self, start: int, stop: int) -> tuple[NDArray[Any], Mask]:
        """Returns the frames with missing pixels zeroed, and the valid mask."""
        frames, valid = self._screened(start, stop)
        for row in np.flatnonzero(self._moved[start:stop]):
            if valid[row].any():
                raise self._outlier_error(start + int(row))
        return frames, valid

    @property
    def _per_frame_masks(self) -> list[DetectorMask]:
        return [mask for mask in self.masks if not mask.is_one_image]

    @cached_property
    def _moved(self) -> Mask:
        positions = self.stored_positions
        unwritten = find_unwritten(positions)
        moved = unwritten & self._seem_blank(np.flatnonzero(unwritten).tolist())
        if not moved.any() and ends_in_zeros(positions):
            raise LonghaulError(
                f"{self.where}: every position from that of frame {unwritten.argmax()}, counted "
                "from 0, is (0, 0), as if it was never written, but their frames are not blank. "
                "Correct them in the file, or remove them with their frames."
            )
        is_outlier = np.zeros(len(positions), bool)
        is_outlier[~moved] = find_outliers(positions[~moved], max(self.frame_shape))
        rows = np.flatnonzero(is_outlier).tolist()
        if not (is_outlier | moved).all() and self._seem_blank(rows):
            return moved | is_outlier
        is_a_region = len(rows) > max(MAX_OUTLIER_FRACTION * len(positions), 1)
        if is_a_region and np.isfinite(positions).all():
            return moved
        raise self._outlier_error(
            next((row for row in rows if not self._seem_blank([row])), rows[0])
        )

    def _seem_blank(self, rows: Sequence[int]) -> bool:
        """Checks only the first and last few frames. `frames` checks each one as it is read."""
        some = {*rows[:FRAMES_CHECKED], *rows[-FRAMES_CHECKED:]}
        return not any(self._screened(row, row + 1)[1].any() for row in some)

    def _screened(self, start: int, stop: int) -> tuple[NDArray[Any], Mask]:
        masked = combined_mask(self._per_frame_masks, start, stop)
        return self.detector.screened(self.stored_frames(start, stop), masked)

    def _outlier_error(self, row: int) -> LonghaulError:
        down, across = self.stored_positions[row]
        return LonghaulError(
            f"{self.where}: the position of frame {row}, counted from 0, is ({down:g}, {across:g}) "
            "in pixels, which is nowhere near the rest of the scan. Correct it in the file, or "
            "remove it with its frame."
        )


def warn_of_missing_data(dataset: str, blank_frames: int, missing_pixels: int) -> None:
    if blank_frames or missing_pixels:
        log.warning(
            "datasets.%s: %s blank frames, and %s pixels of the others, are left out as missing.",
            dataset,
            f"{blank_frames:,}",
            f"{missing_pixels:,}",
        )
