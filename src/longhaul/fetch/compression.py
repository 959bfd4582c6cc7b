"""Detects and decompresses gzip, bzip2, xz and zstd, strictly and in bounded memory.

The libraries' file readers are not used. They silently ignore trailing garbage or truncation. Some
report corruption as OSError, like a failing disk. And none says where each stream starts, which is
where an interrupted run resumes.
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

# Decoders copy their unused input, so feed them less than a chunk at a time.
_INPUT_BYTES = 2**17
_LZMA_MEMORY_BYTES = MAX_WINDOW_BYTES + 2**20
_ZSTD_FRAME = re.compile(rb"\x28\xb5\x2f\xfd")
_ZSTD_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")
# pzstd puts this skippable frame before each real one.
_PZSTD_PREFIX = b"\x50\x2a\x4d\x18\x04\x00\x00\x00"


class UnpackError(LonghaulError):
    """The archive or compressed file itself is bad, as opposed to the disk."""


class Stream:
    """A forward-only byte reader over `chunks`, with lookahead. `name` is for error messages."""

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
        """Return the next `size` bytes, or all that remain, without consuming them."""
        buffered = len(self._buffer) - self._at
        if buffered < size:
            parts = [self._buffer[self._at :]] if buffered else []
            while buffered < size and (chunk := next(self._chunks, b"")):
                parts.append(chunk)
                buffered += len(chunk)
                self._fetched += len(chunk)
            self._buffer, self._at = b"".join(parts), 0
        return self._buffer[self._at : self._at + size]

    def read_some(self, limit: int = CHUNK_BYTES) -> bytes:
        """Read up to `limit` bytes. The result is empty only at the end of the stream."""
        self.peek(1)
        data = self._buffer[self._at : self._at + limit]
        self._at += len(data)
        return data

    def unread(self, size: int) -> None:
        """Push back the last `size` bytes of the latest `read_some`."""
        self._at -= size

    def take(self, size: int) -> Iterator[bytes]:
        """Yield exactly `size` bytes in chunks, or raise if the stream ends first."""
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
    """Yield part of a file in chunks. Reads of several ranges of one file may be interleaved."""
    for at in range(start, start + size, CHUNK_BYTES):
        file.seek(at)
        yield file.read(min(CHUNK_BYTES, start + size - at))


def recognise_compression(stream: Stream) -> str | None:
    """Return the `DECODERS` key that matches the next bytes, or None."""
    head = stream.peek(10)
    if head.startswith(b"\x1f\x8b\x08") and _is_gzip(stream.peek(4096)):
        return "gzip"
    if re.match(rb"BZh[1-9].", head, re.DOTALL) and _is_bzip2_block(head[4:]):
        return "bzip2"
    if head.startswith(b"\xfd7zXZ\x00"):
        return "xz"
    return "zstd" if _is_zstd(stream) else None


def _is_gzip(head: bytes) -> bool:
    """Three magic bytes can occur by chance, so also need a usual header or decodable data."""
    flags, extra_flags, system = head[3:4], head[8:9], head[9:10]
    if not flags or flags >= b"\x20":
        return False
    if extra_flags in b"\x00\x02\x04" and (system <= b"\x13" or system == b"\xff"):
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
        if head == _PZSTD_PREFIX:
            return True
        # Lookahead costs memory, and a second skippable frame is proof enough.
        size = int.from_bytes(head[4:], "little")
        if size > 16 * CHUNK_BYTES:
            return False
        if at:
            return True
        at += 8 + size
    reserved_bit = len(head) > 4 and head[4] & 0x08
    return bool(_ZSTD_FRAME.match(head)) and not reserved_bit


def decoded(
    stream: Stream, compression: str, on_stream_start: Callable[[int], None] | None = None
) -> Iterator[bytes]:
    """Yield the content of all gzip members, bzip2 or xz streams, or zstd frames in `stream`.

    `on_stream_start` is called before each of them, with the number of bytes yielded so far. Each
    yields at least one chunk, possibly empty, so that the caller can limit their number.
    """
    produced = 0
    while stream.peek(1):
        if on_stream_start:
            on_stream_start(produced)
        for chunk in DECODERS[compression](stream):
            produced += len(chunk)
            yield chunk
        stream.skip_zeros()


class _Inflater:
    """Adapts zlib's decompressor to the interface that bz2's and lzma's share."""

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
        needs_input = decoder.needs_input
        data = stream.read_some(_INPUT_BYTES) if needs_input else b""
        try:
            output = decoder.decompress(data, CHUNK_BYTES)
        except (OSError, lzma.LZMAError, zlib.error) as error:  # bz2 raises OSError for bad data
            if "Memory usage limit" in str(error):
                raise _window_too_large(stream) from None
            raise damaged(stream.name, error) from None
        if needs_input and not (data or output or decoder.eof):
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
        if header == _PZSTD_PREFIX and not stream.peek(1):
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
    """Decode block by block: zstandard cannot cap its output, but a block gives at most 128 KiB."""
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
