"""Frames in a folder, to which a file is added for each frame or stack of frames."""

import heapq
import itertools
import math
import os
import re
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, natural_order
from longhaul.formats.members import member_name
from longhaul.formats.npy import ContiguousArray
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
# The folder is listed again after this many times as long as that took.
LISTING_REST = 20
_DIGITS = re.compile("[0-9]+")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})([^0-9]*)", re.DOTALL)


@dataclass(frozen=True)
class _Layout:
    """The bytes around an uncompressed frame. A file with the same ones need not be parsed again,
    which takes twenty times as long as reading it."""

    array: Array
    before: bytes
    after: bytes

    @classmethod
    def of(cls, array: Array) -> Self | None:
        if not isinstance(array, ContiguousArray) or array.fortran_order or len(array.shape) != 2:
            return None
        content, start = array.span.path.read_bytes(), array.span.offset
        stop = start + math.prod(array.shape) * array.dtype.itemsize
        return cls(array, content[:start], content[stop:])

    def frame_in(self, path: str) -> NDArray[Any] | None:
        shape, dtype = self.array.shape, self.array.dtype
        size = len(self.before) + math.prod(shape) * dtype.itemsize + len(self.after)
        # Unbuffered, it takes half as many system calls, and each of them waits for the GIL.
        with open(path, "rb", buffering=0) as file:
            content = file.read(size + 1)
        if (
            len(content) == size
            and content.startswith(self.before)
            and content.endswith(self.after)
        ):
            frame = np.ndarray((1, *shape), dtype, content, len(self.before))
            return frame.astype(dtype.newbyteorder("="))
        return None


class FolderFrames(GrowingFrames):
    def __init__(self, field: MembersField, files: ScanFiles) -> None:
        super().__init__()
        self._field, self._files, self._folder = field, files, files.paths[field.file]
        self._listed: set[str] = set()
        # Files in the scan's order, and their signatures. The first `_read_files` have been read.
        self._taken: list[tuple[str, int]] = []
        self._read_files, self._list_at_s = 0, -math.inf
        self._layout: _Layout | None = None
        # The other files: a heap in natural order, and each one's signature with its first time.
        self._queue: list[tuple[Any, str]] = []
        self._seen: dict[str, tuple[int | None, float]] = {}

    def poll(self, *, is_last: bool = False) -> None:
        self._put_back_changed()
        if (now_s := time.monotonic()) >= self._list_at_s or is_last:
            self._add(set(os.listdir(self._folder)) - self._listed)
            self._list_at_s = now_s + LISTING_REST * (time.monotonic() - now_s)
        else:
            self._add_next()
        now_s = time.monotonic()
        for name, (before, _) in self._seen.items():
            if (now := self._signature(name)) != before:
                self._seen[name] = now, now_s
        self.newest = self._folder / self._queue[0][1] if self._queue else self.newest
        while self._queue:
            name = self._queue[0][1]
            known, since_s = self._seen[name]
            if known is None:
                self._listed.remove(name)
            elif is_last or self._is_next(name, now_s - since_s):
                if is_last and not self.gap and (error := self._gap_before(name)):
                    self.gap = self.count, error
                self._take(name, known)
            else:
                return
            del self._seen[heapq.heappop(self._queue)[1]]
        if not self._taken:
            raise NotWrittenError(f"{self._folder} has no frames like {self._field.members}.")

    def identity(self) -> list[Any]:
        return [[name, self._signature(name)] for name, _ in self._taken]

    def _add_next(self) -> None:
        """Listing a large folder is slow, so between listings it looks for the next numbers.

        Those include any that later files had overtaken when it was last listed.
        """
        name = self._taken[-1][0] if self._taken else self._queue[0][1] if self._queue else ""
        if not (found := _numbered(name)):
            return
        (digits, before, after), new = found, set()
        for number in itertools.count(int(digits) + 1):
            name = f"{before}{number:0{len(digits)}}{after}"
            if name not in self._listed:
                if not os.path.isfile(self._path(name)):
                    break
                new.add(name)
        self._add(new)

    def _add(self, new: set[str]) -> None:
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
        is_first = not self._taken and int((_numbered(name) or "1")[0]) == 0
        if is_first or (self._taken and _step(self._taken[-1][0], name) == 1):
            return unchanged_s >= SETTLED_S
        if unchanged_s >= OVERTAKEN_S and (error := self._gap_before(name)):
            raise error
        return unchanged_s >= OVERTAKEN_S

    def _gap_before(self, name: str) -> NotWrittenError | None:
        names = [each for each, _ in self._taken[-2:]]
        if len(names) == 2 and _step(*names) == 1 and (_step(names[1], name) or 0) > 1:
            return NotWrittenError(f"{self._folder} has no file between {names[1]} and {name}.")
        return None

    def _take(self, name: str, known: int) -> None:
        first = self._taken[0][0] if self._taken else name
        if self._field.members == NUMBERED and _DIGITS.split(name) != _DIGITS.split(first):
            raise LonghaulError(
                f"{self._folder} has {first} and {name}, which are not named alike. Say which "
                "files are the frames, with `members`."
            )
        count = 1
        # Single images are opened only when they are read.
        if not (self._taken and self.first and len(self.first.array.shape) == 2):
            stack = self._stack(name)
            count = frames_in(stack.array)
            self.first = self.first if self._taken else stack
        self._taken.append((name, known))
        self._starts.append(self.count + count)

    def _read(self, number: int, start: int, stop: int) -> NDArray[Any]:
        name, known = self._taken[number]
        path, count = self._path(name), self._starts[number + 1] - self._starts[number]
        frames = self._layout.frame_in(path) if self._layout and count == 1 else None
        if frames is None:
            array = self._stack(name).array
            if frames_in(array) != count:
                raise LonghaulError(f"{path} is a stack among single frames. Save all alike.")
            frames, self._layout = self._frames_of(array, start, stop), _Layout.of(array)
        if self._signature(name) != known:
            self._layout = None
            raise NotWrittenError(f"{path} is being written.")
        self._read_files = max(self._read_files, number + 1)
        return frames

    def _stack(self, name: str) -> Stack:
        member, file = GrowingMember.at(self._folder / name), self._field.file
        require_closed(member.span(name))
        field = ArrayField(file=file, member=name, array=self._field.array)
        files = self._files.holding(file, {member_name(name): member})
        return open_stack(field, files, 2, "frames")

    def _path(self, name: str) -> str:
        """Joining a `Path` takes longer than a `stat`."""
        return f"{self._folder}/{name}"

    def _signature(self, name: str) -> int | None:
        """Hashed, since one is kept for every frame."""
        try:
            return hash(tuple(signature(self._path(name))))
        except FileNotFoundError:
            return None


@lru_cache(4)
def _numbered(name: str) -> tuple[str, str, str] | None:
    """Splits a name into the digits of its last number, and the text before and after them."""
    stem, suffix = os.path.splitext(name)
    found = _LAST_NUMBER.fullmatch(stem)
    return (found[2], found[1], found[3] + suffix) if found else None


def _step(before: str, after: str) -> int | None:
    """Returns the difference of two names' numbers, if they differ in nothing else."""
    one, other = _numbered(before), _numbered(after)
    return int(other[0]) - int(one[0]) if one and other and one[1:] == other[1:] else None
