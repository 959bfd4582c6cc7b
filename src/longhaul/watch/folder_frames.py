"""Frames in a folder, to which a file is added for each frame or stack of frames."""

import heapq
import os
import re
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import natural_order
from longhaul.formats.members import member_name
from longhaul.prepare.fields import ArrayField, MembersField
from longhaul.prepare.stacks import NON_IMAGE_SUFFIXES, Stack, open_stack
from longhaul.store.digests import signature
from longhaul.watch.files import (
    GrowingMember,
    NotWrittenError,
    ScanChanged,
    ScanFiles,
    require_closed,
)
from longhaul.watch.frames import OVERTAKEN_S, GrowingFrames, frames_in

# The default `members`. It leaves out names such as dark.tif and frame_7.tif.part.
NUMBERED = "*[0-9]*"
SUFFIXES = (".tif", ".tiff", ".png", ".npy", ".h5", ".hdf5", ".nxs", ".cxi")
# A file is read once it has not changed for this long. This many are checked again afterwards.
SETTLED_S, RECHECKED = 0.1, 64
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)", re.DOTALL)


class FolderFrames(GrowingFrames):
    def __init__(self, field: MembersField, files: ScanFiles) -> None:
        super().__init__()
        self._field, self._files, self._folder = field, files, files.paths[field.file]
        self._listed: set[str] = set()
        # Files in the scan's order, and their signatures. The first `_read_files` have been read.
        self._taken: list[tuple[str, list[int]]] = []
        self._read_files = 0
        # The other files: a heap in natural order, and each one's signature with its first time.
        self._queue: list[tuple[Any, str]] = []
        self._seen: dict[str, tuple[list[int] | None, float]] = {}

    def poll(self, *, is_last: bool = False) -> None:
        self._put_back_changed()
        self._list()
        now_s = time.monotonic()
        for name, (before, _) in self._seen.items():
            if (now := self._signature(name)) != before:
                self._seen[name] = now, now_s
        while self._queue:
            name = self._queue[0][1]
            known, since_s = self._seen[name]
            if known is None:
                self._listed.remove(name)
            elif is_last or self._is_next(name, now_s - since_s):
                self._take(name, known)
            else:
                return
            del self._seen[heapq.heappop(self._queue)[1]]
        if not self._taken:
            raise NotWrittenError(f"{self._folder} has no frames like {self._field.members}.")

    def identity(self) -> list[Any]:
        return [[name, self._signature(name)] for name, _ in self._taken]

    def _list(self) -> None:
        new = set(os.listdir(self._folder)) - self._listed
        self._listed |= new
        others = {os.path.abspath(path) for path in self._files.paths.values()}
        members = {member_name(name): GrowingMember.at(self._folder / name) for name in new}
        files = self._files.holding(self._field.file, members)
        # It raises if none of them matches.
        with suppress(LonghaulError):
            for _, member in files.matching(self._field.file, self._field.members):
                name, suffix = member.path.name, member.path.suffix.lower()
                is_kind = suffix in SUFFIXES or self._field.members != NUMBERED
                if is_kind and suffix not in NON_IMAGE_SUFFIXES and member.name not in others:
                    self._enqueue(name)
        if self._taken and self._queue and self._queue[0] < natural_order(self._taken[-1][0]):
            raise ScanChanged

    def _enqueue(self, name: str) -> None:
        heapq.heappush(self._queue, natural_order(name))
        self._seen[name] = None, 0.0

    def _put_back_changed(self) -> None:
        """A writer may pause in the middle of a file."""
        recent = range(max(self._read_files - RECHECKED, 0), len(self._taken))
        for number in recent[: 2 * RECHECKED]:
            name, known = self._taken[number]
            if self._signature(name) != known:
                if number < self._read_files or not number:
                    raise ScanChanged
                for name, _ in self._taken[number:]:
                    self._enqueue(name)
                del self._taken[number:], self._starts[number + 1 :]
                return

    def _is_next(self, name: str, unchanged_s: float) -> bool:
        """Files may arrive out of order. Once their numbers count up by one, a gap must fill."""
        names = [*(each for each, _ in self._taken[-2:]), name]
        steps = [_step(*pair) for pair in pairwise(names)]
        self.newest = self._folder / name
        if steps[-1:] == [1] or (not steps and (_numbered(name) or [None])[0] == 0):
            return unchanged_s >= SETTLED_S
        if unchanged_s >= OVERTAKEN_S and steps[:1] == [1] and steps[-1]:
            raise NotWrittenError(f"{self._folder} has no file between {names[1]} and {name}.")
        return unchanged_s >= OVERTAKEN_S

    def _take(self, name: str, known: list[int]) -> None:
        self.newest, count = self._folder / name, 1
        # Single images are opened only when they are read.
        if not (self._taken and self.first and len(self.first.array.shape) == 2):
            stack = self._stack(name)
            count = frames_in(stack.array)
            self.first = self.first if self._taken else stack
        self._taken.append((name, known))
        self._starts.append(self.count + count)

    def _read(self, number: int, start: int, stop: int) -> NDArray[Any]:
        name, known = self._taken[number]
        array = self._stack(name).array
        frames = self._frames_of(array, start, stop)
        if self._signature(name) != known:
            raise NotWrittenError(f"{array.label} is being written.")
        if frames_in(array) != self._starts[number + 1] - self._starts[number]:
            raise LonghaulError(f"{array.label} is a stack among single frames. Save all alike.")
        self._read_files = max(self._read_files, number + 1)
        return frames

    def _stack(self, name: str) -> Stack:
        member, file = GrowingMember.at(self._folder / name), self._field.file
        require_closed(member.span(name))
        field = ArrayField(file=file, member=name, array=self._field.array)
        files = self._files.holding(file, {member_name(name): member})
        return open_stack(field, files, 2, "frames")

    def _signature(self, name: str) -> list[int] | None:
        with suppress(FileNotFoundError):
            return signature(self._folder / name)
        return None


def _numbered(name: str) -> tuple[int, str, str] | None:
    """Splits a name into its last number, and the text before and after that."""
    found = _LAST_NUMBER.fullmatch(Path(name).stem)
    return (int(found[2]), found[1], found[3]) if found else None


def _step(before: str, after: str) -> int | None:
    """Returns the difference of two names' numbers, if they differ in nothing else."""
    one, other = _numbered(before), _numbered(after)
    return other[0] - one[0] if one and other and one[1:] == other[1:] else None
