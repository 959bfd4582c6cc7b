"""Recognising and reading gzip, bzip2, xz and zstd, strictly and in bounded memory.

The libraries' own file readers are not used: they pass over trailing damage or a cut in silence,
some report corruption as OSError, which could not be told from a failing disk, and none says where
a stream starts, which is where a stopped unpacking goes on.
"""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import BinaryIO

import zstandard

from longhaul.errors import LonghaulError

CHUNK_BYTES = 2**20
# Enough for every preset of xz and zstd, and for `zstd --long`.
MAX_WINDOW_BYTES = 256 * 2**20

# Decoders copy the input that they have not used, so they get less than a chunk at a time.
_INPUT_BYTES = 2**17
_LZMA_MEMORY_BYTES = MAX_WINDOW_BYTES + 2**20
_ZSTD_FRAME = re.compile(rb"\x28\xb5\x2f\xfd")
_ZSTD_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
# pzstd puts this skippable frame before each real one.
_PZSTD_ANNOUNCEMENT = b"\x50\x2a\x4d\x18\x04\x00\x00\x00"


class UnpackError(LonghaulError):
    """A fault of the packed file itself."""


class Stream:
    """Bytes that are read once, front to back. Errors call them `name`."""

    def __init__(self, chunks: Iterable[bytes], name: str, position: int = 0) -> None:
        """`position` is how many bytes came before the first of `chunks`."""
        self.name, self._fetched = name, position
        self._chunks = filter(None, chunks)
        self._buffer = b""
        self._at = 0

    @property
    def position(self) -> int:
        return self._fetched - (len(self._buffer) - self._at)

    def peek(self, size: int) -> bytes:
        """The next `size` bytes, or all that remain, without consuming them."""
        held = len(self._buffer) - self._at
        if held < size:
            parts = [self._buffer[self._at :]] if held else []
            while held < size and (chunk := next(self._chunks, b"")):
                parts.append(chunk)
                held += len(chunk)
                self._fetched += len(chunk)
            self._buffer, self._at = b"".join(parts), 0
        return self._buffer[self._at : self._at + size]

    def read_some(self, limit: int = CHUNK_BYTES) -> bytes:
        """Up to `limit` bytes; none only at the end."""
        self.peek(1)
        data = self._buffer[self._at : self._at + limit]
        self._at += len(data)
        return data

    def unread(self, size: int) -> None:
        """Give back the tail of the last `read_some`."""
        self._at -= size

    def take(self, size: int) -> Iterator[bytes]:
        """Exactly `size` bytes, in chunks."""
        while size:
            chunk = self.read_some(min(size, CHUNK_BYTES))
            if not chunk:
                raise self.cut_off()
            size -= len(chunk)
            yield chunk

    def read(self, size: int) -> bytes:
        return b"".join(self.take(size))

    def skip_zeros(self) -> None:
        while self.peek(1) == b"\0":
            self.unread(len(self.read_some(_INPUT_BYTES).lstrip(b"\0")))

    def __iter__(self) -> Iterator[bytes]:
        return iter(self.read_some, b"")

    def cut_off(self) -> UnpackError:
        return damaged(self.name, "it ends too early")


def damaged(name: str, detail: object) -> UnpackError:
    return UnpackError(
        f"{name} is cut off or corrupt ({detail}). "
        "Get a whole copy from its publisher, or make the archive again."
    )


def discard(chunks: Iterable[bytes]) -> None:
    for _ in chunks:
        pass


def read_range(file: BinaryIO, start: int, size: int) -> Iterator[bytes]:
    """Part of a file, in chunks. Several ranges of one file may be read in turns."""
    for at in range(start, start + size, CHUNK_BYTES):
        file.seek(at)
        yield file.read(min(CHUNK_BYTES, start + size - at))


def recognise_compression(stream: Stream) -> str | None:
    """The key in `DECODERS` that the next bytes call for, if any."""
    head = stream.peek(10)
    if head.startswith(b"\x1f\x8b\x08") and _is_gzip(stream.peek(4096)):
        return "gzip"
    if re.match(rb"BZh[1-9].", head, re.DOTALL) and _is_bzip2_block(head[4:]):
        return "bzip2"
    if head.startswith(b"\xfd7zXZ\x00"):
        return "xz"
    return "zstd" if _is_zstd(stream) else None


def _is_gzip(head: bytes) -> bool:
    """Three magic bytes turn up by chance, so the header must be usual or the data must decode."""
    flags, effort, system = head[3:4], head[8:9], head[9:10]
    if not flags or flags >= b"\x20":
        return False
    if effort in b"\x00\x02\x04" and (system <= b"\x13" or system == b"\xff"):
        return True
    try:
        return bool(zlib.decompressobj(31).decompress(head, CHUNK_BYTES))
    except zlib.error:
        return False


def _is_bzip2_block(head: bytes) -> bool:
    return b"1AY&SY".startswith(head) or b"\x17\x72\x45\x38\x50\x90".startswith(head)


def _is_zstd(stream: Stream) -> bool:
    at = 0
    while _ZSTD_SKIPPABLE_FRAME.match(head := stream.peek(at + 8)[at:]):
        if head == _PZSTD_ANNOUNCEMENT:
            return True
        # Looking ahead costs memory, and a second skippable frame is proof enough.
        size = int.from_bytes(head[4:], "little")
        if size > 16 * CHUNK_BYTES:
            return False
        if at:
            return True
        at += 8 + size
    reserved_bit = len(head) > 4 and head[4] & 0x08
    return bool(_ZSTD_FRAME.match(head)) and not reserved_bit


def decoded(
    stream: Stream, compression: str, starting: Callable[[int], None] | None = None
) -> Iterator[bytes]:
    """The content of all the gzip members, bzip2 or xz streams, or zstd frames in `stream`.

    `starting` is called before each of those, with the number of bytes given so far. Each gives
    at least one chunk, if only an empty one, so that the caller can bound their number.
    """
    given = 0
    while stream.peek(1):
        if starting:
            starting(given)
        for chunk in DECODERS[compression](stream):
            given += len(chunk)
            yield chunk
        stream.skip_zeros()


class _Inflater:
    """zlib's decompressor, with the interface that those of bz2 and lzma share."""

    def __init__(self, wbits: int) -> None:
        self._zlib = zlib.decompressobj(wbits)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        output = self._zlib.decompress(self._zlib.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._zlib.eof, self._zlib.unused_data
        self.needs_input = not self._zlib.unconsumed_tail
        return output


def _decode(
    stream: Stream, decoder: _Inflater | bz2.BZ2Decompressor | lzma.LZMADecompressor
) -> Iterator[bytes]:
    while not decoder.eof:
        hungry = decoder.needs_input
        data = stream.read_some(_INPUT_BYTES) if hungry else b""
        try:
            output = decoder.decompress(data, CHUNK_BYTES)
        except (OSError, lzma.LZMAError, zlib.error) as error:  # No disk is touched here.
            if "Memory usage limit" in str(error):
                raise _window_too_large(stream) from None
            raise damaged(stream.name, error) from None
        if hungry and not (data or output or decoder.eof):
            raise stream.cut_off()
        yield output
    stream.unread(len(decoder.unused_data))


def decode_deflate(stream: Stream) -> Iterator[bytes]:
    return _decode(stream, _Inflater(-15))


def decode_lzma(stream: Stream) -> Iterator[bytes]:
    return _decode(stream, lzma.LZMADecompressor(lzma.FORMAT_ALONE, _LZMA_MEMORY_BYTES))


def _decode_zstd(stream: Stream) -> Iterator[bytes]:
    if _ZSTD_SKIPPABLE_FRAME.match(stream.peek(4)):
        header = stream.read(8)
        discard(stream.take(int.from_bytes(header[4:], "little")))
        if header == _PZSTD_ANNOUNCEMENT and not stream.peek(1):
            raise stream.cut_off()
        yield b""
        return
    if not _ZSTD_FRAME.match(stream.peek(4)):
        raise damaged(stream.name, "a zstd frame has no header")
    try:
        yield from _decode_zstd_frame(stream)
    except zstandard.ZstdError as error:
        if "too much memory" in str(error):
            raise _window_too_large(stream) from None
        raise damaged(stream.name, error) from None


def _decode_zstd_frame(stream: Stream) -> Iterator[bytes]:
    """zstandard cannot cap its output, so it is fed by the block, which gives 128 KiB at most."""
    decoder = zstandard.ZstdDecompressor(max_window_size=MAX_WINDOW_BYTES).decompressobj()
    header = stream.read(zstandard.frame_header_size(stream.peek(18)))
    decoder.decompress(header)
    last = False
    while not last:
        fields = int.from_bytes(stream.peek(3), "little")
        last, repeats_one_byte = bool(fields & 1), fields >> 1 & 3 == 1
        yield decoder.decompress(stream.read(3 + (1 if repeats_one_byte else fields >> 3)))
    if header[4] & 0x04:  # A checksum follows.
        yield decoder.decompress(stream.read(4))
    if not decoder.eof:
        raise stream.cut_off()


def _window_too_large(stream: Stream) -> UnpackError:
    return UnpackError(
        f"{stream.name} needs a window of more than {MAX_WINDOW_BYTES >> 20} MiB to decompress, "
        "or is corrupt. Compress it again with a standard preset."
    )


DECODERS: dict[str, Callable[[Stream], Iterator[bytes]]] = {
    "gzip": lambda stream: _decode(stream, _Inflater(31)),
    "bzip2": lambda stream: _decode(stream, bz2.BZ2Decompressor()),
    "xz": lambda stream: _decode(stream, lzma.LZMADecompressor(lzma.FORMAT_XZ, _LZMA_MEMORY_BYTES)),
    "zstd": _decode_zstd,
}
