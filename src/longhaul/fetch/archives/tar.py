"""Reading a tar: ustar, GNU and pax, with their sparse files."""

import re
import struct
from collections.abc import Callable, Iterator

from longhaul.fetch.archives.member import Kind, Member, decode_name
from longhaul.fetch.compression import (
    CHUNK_BYTES,
    Stream,
    UnpackError,
    damaged,
    discard,
)

BLOCK_BYTES = 512
_MAX_HEADER_BYTES = 2**20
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


def is_tar_header(block: bytes) -> bool:
    stated = re.fullmatch(rb" *([0-7]+)[ \0]*", block[148:156])
    if not stated or len(block) < BLOCK_BYTES:
        return False
    summed = block[:148] + b" " * 8 + block[156:]
    checksum = int(stated[1], 8)
    # Some old tars summed signed bytes.
    return checksum == sum(summed) or checksum == sum(struct.unpack("512b", summed))


def tar_members(stream: Stream, passed: Callable[[], None]) -> Iterator[Member]:
    """`passed` is called after each member, with `stream` where reading could start anew."""
    while found := _next_tar_header(stream):
        header, extended = found
        size = _tar_data_size(stream, header, extended)
        data = Stream(stream.take(size), stream.name)
        yield _tar_member(header, extended, size, data)
        discard(data)
        stream.read(-size % BLOCK_BYTES)
        passed()
    # Reading to the very end also makes the compression around the tar verify its checksum.
    stream.skip_zeros()
    if stream.peek(1):
        raise damaged(stream.name, "data follows the tar's end marker")


def _next_tar_header(stream: Stream) -> tuple[bytes, dict[bytes, bytes]] | None:
    """A member's header with the pax and GNU records that extend it; None at the end marker."""
    extended: dict[bytes, bytes] = {}
    while (header := stream.read(BLOCK_BYTES)) != bytes(BLOCK_BYTES) or extended:
        if not is_tar_header(header):
            raise damaged(stream.name, "a tar header fails its checksum")
        flag = header[156:157]
        if flag not in b"xXgLKV":
            return header, extended
        size = _tar_number(stream, header[124:136])
        _check_header_size(stream, size)
        body = stream.read(size + -size % BLOCK_BYTES)[:size]
        if flag in _LONG_NAME_KEYS:
            extended[_LONG_NAME_KEYS[flag]] = _until_nul(body)
        elif flag in b"xX":
            extended.update(_pax_records(stream, body))
    return None


def _check_header_size(stream: Stream, size: int) -> None:
    if size > _MAX_HEADER_BYTES:
        raise UnpackError(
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
        size += BLOCK_BYTES * _count_sparse_blocks(stream, header)
    return size


def _tar_member(header: bytes, extended: dict[bytes, bytes], size: int, data: Stream) -> Member:
    short_name = _until_nul(header[:100])
    if header[257:263] == b"ustar\0" and header[345]:
        short_name = _until_nul(header[345:500]) + b"/" + short_name
    name = decode_name(
        extended.get(b"GNU.sparse.name") or extended.get(b"path") or short_name, "latin-1"
    )
    kind = _TAR_KINDS.get(header[156:157], "special")
    if kind != "file":
        link = extended.get(b"linkpath") or _until_nul(header[157:257])
        return Member(name, kind, link=decode_name(link, "latin-1"))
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
        _check_header_size(stream, count * BLOCK_BYTES)
        more = stream.peek(count * BLOCK_BYTES)[count * BLOCK_BYTES - 8 :][:1] > b"\0"
    return count


def _sparse_layout(
    header: bytes, extended: dict[bytes, bytes], data: Stream
) -> tuple[int, list[int]] | None:
    """A sparse file's true size, and its extents as offset, length, offset, length and so on."""
    if header[156:157] == b"S":
        table, more = bytearray(header[386:482]), header[482]
        while more:
            block = data.read(BLOCK_BYTES)
            table += block[:504]
            more = block[504]
        fields = (bytes(table[at : at + 12]) for at in range(0, len(table), 12))
        extents = [_tar_number(data, field) for field in fields if any(field)]
        return _tar_number(data, header[483:495]), extents
    if extended.get(b"GNU.sparse.major") == b"1":
        return _decimal(data, extended.get(b"GNU.sparse.realsize", b"")), _pax_extents(data)
    if b"GNU.sparse.size" in extended:
        raise UnpackError(
            f"{data.name} uses tar's sparse format 0, which is not supported. "
            "Make the archive again without --sparse-version."
        )
    return None


def _pax_extents(data: Stream) -> list[int]:
    """Read the map that precedes the data: a count, then two lines for each extent."""
    text = bytearray(data.read(BLOCK_BYTES))
    wanted = 1 + 2 * _decimal(data, bytes(text.partition(b"\n")[0]))
    lines = text.count(b"\n")
    while lines < wanted:
        _check_header_size(data, len(text))
        block = data.read(BLOCK_BYTES)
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
