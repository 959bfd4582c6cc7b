"""Recognising packed files by their content, and listing the members of tars and zips.

The headers are parsed here because the standard readers are too trusting. tarfile takes a cut or
a damaged header for the end, and reads extended headers of any size. zipfile takes a cut zip for
the zip stored inside it, and expands a bzip2 or LZMA member in memory without bound.
"""

import itertools
import os
import re
import stat
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, Literal

from longhaul.errors import LonghaulError
from longhaul.fetch.compression import (
    CHUNK_BYTES,
    Stream,
    damaged,
    decode_deflate,
    decode_lzma,
    decoded,
    discard,
    read_range,
    recognise_compression,
)

Kind = Literal["file", "folder", "symlink", "hardlink", "special"]

_BLOCK_BYTES = 512
_MAX_HEADER_BYTES = 2**20
_MAX_LINK_BYTES = 4096


@dataclass(frozen=True)
class Member:
    """One entry, named as its archive names it. Read `chunks` before asking for the next."""

    name: str
    kind: Kind
    size: int = 0
    chunks: Iterable[bytes] = ()
    link: str = ""


def recognise(stream: Stream) -> str | None:
    """One of "tar", "zip", "7z", "rar" and the compressions; None for plain data."""
    head = stream.peek(_BLOCK_BYTES)
    # A tar begins with a member's name, which may look like anything: so it is tried first.
    if _is_tar_header(head):
        return "tar"
    if _is_zip(head):
        return "zip"
    if head.startswith(b"7z\xbc\xaf\x27\x1c"):
        return "7z"
    if head.startswith((b"Rar!\x1a\x07\x00", b"Rar!\x1a\x07\x01\x00")):
        return "rar"
    is_damaged_tar = head[257:265] in (b"ustar\x0000", b"ustar  \x00")
    return recognise_compression(stream) or ("tar" if is_damaged_tar else None)


def quoted(name: str) -> str:
    """A member's name, made safe and short enough for a message."""
    return repr(name if len(name) <= 200 else f"{name[:100]}…{name[-100:]}")


def _text(name: bytes, fallback_encoding: str) -> str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name.decode(fallback_encoding)


# ---- tar ----

_TAR_KINDS: dict[bytes, Kind] = {
    b"0": "file",
    b"\0": "file",
    b"7": "file",
    b"S": "file",
    b"1": "hardlink",
    b"2": "symlink",
    b"5": "folder",
    b"D": "folder",
}
_LONG_NAME_KEYS = {b"L": b"path", b"K": b"linkpath"}
_PAX_KEYS = {
    b"path",
    b"linkpath",
    b"size",
    b"GNU.sparse.name",
    b"GNU.sparse.major",
    b"GNU.sparse.realsize",
    b"GNU.sparse.size",
}
_PAX_RECORD = re.compile(rb"(\d{1,10}) ([^=]+)=")


def _is_tar_header(block: bytes) -> bool:
    stated = re.fullmatch(rb" *([0-7]+)[ \0]*", block[148:156])
    if not stated or len(block) < _BLOCK_BYTES:
        return False
    summed = block[:148] + b" " * 8 + block[156:]
    checksum = int(stated[1], 8)
    # Some old tars summed signed bytes.
    return checksum == sum(summed) or checksum == sum(struct.unpack("512b", summed))


def tar_members(stream: Stream) -> Iterator[Member]:
    while found := _next_tar_header(stream):
        header, extended = found
        size = _tar_data_size(stream, header, extended)
        data = Stream(stream.take(size), stream.name)
        yield _tar_member(header, extended, size, data)
        discard(data)
        stream.read(-size % _BLOCK_BYTES)
    # Reading to the very end also makes the compression around the tar verify its checksum.
    stream.skip_zeros()
    if stream.peek(1):
        raise damaged(stream.name, "data follows the tar's end marker")


def _next_tar_header(stream: Stream) -> tuple[bytes, dict[bytes, bytes]] | None:
    """A member's header with the pax and GNU records that extend it; None at the end marker."""
    extended: dict[bytes, bytes] = {}
    while (header := stream.read(_BLOCK_BYTES)) != bytes(_BLOCK_BYTES) or extended:
        if not _is_tar_header(header):
            raise damaged(stream.name, "a tar header fails its checksum")
        flag = header[156:157]
        if flag not in b"xXgLKV":
            return header, extended
        size = _tar_number(stream, header[124:136])
        _check_header_size(stream, size)
        body = stream.read(size + -size % _BLOCK_BYTES)[:size]
        if flag in _LONG_NAME_KEYS:
            extended[_LONG_NAME_KEYS[flag]] = _until_nul(body)
        elif flag in b"xX":
            extended.update(_pax_records(stream, body))
    return None


def _check_header_size(stream: Stream, size: int) -> None:
    if size > _MAX_HEADER_BYTES:
        raise LonghaulError(
            f"{stream.name} has a tar header of more than {_MAX_HEADER_BYTES >> 20} MiB. "
            "Make the archive again, without such long names, attributes or sparse maps."
        )


def _pax_records(stream: Stream, body: bytes) -> Iterator[tuple[bytes, bytes]]:
    at = 0
    while at < len(body):
        record = _PAX_RECORD.match(body, at)
        at += int(record[1]) if record else 0
        if not record or at <= record.end() or body[at - 1 : at] != b"\n":
            raise damaged(stream.name, "a pax header is malformed")
        if record[2] in _PAX_KEYS:
            yield record[2], body[record.end() : at - 1]


def _tar_data_size(stream: Stream, header: bytes, extended: dict[bytes, bytes]) -> int:
    if header[156:157] in b"123456":  # These have no data, whatever size they state.
        return 0
    if b"size" in extended:
        return _decimal(stream, extended[b"size"])
    size = _tar_number(stream, header[124:136])
    if header[156:157] == b"S":
        size += _BLOCK_BYTES * _count_sparse_blocks(stream, header)
    return size


def _tar_member(header: bytes, extended: dict[bytes, bytes], size: int, data: Stream) -> Member:
    short_name = _until_nul(header[:100])
    if header[257:263] == b"ustar\0" and header[345]:
        short_name = _until_nul(header[345:500]) + b"/" + short_name
    name = _text(extended.get(b"GNU.sparse.name") or extended.get(b"path") or short_name, "latin-1")
    kind = _TAR_KINDS.get(header[156:157], "special")
    if kind != "file":
        link = extended.get(b"linkpath") or _until_nul(header[157:257])
        return Member(name, kind, link=_text(link, "latin-1"))
    if name.endswith("/") and not size:
        return Member(name, "folder")
    if sparse := _sparse_layout(header, extended, data):
        size, extents = sparse
        return Member(name, kind, size, _with_holes(data, extents, size))
    return Member(name, kind, size, data)


def _count_sparse_blocks(stream: Stream, header: bytes) -> int:
    """How many blocks continue a GNU sparse map. Each ends with a flag that another follows."""
    count, more = 0, bool(header[482])
    while more:
        count += 1
        _check_header_size(stream, count * _BLOCK_BYTES)
        more = stream.peek(count * _BLOCK_BYTES)[count * _BLOCK_BYTES - 8 :][:1] > b"\0"
    return count


def _sparse_layout(
    header: bytes, extended: dict[bytes, bytes], data: Stream
) -> tuple[int, list[int]] | None:
    """A sparse file's true size, and its extents as offset, length, offset, length and so on."""
    if header[156:157] == b"S":
        table, more = bytearray(header[386:482]), header[482]
        while more:
            block = data.read(_BLOCK_BYTES)
            table += block[:504]
            more = block[504]
        fields = (bytes(table[at : at + 12]) for at in range(0, len(table), 12))
        extents = [_tar_number(data, field) for field in fields if any(field)]
        return _tar_number(data, header[483:495]), extents
    if extended.get(b"GNU.sparse.major") == b"1":
        return _decimal(data, extended.get(b"GNU.sparse.realsize", b"")), _pax_extents(data)
    if b"GNU.sparse.size" in extended:
        raise LonghaulError(
            f"{data.name} uses tar's sparse format 0, which is not supported. "
            "Make the archive again without --sparse-version."
        )
    return None


def _pax_extents(data: Stream) -> list[int]:
    """Read the map that precedes the data: a count, then two lines for each extent."""
    text = bytearray(data.read(_BLOCK_BYTES))
    wanted = 1 + 2 * _decimal(data, bytes(text.partition(b"\n")[0]))
    lines = text.count(b"\n")
    while lines < wanted:
        _check_header_size(data, len(text))
        block = data.read(_BLOCK_BYTES)
        lines += block.count(b"\n")
        text += block
    return [_decimal(data, line) for line in bytes(text).split(b"\n")[1:wanted]]


def _with_holes(data: Stream, extents: list[int], size: int) -> Iterator[bytes]:
    at = 0
    for start, length in [*zip(extents[::2], extents[1::2], strict=False), (size, 0)]:
        if not at <= start <= size - length:
            raise damaged(data.name, "a sparse file's map is out of order")
        for hole in range(at, start, CHUNK_BYTES):
            yield bytes(min(CHUNK_BYTES, start - hole))
        yield from data.take(length)
        at = start + length


def _tar_number(stream: Stream, field: bytes) -> int:
    if field[0] == 0x80:  # GNU's form for 8 GiB and more.
        return int.from_bytes(field[1:], "big")
    digits = _until_nul(field).strip()
    if not re.fullmatch(rb"[0-7]*", digits):
        raise damaged(stream.name, "a tar header holds a bad number")
    return int(digits or b"0", 8)


def _decimal(stream: Stream, digits: bytes) -> int:
    if not digits.isdigit() or len(digits) > 30:
        raise damaged(stream.name, "a pax header holds a bad number")
    return int(digits)


def _until_nul(field: bytes) -> bytes:
    return field.partition(b"\0")[0]


# ---- zip ----

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_DIRECTORY_ENTRY = struct.Struct("<4sxB2xHH4xIIIHHH4xII")
_END = struct.Struct("<4s6xHIIH")
_END64 = struct.Struct("<4s28xQQQ")
_END64_LOCATOR = struct.Struct("<4s4xQ4x")
_STORED, _DEFLATE, _LZMA = 0, 8, 14
_ZIP_COMPRESSIONS = {12: "bzip2", 93: "zstd", 95: "xz"}
_ZIP_KINDS: dict[int, Kind] = {
    stat.S_IFLNK: "symlink",
    stat.S_IFBLK: "special",
    stat.S_IFCHR: "special",
    stat.S_IFIFO: "special",
    stat.S_IFSOCK: "special",
}


@dataclass(frozen=True)
class _ZipDirectory:
    count: int
    size: int
    start: int


@dataclass(frozen=True)
class _ZipEntry:
    raw_name: bytes
    unix_mode: int
    flags: int
    method: int
    crc: int
    size: int
    packed_size: int
    start: int

    @property
    def name(self) -> str:
        # Many tools write UTF-8 without setting the flag for it.
        return _text(self.raw_name, "cp437")


def _is_zip(head: bytes) -> bool:
    if head.startswith((b"PK\x05\x06" + bytes(16), b"PK\x07\x08PK\x03\x04")):  # Empty, or split.
        return True
    if not head.startswith(b"PK\x03\x04"):
        return False
    if len(head) < _LOCAL_HEADER.size:
        return head[4:5] < b"\x64" and head[9:10] <= b"\0"
    version, method, name_size = struct.unpack_from("<4xB3xH16xH", head)
    return bool(version < 100 and method < 100 and name_size > 0)


def zip_members(file: BinaryIO, name: str, expect: Callable[[int, int], None]) -> Iterator[Member]:
    """`expect` hears the number of members and their declared bytes before any is read."""
    directory = _find_zip_directory(file, name)
    count = size = packed_size = 0
    for entry in _zip_entries(file, name, directory):
        _check_supported(entry, name)
        count, size, packed_size = count + 1, size + entry.size, packed_size + entry.packed_size
    # Writers without zip64 let the count wrap around.
    if (count - directory.count) % 2**16 or packed_size > directory.start:
        raise damaged(name, "the zip's directory does not add up")
    expect(count, size)
    for entry in _zip_entries(file, name, directory):
        yield _zip_member(file, entry, f"{quoted(entry.name)} in {name}")


def _find_zip_directory(file: BinaryIO, name: str) -> _ZipDirectory:
    size = file.seek(0, os.SEEK_END)
    tail_start = file.seek(max(0, size - _END.size - 2**16))
    tail = file.read()
    at = len(tail) - _END.size + 4
    while at > 0 and (at := tail.rfind(b"PK\x05\x06", 0, at)) >= 0:
        *_, comment_size = _END.unpack_from(tail, at)
        end = at + _END.size + comment_size
        is_last = end <= len(tail) and not any(tail[end:])
        if is_last and (directory := _directory_before(file, tail_start + at)):
            return directory
    raise damaged(name, "the zip's directory is missing, as it also is in a part of a split zip")


def _directory_before(file: BinaryIO, end: int) -> _ZipDirectory | None:
    """What the end record at `end` describes, unless it belongs to a zip stored in this one."""
    _, count, size, start, _ = _unpack_at(file, end, _END)
    if end >= _END64_LOCATOR.size + _END64.size:
        magic, end64 = _unpack_at(file, end - _END64_LOCATOR.size, _END64_LOCATOR)
        if magic == b"PK\x06\x07" and end64 + _END64.size <= end:
            magic, count, size, start = _unpack_at(file, end64, _END64)
            end = end64 if magic == b"PK\x06\x06" else -1
    return _ZipDirectory(count, size, start) if start + size == end else None


def _unpack_at(file: BinaryIO, at: int, layout: struct.Struct) -> tuple[Any, ...]:
    file.seek(at)
    return layout.unpack(file.read(layout.size))


def _zip_entries(file: BinaryIO, name: str, directory: _ZipDirectory) -> Iterator[_ZipEntry]:
    stream = Stream(read_range(file, directory.start, directory.size), name)
    while stream.peek(1):
        fields = _DIRECTORY_ENTRY.unpack(stream.read(_DIRECTORY_ENTRY.size))
        magic, system, flags, method, crc, packed_size, size, *lengths, attributes, start = fields
        raw_name, extra, _comment = (stream.read(length) for length in lengths)
        size, packed_size, start = _widened(extra, [size, packed_size, start])
        if magic != b"PK\x01\x02" or start + _LOCAL_HEADER.size + packed_size > directory.start:
            raise damaged(name, "the zip's directory holds a bad entry")
        mode = attributes >> 16 if system in (3, 19) else 0  # Unix and macOS.
        yield _ZipEntry(raw_name, mode, flags, method, crc, size, packed_size, start)


def _widened(extra: bytes, numbers: list[int]) -> list[int]:
    """Replace the numbers that overflowed 32 bits by those in the zip64 extra field."""
    at = 0
    while at + 4 <= len(extra):
        tag, size = struct.unpack_from("<HH", extra, at)
        if tag == 1:
            body = extra[at + 4 : at + 4 + size]
            wide = iter(struct.unpack_from(f"<{len(body) // 8}Q", body))
            return [next(wide, number) if number == 2**32 - 1 else number for number in numbers]
        at += 4 + size
    return numbers


def _check_supported(entry: _ZipEntry, name: str) -> None:
    if entry.flags & 0x41:
        raise LonghaulError(
            f"{quoted(entry.name)} in {name} is encrypted. "
            "Decrypt the zip yourself, and give the result as the source."
        )
    if entry.method not in (_STORED, _DEFLATE, _LZMA, *_ZIP_COMPRESSIONS):
        known_as = " (Deflate64)" if entry.method == 9 else ""
        raise LonghaulError(
            f"{quoted(entry.name)} in {name} uses zip method {entry.method}{known_as}, "
            "which is not supported. Make the archive again, as a plain zip or a tar."
        )


def _zip_member(file: BinaryIO, entry: _ZipEntry, name: str) -> Member:
    magic, name_size, extra_size = _unpack_at(file, entry.start, _LOCAL_HEADER)
    if magic != b"PK\x03\x04" or file.read(name_size) != entry.raw_name:
        raise damaged(name, "its header and the zip's directory disagree")
    data_start = entry.start + _LOCAL_HEADER.size + name_size + extra_size
    packed = Stream(read_range(file, data_start, entry.packed_size), name)
    chunks = _verified(_zip_content(packed, entry), entry, name)
    kind = _ZIP_KINDS.get(stat.S_IFMT(entry.unix_mode), "file")
    if kind == "symlink":
        if entry.size > _MAX_LINK_BYTES:
            raise damaged(name, "it is a link with an impossibly long target")
        return Member(entry.name, kind, link=_text(b"".join(chunks), "cp437"))
    if not entry.size and (entry.name.endswith(("/", "\\")) or stat.S_ISDIR(entry.unix_mode)):
        return Member(entry.name, "folder")
    return Member(entry.name, kind, entry.size, chunks)


def _zip_content(packed: Stream, entry: _ZipEntry) -> Iterable[bytes]:
    if entry.method == _STORED or not entry.packed_size:
        return packed
    if entry.method == _DEFLATE:
        return decode_deflate(packed)
    if entry.method == _LZMA:
        # Rewrite zip's header as that of a .lzma file, where all ones mean "has an end marker".
        size = 2**64 - 1 if entry.flags & 0x02 else entry.size
        header = packed.read(9)[4:] + size.to_bytes(8, "little")
        return decode_lzma(Stream(itertools.chain([header], packed), packed.name))
    return decoded(packed, _ZIP_COMPRESSIONS[entry.method])


def _verified(chunks: Iterable[bytes], entry: _ZipEntry, name: str) -> Iterator[bytes]:
    size = crc = 0
    for chunk in chunks:
        size, crc = size + len(chunk), zlib.crc32(chunk, crc)
        if size > entry.size:
            break
        yield chunk
    if (size, crc) != (entry.size, entry.crc):
        raise damaged(name, "its size or CRC is not what the zip declares")
