"""Detects archive formats by content, and iterates over the members of tars and zips.

tarfile and zipfile parse the formats but do not extract. Their `extract` cannot stop or resume
inside a member, and would write a nested archive to disk before it was read.
"""

from longhaul.fetch.archives.member import Member, quoted
from longhaul.fetch.archives.tar import BLOCK_BYTES, is_tar_header, tar_members
from longhaul.fetch.archives.zip import is_zip, zip_members
from longhaul.fetch.compression import Stream, recognise_compression

__all__ = ["Member", "quoted", "recognise", "tar_members", "zip_members"]


def recognise(stream: Stream) -> str | None:
    """Return "tar", "zip", "7z", "rar" or a compression's name, or None for plain data."""
    head = stream.peek(BLOCK_BYTES)
    # Try tar first: it starts with a member's name, which may look like any magic number.
    if is_tar_header(head):
        return "tar"
    if is_zip(head):
        return "zip"
    if head.startswith(b"7z\xbc\xaf\x27\x1c"):
        return "7z"
    if head.startswith((b"Rar!\x1a\x07\x00", b"Rar!\x1a\x07\x01\x00")):
        return "rar"
    is_damaged_tar = head[257:265] in (b"ustar\x0000", b"ustar  \x00")
    return recognise_compression(stream) or ("tar" if is_damaged_tar else None)
