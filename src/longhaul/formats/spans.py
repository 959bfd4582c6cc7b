"""`Span`: the location of a member's bytes, either a whole file or a range within a pack."""

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Protocol

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer


class Linking(Protocol):
    def linked(self, target: str, where: str) -> "Span":
        """Return the file that a link in this one names. `where` names the link in errors."""


@dataclass(frozen=True, slots=True)
class Span:
    path: Path
    offset: int = 0
    size: int | None = None  # None for a whole file
    links: Linking | None = field(default=None, compare=False, repr=False)
    # Whether it may be read while it is being written. Otherwise a short file is a damaged one.
    may_grow: bool = field(default=False, compare=False)

    def length(self) -> int:
        return self.path.stat().st_size if self.size is None else self.size

    def head(self, count: int, start: int = 0) -> bytes:
        with self.path.open("rb") as stream:
            stream.seek(self.offset + start)
            return stream.read(count if self.size is None else min(count, self.size - start))

    def open(self) -> BinaryIO:
        if self.size is None:
            return self.path.open("rb")
        return io.BufferedReader(_Window(self.path, self.offset, self.size))


class _Window(io.RawIOBase):
    """A read-only file object for a byte range of a file."""

    def __init__(self, path: Path, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._position = io.FileIO(path), offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if self._position >= self._size:
            return 0
        self._file.seek(self._offset + self._position)
        count = (
            self._file.readinto(memoryview(buffer).cast("B")[: self._size - self._position]) or 0
        )
        self._position += count
        return count

    def readall(self) -> bytes:
        self._file.seek(self._offset + min(self._position, self._size))
        pieces = []
        while piece := self._file.read(max(self._size - self._position, 0)):
            pieces.append(piece)
            self._position += len(piece)
        return b"".join(pieces)

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()
