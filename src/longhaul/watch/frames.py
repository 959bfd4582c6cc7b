"""The frames of a growing scan, which lie in a sequence of files."""

import bisect
import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.prepare.stacks import Stack
from longhaul.prepare.step import describe

# How long a frame or file that later ones have overtaken is waited for, if it may never come.
OVERTAKEN_S = 1.0


class GrowingFrames(ABC):
    def __init__(self) -> None:
        # The first file's frames, with the scan's metadata. Set once a frame is written.
        self.first: Stack | None = None
        # The number of frames that the files announce, if they do.
        self.announced: int | None = None
        # Whether the writer is known to have finished.
        self.has_ended = False
        # How many frames follow `count` in a closed file, but were never written.
        self.unwritten = 0
        # The number of frames before the first file that never came, and the error that names it.
        self.gap: tuple[int, LonghaulError] | None = None
        # The file that is being written or waited for.
        self.newest: Path | None = None
        # The number of each file's first frame, and then `count`.
        self._starts = [0]

    @property
    def count(self) -> int:
        """The number of frames that are completely written, with no gap."""
        return self._starts[-1]

    @abstractmethod
    def poll(self, *, is_last: bool = False) -> None:
        """Looks for new frames. With `is_last`, no more will come.

        After counting what is there, it raises if a file is missing or unreadable so far.
        """

    @abstractmethod
    def identity(self) -> list[Any]:
        """A JSON value that changes whenever one of the files does."""

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """Returns the frames (n, rows, columns) from `start`, but fewer if one is still to come.

        If the first cannot be read, it raises.
        """
        assert self.first
        pieces: list[NDArray[Any]] = []
        while start < stop:
            number = min(bisect.bisect(self._starts, start), len(self._starts) - 1) - 1
            is_last = number == len(self._starts) - 2
            first, end = self._starts[number], stop if is_last else self._starts[number + 1]
            try:
                pieces.append(self._read(number, start - first, min(end, stop) - first))
            except LonghaulError:
                if not pieces:
                    raise
                break
            start += len(pieces[-1])
            if start < end:
                break
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    @abstractmethod
    def _read(self, number: int, start: int, stop: int) -> NDArray[Any]:
        """Reads at least one frame of a file, from `start` within it."""

    def _frames_of(self, array: Array, start: int, stop: int) -> NDArray[Any]:
        assert self.first
        ours, first = (
            f"{each.dtype.name} frames of {describe(each.shape[-2:])}"
            for each in (array, self.first.array)
        )
        if ours != first:
            raise LonghaulError(
                f"{array.label} holds {ours}, but the scan began with {first}. Save all alike."
            )
        return array.read(len(array.shape) - 2, start, stop)


def frames_in(array: Array) -> int:
    if len(array.shape) < 2 or array.dtype.kind not in "iuf":
        raise LonghaulError(
            f"{array.label} holds {array.dtype} of shape {array.shape}, which are not a detector's "
            "frames. Name those, with `array` or `members`."
        )
    return math.prod(array.without_channels().shape[:-2])
