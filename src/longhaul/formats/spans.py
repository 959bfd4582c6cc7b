"""Where a member's bytes lie: in a file of their own, or among others in a pack."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO


@dataclass(frozen=True, slots=True)
class Span:
    path: Path
    offset: int = 0
    size: int | None = None  # None for a whole file

    def length(self) -> int:
        return self.path.stat().st_size if self.size is None else self.size

    def head(self, count: int) -> bytes:
        with self.path.open("rb", buffering=0) as stream:
            stream.seek(self.offset)
            return stream.read(count if self.size is None else min(count, self.size))

    def open(self) -> BinaryIO:
        return self.path.open("rb") if self.size is None else io.BytesIO(self.head(self.size))
