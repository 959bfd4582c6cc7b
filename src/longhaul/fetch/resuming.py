"""Deciding whether the bytes that a source offers continue the bytes already held."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Version:
    """What a source says of its file, by which a change to the file shows."""

    size: int | None = None
    etag: str | None = None
    last_modified: str | None = None

    @property
    def validator(self) -> str | None:
        """What would change with any byte of the file. A weak ETag does not promise that."""
        is_strong = self.etag and not self.etag.startswith(("W/", "w/"))
        return self.etag if is_strong else self.last_modified


@dataclass(frozen=True)
class Resume:
    """A wish for the bytes from `offset` on, of the file that was seen as `version`."""

    offset: int
    version: Version
    has_checksum: bool

    def fits(self, offered: Version) -> bool:
        """Whether the offered file is the same one, or a checksum would show that it is not."""
        held = self.version
        pairs = [
            (held.size, offered.size),
            (held.etag, offered.etag),
            (held.last_modified, offered.last_modified),
        ]
        if any(None not in (old, new) and old != new for old, new in pairs):
            return False
        return self.has_checksum or held.validator in (offered.etag, offered.last_modified)

    def start_in(self, offered: Version) -> int:
        """Where to read from, in a source that can start anywhere."""
        return self.offset if self.offset < (offered.size or 0) and self.fits(offered) else 0


@dataclass(frozen=True)
class Body:
    """A source's answer: the file's bytes from `start` on."""

    start: int
    version: Version
    chunks: Iterator[bytes]
    # False where the end of `chunks` may be a cut, or the end of only a part of the file.
    marks_its_end: bool = True
    is_encoded: bool = False  # whether it came with a Content-Encoding, undone or not


def plan_resume(
    held: int, version: Version, *, same_source: bool, has_checksum: bool
) -> Resume | None:
    """How to ask for the rest, or None if nothing would show a splice of two files."""
    if not held:
        return None
    if same_source and version.validator:
        return Resume(held, version, has_checksum)
    # One mirror's validators mean nothing to another.
    return Resume(held, Version(version.size), has_checksum) if has_checksum else None
