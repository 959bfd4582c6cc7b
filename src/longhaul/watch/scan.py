"""A growing scan: pairs its frames with their positions, and decides when it has ended."""

import hashlib
import math
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.prepare.fields import ArrayField
from longhaul.prepare.masks import DetectorMask, masks_of
from longhaul.prepare.outlier_positions import find_unwritten
from longhaul.prepare.samples import FRAMES, POSITIONS, require_scan_extent
from longhaul.prepare.screening import ScreenedScan
from longhaul.prepare.stacks import Stack
from longhaul.schema import checksum
from longhaul.store.digests import signature
from longhaul.watch.files import NotWrittenError, ScanFiles
from longhaul.watch.folder_frames import FolderFrames
from longhaul.watch.frames import GrowingFrames
from longhaul.watch.hdf5_frames import Hdf5Frames
from longhaul.watch.positions import GrowingPositions
from longhaul.watch.settings import ScanSettings

# Files' times come from another clock, so even an old scan is observed for this long.
MIN_QUIET_S = 1.0


class GrowingScan:
    def __init__(self, settings: ScanSettings, count: int | None, timeout_s: float) -> None:
        """It ends after `count` frames if that is given, and at the latest after `timeout_s`
        without a change."""
        self._settings, self._wanted, self._timeout_s = settings, count, timeout_s
        self._files = ScanFiles.of(settings.paths)
        self.frames: GrowingFrames = self._open_frames()
        self.positions = self._open_positions()
        # What holds the scan up. It may be a file half-written, or a wrong setting.
        self.problem: LonghaulError | None = None
        self._activity: list[Any] = []
        self._ends_at_s = 0.0

    @property
    def count(self) -> int:
        """The number of frames that are written, and have a position."""
        return min(self.frames.count, len(self.positions.values), self._wanted or self.frames.count)

    @property
    def total(self) -> int | None:
        return self._wanted or self.frames.announced

    @property
    def first(self) -> Stack:
        assert self.frames.first
        return self.frames.first

    @cached_property
    def masks(self) -> list[DetectorMask]:
        masks = masks_of(self._settings.frames, self.first, self._files, FRAMES)
        if not all(mask.is_one_image for mask in masks):
            raise LonghaulError(
                "The scan has a mask for each frame, which can be read only once it is complete. "
                "Give one mask with --mask, or use `snakemake infer_…`."
            )
        return masks

    @property
    def saturation(self) -> float | None:
        return self.first.scan.saturation if self.first.scan else None

    def screened(self, count: int) -> ScreenedScan:
        """The first `count` frames of a scan that has ended, as a dataset would have them."""

        def stored(start: int, stop: int) -> NDArray[Any]:
            frames = self.frames.read(start, stop)
            # Reading on from a frame that was left out raises its error.
            rest = start + len(frames)
            return frames if rest == stop else np.concatenate([frames, stored(rest, stop)])

        array, positions = self.first.array, self.positions.values[:count]
        size = math.prod(shape := array.shape[-2:]) * array.dtype.itemsize
        found = ScreenedScan(stored, positions, shape, size, self.masks, self.saturation, POSITIONS)
        require_scan_extent(found.positions, POSITIONS)
        return found

    def identity_now(self) -> str:
        """The `identity` of a scan that has not been polled."""
        self._attempt(lambda: self.frames.poll(is_last=True))
        if self.frames.first:
            self._attempt(self._read_positions_again)
        return self.identity()

    def identity(self) -> str:
        """A checksum that changes whenever one of the scan's files does."""
        others = [signature(path) for path in self._settings.paths.values() if path.is_file()]
        # The positions may lie in a linked file.
        positions = hashlib.sha256(self.positions.values[: self._wanted].tobytes()).hexdigest()
        return checksum([self.frames.identity(), others, positions, self._wanted])

    @contextmanager
    def unchanged(self, count: int) -> Iterator[str]:
        """Yields the `identity`, and then raises if the first `count` frames may be others by now.

        After a known number of frames, the writers may still close their files, or add to them.
        """
        identity, fingerprint = self.identity(), self.fingerprint(count)
        files = self.frames.identity()[:count]
        yield identity
        if self.identity() == identity:
            return
        self._attempt(self._read_positions_again)
        is_same = isinstance(self.frames, Hdf5Frames) or self.frames.identity()[:count] == files
        if not (count == self.total and is_same and self.fingerprint(count) == fingerprint):
            hint = "" if self._wanted else ", with --count or a longer --timeout"
            raise LonghaulError(
                f"{self._settings.paths[FRAMES]} or its positions have changed since the scan "
                f"seemed to end. Repeat the command{hint}."
            )

    def fingerprint(self, count: int) -> str | None:
        """Recognises the first `count` frames, however the files have grown. None if unreadable."""
        ends = [self.read(at, at + 1) for at in (0, count - 1)]
        arrays = [end[0] for end in ends if end] + [mask.bad() for mask in self.masks]
        content = b"".join(each.tobytes() for each in (*arrays, self.positions.values[:count]))
        return hashlib.sha256(content).hexdigest() if all(ends) else None

    def poll(self) -> None:
        self.problem = None
        if isinstance(self.frames, Hdf5Frames) and self._settings.paths[FRAMES].is_dir():
            self.frames = self._open_frames()  # It was not there before.
        self._attempt(self.frames.poll)
        if self.frames.first and len(self.positions.values) < self.frames.count:
            self._attempt(lambda: self.positions.poll(self.first), POSITIONS)
        self._note_activity()

    def read(self, start: int, stop: int) -> tuple[NDArray[Any], NDArray[np.float64]] | None:
        """Returns the next frames and their positions, or None if they cannot be read yet."""
        frames = self._attempt(lambda: self.frames.read(start, stop))
        if frames is None:
            return None
        return frames, self.positions.values[start : start + len(frames)]

    def has_ended(self, done: int) -> bool:
        """Whether to stop waiting, now that `done` frames have been read."""
        if self.total and done >= self.total:
            return True
        if self.frames.has_ended and done >= self.frames.count:
            return True
        is_awaited = isinstance(self.problem, NotWrittenError | None)
        has_begun = self.frames.count or self.frames.unwritten or not is_awaited
        is_read = done >= self.count or self.problem is not None
        return bool(has_begun and is_read and time.monotonic() >= self._ends_at_s)

    def finish(self, done: int) -> int:
        """Returns the scan's final number of frames. Raises if it broke off, or is unreadable."""
        self.problem, frames = None, self.frames
        self._attempt(lambda: frames.poll(is_last=True))
        vars(self).pop("masks", None)  # They may have been added or replaced since.
        if not frames.first:
            raise self.problem or LonghaulError("The scan has no frames.")
        with _naming_settings(POSITIONS):
            self._read_positions_again()
        count, placed = frames.count, len(values := self.positions.values)
        # An array that was made whole at the start ends in zeros, if its writer stopped early.
        if placed and not values[-1].any():
            written = placed - int(find_unwritten(values).sum())
            placed = written if written < count else placed
        # As in a finished file, frames that were never written are blank.
        count += frames.unwritten * (placed == count + frames.unwritten)
        # After a missing file, frames match their positions only if its own is missing too.
        matched = min(count, placed)
        if frames.gap and count != placed:
            matched, self.problem = min(frames.gap[0], placed), self.problem or frames.gap[1]
        if self._wanted and matched >= self._wanted:
            return self._wanted
        is_announced = count == placed == frames.announced
        if not self._wanted and (is_announced or (count == placed and not self._is_short(count))):
            return count
        of_total = f" of {self.total:,}" if self.total and count <= self.total else ""
        problem, usable = f" {self.problem}" if self.problem else "", min(done, matched)
        ending = f" To end it here, add --count {usable}." if usable else ""
        raise LonghaulError(
            f"The scan has stopped at {count:,}{of_total} frames, with {placed:,} positions."
            f"{problem} If it goes on, repeat the command.{ending}"
        )

    def _open_frames(self) -> GrowingFrames:
        field, positions = self._settings.frames, self._settings.paths[POSITIONS]
        if positions.is_dir():
            raise LonghaulError(
                f"{positions} is a folder. Name the positions' file, with --positions."
            )
        if self._settings.paths[FRAMES].is_dir():
            return FolderFrames(field, self._files)
        return Hdf5Frames(ArrayField(file=FRAMES, array=field.array), self._files)

    def _open_positions(self) -> GrowingPositions:
        field, were_lengths = self._settings.positions, self._settings.were_lengths
        return GrowingPositions(field, self._files, were_lengths=were_lengths)

    def _read_positions_again(self) -> None:
        """Planned positions may have been overwritten by measured ones since they were read."""
        self.positions = self._open_positions()
        if self._wanted:
            self.positions.poll(self.first)
        if not self._wanted or len(self.positions.values) < self._wanted:
            self.positions.finish(self.first)

    def _is_short(self, count: int) -> bool:
        return self.problem is not None or count < (self.frames.announced or 0)

    def _attempt(self, work: Callable[[], Any], group: str = FRAMES) -> Any:
        try:
            with _naming_settings(group):
                return work()
        except LonghaulError as error:
            self.problem = self.problem or error
        except FileNotFoundError as error:
            self.problem = self.problem or NotWrittenError(f"{error.filename} is not there.")
        return None

    def _note_activity(self) -> None:
        """A scan is active while its counts, or the files that are being written, change."""
        paths, changed_s = self._settings.paths, []
        for path in filter(None, (paths[FRAMES], paths[POSITIONS], self.frames.newest)):
            with suppress(OSError):
                changed_s.append(path.stat().st_ctime)
        activity = [self.frames.count, len(self.positions.values), changed_s]
        if activity != self._activity:
            quiet_s = (
                max(time.time() - max(changed_s), 0) if changed_s and not self._activity else 0
            )
            left_s = max(self._timeout_s - quiet_s, min(self._timeout_s, MIN_QUIET_S))
            self._activity, self._ends_at_s = activity, time.monotonic() + left_s


@contextmanager
def _naming_settings(group: str) -> Iterator[None]:
    """Adds where to put a setting that an error of a dataset's reader asks for."""
    try:
        yield
    except LonghaulError as error:
        if not (key := re.search("`(array|axes|unit|members)", str(error))):
            raise
        raise LonghaulError(f"{error} That goes in --config {group}='{{{key[1]}: …}}'.") from None
