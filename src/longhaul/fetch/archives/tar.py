"""Reads a tar's members from a forward-only stream. tarfile parses the headers."""

import re
import tarfile
from collections.abc import Callable, Iterator
from typing import Any, cast

from longhaul.fetch.archives.member import Kind, Member, decode_name, quoted
from longhaul.fetch.compression import CHUNK_BYTES, Stream, UnpackError, damaged, discard

BLOCK_BYTES = tarfile.BLOCKSIZE
# Limits on one member's extended headers. A real one has a few dozen records at most.
_MAX_HEADER_BYTES, _MAX_RECORDS = 2**20, 1000
_GNU_FOLDER, _GNU_LABEL = b"D", b"V"
_KINDS: dict[bytes, Kind] = {
    **dict.fromkeys(tarfile.REGULAR_TYPES, "file"),
    tarfile.LNKTYPE: "hardlink",
    tarfile.SYMTYPE: "symlink",
    tarfile.DIRTYPE: "folder",
    _GNU_FOLDER: "folder",
}
_PAX_TYPES = (tarfile.XHDTYPE, tarfile.XGLTYPE, tarfile.SOLARIS_XHDTYPE)
_PAX_RECORD = re.compile(rb"(\d{1,10}) [^=]+=")


def is_tar_header(block: bytes) -> bool:
    # tarfile reads a blank checksum as 0, which raw data such as a mask can match by chance.
    if not re.match(rb" *[0-7]", block[148:156]):
        return False
    try:
        tarfile.TarInfo.frombuf(block, "latin-1", "strict")
    except tarfile.HeaderError:
        return False
    return True


def tar_members(stream: Stream, after_member: Callable[[], None]) -> Iterator[Member]:
    """Yield the members, calling `after_member` after each, at an offset that can be resumed."""
    while info := _Headers(stream).parse():
        extents = cast(list[tuple[int, int]] | None, info.sparse)
        size = info.size if extents is None else sum(length for _, length in extents)
        if size < 0:
            raise damaged(stream.name, "a tar header holds a negative size")
        # Links, folders and devices have no data, whatever size they state.
        size *= info.isreg() or info.type not in tarfile.SUPPORTED_TYPES
        data = Stream(stream.take(size), stream.name)
        if info.type != _GNU_LABEL:
            yield _member(info, data, extents)
        discard(data)
        stream.read(-size % BLOCK_BYTES)
        after_member()
    # Reading to the very end also makes the enclosing decompressor verify its checksum.
    stream.skip_zeros()
    if stream.peek(1):
        raise damaged(stream.name, "data follows the tar's end marker")


class _Headers:
    """Presents one member's headers to tarfile as a file, and limits how much it can read."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._start, self._last = stream, stream.position, b""
        self._records = 0

    def parse(self) -> tarfile.TarInfo | None:
        """Return the next member's header, or None at the end marker.

        Each member is parsed as the first of a new archive, because after the first member tarfile
        takes a truncated or corrupt header for the end.
        """
        try:
            archive = tarfile.TarFile(fileobj=cast(Any, self), encoding="utf-8")
        except RecursionError:
            raise self._too_large() from None
        except (tarfile.TarError, ValueError) as error:
            raise damaged(self._stream.name, f"a tar header is bad: {error!s:.80}") from None
        info = next(iter(archive), None)
        # `tar --incremental` stores a timestamp in the field that ustar uses for the name's prefix.
        if info and self._last[257:265] == tarfile.GNU_MAGIC and self._last[345]:
            info.name = info.name.removeprefix(self._last[345:356].decode("latin-1") + "/")
        return info

    def tell(self) -> int:
        return self._stream.position - self._start

    def read(self, size: int) -> bytes:
        # Newer Pythons read a long header 1 MiB at a time.
        if not 0 <= size < _MAX_HEADER_BYTES + BLOCK_BYTES - self.tell():
            raise self._too_large()
        is_pax = self._last[156:157] in _PAX_TYPES and is_tar_header(self._last)
        self._last = self._stream.read(size)
        if is_pax:
            self._check_pax(self._last.rstrip(b"\0"))
        return self._last

    def _check_pax(self, body: bytes) -> None:
        """Reject overlapping records and digit runs, which hang tarfile before Python 3.11.10."""
        at = 0
        while at < len(body):
            record = _PAX_RECORD.match(body, at)
            at += int(record[1]) if record else 0
            if not record or at <= record.end() or body[at - 1 : at] != b"\n":
                raise ValueError("malformed pax record")
            self._records += 1
            if self._records > _MAX_RECORDS:
                raise self._too_large()
        if re.search(rb"(?<!\d)\d{256}", body):
            raise ValueError("overlong number")

    def _too_large(self) -> UnpackError:
        return UnpackError(
            f"{self._stream.name} has a tar header of more than {_MAX_HEADER_BYTES >> 20} MiB or "
            f"{_MAX_RECORDS:,} records. "
            "Make the archive again, without such long names, attributes or sparse maps."
        )


def _member(info: tarfile.TarInfo, data: Stream, extents: list[tuple[int, int]] | None) -> Member:
    name, link = (
        decode_name(text.encode(errors="surrogateescape"), "latin-1")
        for text in (info.name, info.linkname)
    )
    kind = _KINDS.get(info.type, "special")
    if kind != "file":
        return Member(name, kind, link=link)
    if info.pax_headers.get("path", name).endswith("/") and not info.size:
        return Member(name, "folder")
    if extents is None and any(key.startswith("GNU.sparse.") for key in info.pax_headers):
        raise damaged(data.name, f"{quoted(name)} is in an unknown sparse format")
    if extents is None:
        return Member(name, kind, info.size, data)
    # Above 8 GiB of data, tarfile reports a sparse file's stored size instead of its real size.
    size = int(info.pax_headers.get("GNU.sparse.realsize", info.size))
    return Member(name, kind, size, _with_holes(data, extents, size))


def _with_holes(data: Stream, extents: list[tuple[int, int]], size: int) -> Iterator[bytes]:
    at = 0
    for offset, length in [*extents, (size, 0)]:
        start = offset if offset or length else at  # unused entries of the map are all zeros
        if not at <= start <= start + length <= size:
            raise damaged(data.name, "a sparse file's map is out of order")
        for hole in range(at, start, CHUNK_BYTES):
            yield bytes(min(CHUNK_BYTES, start - hole))
        # An empty extent also yields a chunk, so that the caller can limit their number.
        yield from data.take(length) if length else [b""]
        at = start + length
