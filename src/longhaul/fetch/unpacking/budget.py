"""Limits on how much an archive may expand, as a defence against decompression bombs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from longhaul.fetch.compression import UnpackError
from longhaul.fetch.unpacking.names import SOURCE

MAX_NESTING = 8
# Starting a stream, block or extent costs about as much as copying this many bytes.
MIN_CHUNK_BYTES = 2**14


@dataclass
class Budget:
    """The members and bytes used so far across all nesting levels, and their limits."""

    label: str
    max_bytes: int
    max_members: int
    written_bytes: int = 0
    streamed_bytes: int = 0
    members: int = 0

    def check(self, members: int, size: int) -> None:
        """Raise if this many more members and bytes would exceed a limit."""
        if self.members + members > self.max_members:
            raise self.too_many_members()
        if self.written_bytes + size > self.max_bytes:
            raise self._too_large()

    def spend(self, members: int = 0, size: int = 0) -> None:
        self.check(members, size)
        self.members += members
        self.written_bytes += size

    def metered(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Limit the bytes passed between nesting levels. Some, like padding, are never written."""
        for chunk in chunks:
            self.streamed_bytes += max(len(chunk), MIN_CHUNK_BYTES)
            headers_and_padding = 2**24 + 2**16 * self.members
            if self.streamed_bytes > MAX_NESTING * self.max_bytes + headers_and_padding:
                raise self._too_large()
            yield chunk

    def too_many_members(self) -> UnpackError:
        return UnpackError(
            f"{SOURCE} holds more than the limit of {self.max_members:,} members. "
            f"If you trust it, raise {self.label}.max_members."
        )

    def _too_large(self) -> UnpackError:
        return UnpackError(
            f"{SOURCE} expands to more than the limit of {self.max_bytes / 1e9:.4g} GB "
            f"({self.max_bytes:,} bytes). If you trust it, raise {self.label}.max_expanded_gb."
        )
