"""The positions of a growing scan. Only new rows are read, by the rules of a finished file."""

import io
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.arrays import Array
from longhaul.formats.hdf5 import Hdf5Array
from longhaul.formats.hdf5_tree import opened
from longhaul.formats.headers import NoTableError
from longhaul.formats.members import Member
from longhaul.formats.npy import LoadedArray
from longhaul.formats.signatures import format_of
from longhaul.formats.spans import Span
from longhaul.prepare.fields import ArrayField
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.positions import read_positions
from longhaul.prepare.samples import POSITIONS
from longhaul.prepare.stacks import Stack
from longhaul.tables import LINES_BEFORE_HEADER
from longhaul.watch.files import GrowingMember, NotWrittenError, ScanChanged, ScanFiles, is_closed
from longhaul.watch.written import begun, is_fill

# The rows of an array that are read at once.
WINDOW = 2**13
# A table's header, and enough rows to recognise it by, lie within this many lines.
HEAD_LINES = LINES_BEFORE_HEADER + 20


class GrowingPositions:
    def __init__(self, field: ArrayField, files: ScanFiles, *, were_lengths: bool) -> None:
        self._were_lengths = were_lengths  # in training
        self._field, self._files, self._member = field, files, files.find(field)
        self.values: NDArray[np.float64] = np.zeros((0, 2))  # in pixels
        self.geometry: Geometry | None = None  # that converted them, if they were lengths
        # Of a table: its first lines with their number of rows; the rows and bytes read; the last.
        self._head: tuple[bytes, int] | None = None
        self._rows, self._offset, self._end = 0, 0, b""

    def poll(self, frames: Stack) -> None:
        """Adds the positions that are completely written."""
        span = self._member.span(POSITIONS)
        if format_of(span) == "text":
            try:
                self._poll_table(span, frames)
            except NoTableError:
                raise NotWrittenError(f"{span.path} has no row of numbers.") from None
            return
        is_open = format_of(span) == "HDF5" and not is_closed(span)
        with suppress(_NotInRows):
            while self._poll_rows(frames) >= WINDOW - 1:
                pass
            return
        values = self._read(self._member, frames)
        # An array that was made whole at the start ends in zeros or NaN.
        written = np.flatnonzero(np.nan_to_num(values).any(axis=1))
        self._extend(0, values[: written[-1] + 1 - is_open if len(written) else 0])

    def finish(self, frames: Stack) -> None:
        """Reads the whole file as a finished one, whose last line needs no line end."""
        span = self._member.span(POSITIONS)
        if format_of(span) == "HDF5" and not is_closed(span):
            self.poll(frames)
        else:
            self.values = self._read(self._member, frames)

    def _poll_rows(self, frames: Stack) -> int:
        """Returns the number of rows read. The first is the last one known, in case it changed."""
        start, counts = max(len(self.values) - 1, 0), list[int]()
        window = _Window(self._member.path, "", name=self._member.name, start=start, counts=counts)
        values = self._read(window, frames)
        if not counts or len(values) != WINDOW:
            raise _NotInRows
        self._extend(start, values[: min(counts)])
        return min(counts)

    def _poll_table(self, span: Span, frames: Stack) -> None:
        line_end = _line_end(span.head(2**16))
        unread = span.head(span.length(), self._offset - len(self._end))
        if not unread.startswith(self._end):
            # It is being written again from its start.
            self._head, self._offset, self._end = None, 0, b""
            unread = span.head(span.length())
        lines = unread[len(self._end) :]
        if not (lines := lines[: lines.rfind(line_end) + len(line_end)] * (line_end in lines)):
            return
        offset, values = self._offset + len(lines), None
        if self._head:
            # After an error, the whole table may settle an ambiguity, or gives the line's number.
            with suppress(LonghaulError):
                values = self._parse(self._head[0] + lines, frames)[self._head[1] :]
                self._extend(self._rows, values)
                self._rows += len(values)
        if values is None:
            whole = span.head(offset)
            self._extend(0, values := self._parse(whole, frames))
            self._rows = len(values)
            ends = re.finditer(re.escape(line_end), whole)
            if last := next(islice(ends, HEAD_LINES, None), None):
                self._head = whole[: last.end()], len(self._parse(whole[: last.end()], frames))
        self._offset, self._end = offset, lines[-256:]

    def _parse(self, content: bytes, frames: Stack) -> NDArray[np.float64]:
        return self._read(_Text(self._member.path, "", content=content), frames)

    def _read(self, member: Member, frames: Stack) -> NDArray[np.float64]:
        files = self._files.holding(self._field.file, {SINGLE_MEMBER: member})
        found = read_positions(self._field, files, frames, POSITIONS)
        if self._were_lengths and not (found.geometry or self._field.unit):
            raise LonghaulError(
                f"{self._member.path} states no unit of length, but the model's positions had one. "
                "State it, as in --config positions='{unit: um}', or px."
            )
        self.geometry = found.geometry
        return found.values.reshape(-1, 2)

    def _extend(self, start: int, values: NDArray[np.float64]) -> None:
        """Takes the positions from number `start`, of which the first may be known."""
        known = self.values[start : start + len(values)]
        if not np.allclose(known, values[: len(known)], rtol=0, atol=1e-6, equal_nan=True):
            raise ScanChanged
        self.values = np.concatenate([self.values, values[len(known) :]])


def _line_end(head: bytes) -> bytes:
    """Returns the bytes that end a line, in the encoding of a text that starts like this."""
    encodings = ("utf_32_le", "utf_32_be", "utf_16_le", "utf_16_be", "utf_8")
    for end in (character.encode(name) for character in "\n\r" for name in encodings):
        if any(found.start() % len(end) == 0 for found in re.finditer(re.escape(end), head)):
            return end
    return b"\n"


@dataclass(frozen=True, slots=True)
class _Bytes(Span):
    content: bytes = b""

    def length(self) -> int:
        return len(self.content)

    def head(self, count: int, start: int = 0) -> bytes:
        return self.content[start : start + count]

    def open(self) -> BinaryIO:
        return io.BytesIO(self.content)


@dataclass(frozen=True)
class _Text(Member):
    """Some complete lines of a table."""

    content: bytes = b""

    def span(self, where: str) -> Span:
        return _Bytes(self.path, content=self.content)


class _NotInRows(Exception):
    """The positions are not in an HDF5 dataset that has a row for each frame."""


@dataclass(frozen=True)
class _Window(GrowingMember):
    """An HDF5 file whose datasets are cut to `WINDOW` rows from `start`, or padded to that many.

    Each one that is opened adds its number of written rows to `counts`.
    """

    start: int = 0
    counts: list[int] = field(default_factory=list)

    def open(self, array: str | None, where: str, *, planning: bool = False) -> Array:
        whole = super().open(array, where)
        if not isinstance(whole, Hdf5Array) or len(whole.shape) not in (1, 2):
            raise _NotInRows
        is_open = not is_closed(whole.span)
        with opened(whole.span, where) as root:
            dataset = root.item[whole.name]
            fill, (length, *widths) = dataset.fillvalue, dataset.maxshape
            if widths and (widths[0] is None or (length in (1, 2, 3) and widths[0] > 3)):
                raise _NotInRows
            count = min(begun(dataset, 1, self.start), whole.shape[0], self.start + WINDOW)
        rows = whole.read(1, min(self.start, count), count)
        # A row's coordinates may be written one at a time.
        is_partial = is_open and len(rows) and is_fill(rows[-1].ravel()[:2], fill).any()
        self.counts.append(len(rows) - bool(is_partial))
        padded = np.zeros((WINDOW, *rows.shape[1:]), rows.dtype)
        padded[: len(rows)] = rows
        return LoadedArray(padded.shape, padded.dtype, padded, unit=whole.unit)
