"""Decides whether a download can resume without mixing two versions of a file."""

from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True)
class Version:
    """A file's size and HTTP validators, as its source reports them."""

    size: int | None = None
    etag: str | None = None
    last_modified: str | None = None

    @property
    def validator(self) -> str | None:
        """The ETag, or Last-Modified if the ETag is weak and so may not change with every byte."""
        is_strong = self.etag and not self.etag.startswith(("W/", "w/"))
        return self.etag if is_strong else self.last_modified


@dataclass(frozen=True)
class Resume:
    """A request for the bytes from `offset` on, of the file last seen as `version`."""

    offset: int
    version: Version
    has_checksum: bool

    def fits(self, offered: Version) -> bool:
        """Return whether the offered file is the same, or a checksum would catch a difference."""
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
        """Return the offset to read from, for a source that can seek: `offset`, or 0 to restart."""
        return self.offset if self.offset < (offered.size or 0) and self.fits(offered) else 0


@dataclass(frozen=True)
class Body:
    """A source's response: the file's bytes from `start` on."""

    start: int
    version: Version
    chunks: Iterator[bytes]
    # False if the end of `chunks` may be a dropped connection, or just the end of a range.
    is_delimited: bool = True
    is_encoded: bool = False  # whether it had a Content-Encoding, decoded or not


def plan_resume(
    held: int, version: Version, *, same_source: bool, has_checksum: bool
) -> Resume | None:
    """Return the request for the rest, or None if a mix of two files would go undetected."""
    if not held:
        return None
    if same_source and version.validator:
        return Resume(held, version, has_checksum)
    # Validators from one mirror mean nothing to another.
    return Resume(held, Version(version.size), has_checksum) if has_checksum else None
