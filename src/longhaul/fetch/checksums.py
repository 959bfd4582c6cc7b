"""Verifies downloaded bytes against the size and checksums that the config pins."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from longhaul.fetch.placeholders import HEAD_BYTES, placeholder_problem
from longhaul.preemption import Paused, Preemption
from longhaul.progress import Progress

CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Expected:
    """The pinned size and checksums. Checksums are lower-case hex."""

    size: int | None = None
    md5: str | None = None
    sha1: str | None = None
    sha256: str | None = None

    @property
    def checksums(self) -> dict[str, str]:
        pins = {"sha256": self.sha256, "sha1": self.sha1, "md5": self.md5}
        return {algorithm: value for algorithm, value in pins.items() if value is not None}


class Verifier:
    """Tracks the size, first bytes and hashes of a stream, to compare them with `Expected`."""

    def __init__(self, expected: Expected) -> None:
        self.size = 0
        self.head = b""
        self._expected = expected
        self._hashes = {
            algorithm: hashlib.new(algorithm, usedforsecurity=False)
            for algorithm in {"sha256", *expected.checksums}
        }

    @property
    def sha256(self) -> str:
        return self._hashes["sha256"].hexdigest()

    def add(self, chunk: bytes) -> None:
        self.size += len(chunk)
        self.head += chunk[: HEAD_BYTES - len(self.head)]
        for digest in self._hashes.values():
            digest.update(chunk)

    def add_file(self, path: Path, label: str, preemption: Preemption) -> None:
        with path.open("rb") as file, Progress(label, path.stat().st_size, "B") as progress:
            while chunk := file.read(CHUNK_BYTES):
                if preemption.should_stop():
                    raise Paused
                self.add(chunk)
                progress.advance(len(chunk))

    def problem(self) -> str | None:
        """Return why these bytes are not the expected file, or None if they are."""
        wrong_checksum = self._checksum_problem()
        is_verified = self._expected.checksums and not wrong_checksum
        not_data = None if is_verified else placeholder_problem(self.head)
        return not_data or size_problem(self._expected, self.size) or wrong_checksum

    def _checksum_problem(self) -> str | None:
        for algorithm, pinned in self._expected.checksums.items():
            if (actual := self._hashes[algorithm].hexdigest()) != pinned:
                return (
                    f"wrong {algorithm} checksum: expected {pinned}, got {actual}. "
                    f"Check the url; if this is the file that you want, correct {algorithm}."
                )
        return None


def size_problem(expected: Expected, size: int | None, *, at_least: bool = False) -> str | None:
    if size is None or expected.size in (None, size):
        return None
    return (
        f"wrong size: expected {expected.size} bytes, got {'at least ' if at_least else ''}{size}. "
        "Check the url; if this is the file that you want, correct size."
    )
