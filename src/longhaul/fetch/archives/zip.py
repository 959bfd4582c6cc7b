"""Reads a zip's members. zipfile parses the central directory and the headers."""

import copy
import itertools
import stat
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import BinaryIO

from longhaul.fetch.archives.member import Kind, Member, decode_name, quoted
from longhaul.fetch.compression import (
    CHUNK_BYTES,
    Stream,
    UnpackError,
    damaged,
    decode_deflate,
    decode_lzma,
    decoded,
    read_range,
)

_MAX_LINK_BYTES = 4096
_LOCAL_HEADER_BYTES = 30
_ENCRYPTED, _HAS_END_MARKER, _UTF8 = 0x41, 0x02, 0x800
_COMPRESSIONS = {zipfile.ZIP_BZIP2: "bzip2", 93: "zstd", 95: "xz"}
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_LZMA, *_COMPRESSIONS)
_KINDS: dict[int, Kind] = {
    stat.S_IFLNK: "symlink",
    stat.S_IFBLK: "special",
    stat.S_IFCHR: "special",
    stat.S_IFIFO: "special",
    stat.S_IFSOCK: "special",
}


def is_zip(head: bytes) -> bool:
    if head.startswith((b"PK\x05\x06" + bytes(16), b"PK\x07\x08PK\x03\x04")):  # Empty, or split.
        return True
    if not head.startswith(b"PK\x03\x04"):
        return False
    if len(head) < _LOCAL_HEADER_BYTES:
        return head[4:5] < b"\x64" and head[9:10] <= b"\0"
    version, method, name_size = struct.unpack_from("<4xB3xH16xH", head)
    return bool(version < 100 and method < 100 and name_size > 0)


def zip_members(
    file: BinaryIO,
    name: str,
    check_limits: Callable[[int, int], None],
    skip: int,
    after_member: Callable[[], None],
) -> Iterator[Member]:
    """Yield the members after the first `skip`. `after_member` is called after each.

    `check_limits` is called with their number and declared total size before any is read.
    """
    with _open_checked(file, name, lambda count: check_limits(count - skip, 0)) as archive:
        for info in archive.infolist():
            _check_supported(info, name)
        left = archive.infolist()[skip:]
        check_limits(len(left), sum(info.file_size for info in left))
        for info in left:
            yield _member(archive, info, f"{quoted(_name(info))} in {name}")
            after_member()


def _open_checked(
    file: BinaryIO, name: str, check_limits: Callable[[int], None]
) -> zipfile.ZipFile:
    """Open the zip and check it against its end record, which zipfile neither checks nor exposes.

    Unchecked, zipfile would open a zip stored inside a truncated one, skip entries that a corrupt
    entry overlaps, and load any number of entries.
    """
    with _as_unpack_error(name):
        end = zipfile._EndRecData(file)  # type: ignore[attr-defined]
        count, size, start = end[4:7] if end else (0, 0, 0)
        if not end or start + size > file.seek(0, 2):
            raise zipfile.BadZipFile("it has no directory; it may be one part of a split zip")
        check_limits(sum(chunk.count(b"PK\x01\x02") for chunk in read_range(file, start, size)))
        archive = zipfile.ZipFile(file)
    infos = archive.infolist()
    if (
        archive.start_dir != start
        or (len(infos) - count) % 2**16  # Writers without zip64 let the count wrap around.
        or sum(info.compress_size for info in infos) > start
        or any(info.header_offset + info.compress_size > start for info in infos)
    ):
        raise damaged(name, "the zip's directory does not add up")
    return archive


@contextmanager
def _as_unpack_error(name: str) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, EOFError, NotImplementedError, ValueError, struct.error) as error:
        raise damaged(name, f"{error!s:.200}" or "it ends too early") from None


def _name(info: zipfile.ZipInfo) -> str:
    name = info.orig_filename
    # Many tools write UTF-8 without setting the flag for it.
    return name if info.flag_bits & _UTF8 else decode_name(name.encode("cp437"), "cp437")


def _check_supported(info: zipfile.ZipInfo, name: str) -> None:
    if info.flag_bits & _ENCRYPTED:
        raise UnpackError(
            f"{quoted(_name(info))} in {name} is encrypted. "
            "Decrypt the zip yourself, and give the result as the source."
        )
    if info.compress_type not in _METHODS:
        known_as = " (Deflate64)" if info.compress_type == 9 else ""
        raise UnpackError(
            f"{quoted(_name(info))} in {name} uses zip method {info.compress_type}{known_as}, "
            "which is not supported. Make the archive again, as a plain zip or a tar."
        )


def _member(archive: zipfile.ZipFile, info: zipfile.ZipInfo, name: str) -> Member:
    chunks = _verified(_decoded(Stream(_raw_bytes(archive, info, name), name), info), info, name)
    mode = info.external_attr >> 16 if info.create_system in (3, 19) else 0  # Unix and macOS.
    path, kind = _name(info), _KINDS.get(stat.S_IFMT(mode), "file")
    if kind == "symlink":
        if max(info.file_size, info.compress_size) > _MAX_LINK_BYTES:
            raise damaged(name, "it is a link with an impossibly long target")
        return Member(path, kind, link=decode_name(b"".join(chunks), "cp437"))
    if not info.file_size and (path.endswith(("/", "\\")) or stat.S_ISDIR(mode)):
        return Member(path, "folder")
    return Member(path, kind, info.file_size, chunks)


def _raw_bytes(archive: zipfile.ZipFile, info: zipfile.ZipInfo, name: str) -> Iterator[bytes]:
    """Yield the member's bytes, still compressed.

    zipfile would expand bzip2 or LZMA in memory without limit, and cannot read xz, or zstd before
    Python 3.14.
    """
    stored = copy.copy(info)
    stored.compress_type, stored.file_size = zipfile.ZIP_STORED, info.compress_size
    del stored.CRC
    with _as_unpack_error(name), archive.open(stored) as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def _decoded(packed: Stream, info: zipfile.ZipInfo) -> Iterable[bytes]:
    if info.compress_type == zipfile.ZIP_STORED or not info.compress_size:
        return packed
    if info.compress_type == zipfile.ZIP_DEFLATED:
        return decode_deflate(packed)
    if info.compress_type == zipfile.ZIP_LZMA:
        # Rewrite zip's header as that of a .lzma file, where all ones mean "has an end marker".
        size = 2**64 - 1 if info.flag_bits & _HAS_END_MARKER else info.file_size
        header = packed.read(9)[4:] + size.to_bytes(8, "little")
        return decode_lzma(Stream(itertools.chain([header], packed), packed.name))
    return decoded(packed, _COMPRESSIONS[info.compress_type])


def _verified(chunks: Iterable[bytes], info: zipfile.ZipInfo, name: str) -> Iterator[bytes]:
    size = crc = 0
    for chunk in chunks:
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
        if size > info.file_size:
            break
        yield chunk
    if (size, crc) != (info.file_size, info.CRC):
        raise damaged(name, "its size or CRC is not what the zip declares")
