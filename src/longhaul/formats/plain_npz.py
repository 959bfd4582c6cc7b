"""Finds the arrays of an uncompressed .npz file, so that they can be read without unpacking it."""

import re
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from numpy.lib.format import MAGIC_PREFIX
from zlib_ng import zlib_ng

from longhaul.formats.spans import Span

# As `np.savez` names them. Any other archive is left to the decompress stage, with its checks.
NAME = re.compile(r"[A-Za-z0-9][\w-]{0,99}\.npy", re.ASCII)
MAX_ARRAYS = 1000
# A member's header ends with the lengths of its name and its extra field. Then those follow.
LOCAL_HEADER = struct.Struct("<4s22xHH")
ENCRYPTED = 0x1
READ_BYTES = 2**20


@dataclass(frozen=True)
class StoredArray:
    span: Span
    crc: int

    def is_intact(self, between: Callable[[], None]) -> bool:
        """Whether it has the checksum that the archive lists. `between` may raise, to stop."""
        crc, buffer = 0, memoryview(bytearray(READ_BYTES))
        with self.span.open() as stream:
            while count := stream.readinto(buffer):  # type: ignore[attr-defined]
                between()
                crc = zlib_ng.crc32(buffer[:count], crc)
        return crc == self.crc


def stored_arrays(path: Path) -> dict[str, StoredArray]:
    """By file name. It is empty unless the file holds uncompressed .npy files, and nothing else."""
    try:
        with zipfile.ZipFile(path) as archive:
            listed = archive.infolist()
        found = {each.filename: _located(path, each) for each in listed[:MAX_ARRAYS]}
    except Exception:  # A damaged zip raises errors of a dozen kinds.
        return {}
    arrays = {name: each for name, each in found.items() if each}
    return arrays if len(arrays) == len(listed) else {}


def _located(path: Path, member: zipfile.ZipInfo) -> StoredArray | None:
    whole, size = Span(path), member.file_size
    magic, *lengths = LOCAL_HEADER.unpack(whole.head(LOCAL_HEADER.size, member.header_offset))
    span = Span(path, member.header_offset + LOCAL_HEADER.size + sum(lengths), size)
    is_plain = (
        NAME.fullmatch(member.filename)
        and (member.compress_type, member.compress_size) == (zipfile.ZIP_STORED, size)
        and not member.flag_bits & ENCRYPTED
        and magic == b"PK\x03\x04"
        and span.offset + size <= whole.length()
        and span.head(len(MAGIC_PREFIX)) == MAGIC_PREFIX
    )
    return StoredArray(span, member.CRC) if is_plain else None
