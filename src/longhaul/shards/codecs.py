"""Compresses and decompresses blocks, in the chunk format of HDF5's own filters.

h5py could do this, but its global lock would stop threads from working in parallel.
"""

import threading
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from longhaul.errors import LonghaulError
from longhaul.shards.format import Array, as_bytes, is_count

GZIP, LZF, ZSTD = "gzip", "lzf", "zstd"
# The filter ids registered with the HDF Group.
FILTERS = {GZIP: 1, LZF: 32000, ZSTD: 32015}
SHUFFLE, FLETCHER32 = 2, 3
DEFAULT_LEVELS = {GZIP: 4, ZSTD: 3}
HIGHEST_LEVELS = {GZIP: 9, ZSTD: 22}

Compression = str | Mapping[str, str | None] | None
Level = int | Mapping[str, int] | None

_thread_local = threading.local()


@dataclass(frozen=True)
class Codec:
    name: str
    level: int

    def storage(self) -> dict[str, Any]:
        """Return the keyword arguments for h5py's `create_dataset`."""
        if self.name == LZF:
            # Unlike gzip and zstd, lzf cannot detect corrupt input, so add a checksum.
            return {"shuffle": True, "compression": LZF, "fletcher32": True}
        if self.name == GZIP:
            return {"shuffle": True, "compression": GZIP, "compression_opts": self.level}
        options = {"compression": FILTERS[ZSTD], "compression_opts": (self.level,)}
        return options | {"shuffle": True, "allow_unknown_filter": True}

    def encode(self, block: Array) -> bytes:
        """Byte-shuffle and compress a block with gzip or zstd.

        HDF5's shuffle filter stores every number's first byte, then every second byte, and so on.
        """
        shuffled = as_bytes(block).reshape(-1, block.itemsize).T.tobytes()
        if self.name == GZIP:
            return zlib.compress(shuffled, self.level)
        return zstandard.ZstdCompressor(self.level).compress(shuffled)


def pipeline(name: str) -> list[int]:
    """Return the ids of the filters that `Codec.storage` sets, in order."""
    return [SHUFFLE, FILTERS[name], *[FLETCHER32] * (name == LZF)]


def decode(name: str, chunk: Array, size: int, itemsize: int) -> Array:
    """Decompress and unshuffle a gzip or zstd chunk into uint8 (size,).

    Corrupt input raises ValueError or gives wrong bytes, so the caller must check the CRC.
    """
    try:
        if name == GZIP:
            # Asking for one extra byte detects an oversized chunk without inflating all of it.
            content = zlib.decompressobj().decompress(chunk.data, size + 1)
        elif zstandard.frame_content_size(chunk.data) == size:
            if not hasattr(_thread_local, "zstd"):
                _thread_local.zstd = zstandard.ZstdDecompressor()
            content = _thread_local.zstd.decompress(chunk.data)
        else:
            raise ValueError("a chunk has the wrong size")
    except (zlib.error, zstandard.ZstdError) as error:
        raise ValueError(str(error)) from error
    planes = np.frombuffer(content, np.uint8).reshape(itemsize, size // itemsize)
    if itemsize == 1:
        return planes.reshape(-1)
    block = np.empty(size, np.uint8)
    # Several times faster than a transposed copy.
    for number, plane in enumerate(planes):
        block[number::itemsize] = plane
    return block


def choose_codecs(
    where: Path, names: Iterable[str], compression: Compression, level: Level
) -> dict[str, Codec]:
    """Return each compressed field's codec. Both options take one value or a dict by field."""
    names = list(names)
    chosen = _by_field(where, names, "compression", compression)
    levels = _by_field(where, names, "level", level)
    for codec in chosen.values():
        if codec is not None and codec not in list(FILTERS):
            raise LonghaulError(
                f"{where}: {codec!r} is not a compression. Use gzip, lzf or zstd, or leave it out."
            )
    levelled = [name for name in names if chosen.get(name) in HIGHEST_LEVELS]
    if level is not None and (
        set(levels) - set(levelled) if isinstance(level, Mapping) else not levelled
    ):
        raise LonghaulError(
            f"{where}: only gzip and zstd take a level. Use one of them, or leave the level out."
        )
    codecs = {name: Codec(LZF, 0) for name, codec in chosen.items() if codec == LZF}
    for name in levelled:
        codec = chosen[name]
        value = DEFAULT_LEVELS[codec] if levels.get(name) is None else levels[name]
        if not is_count(value, 1) or value > HIGHEST_LEVELS[codec]:
            raise LonghaulError(
                f"{where}: {value!r} is not a {codec} level. Use 1 to {HIGHEST_LEVELS[codec]}."
            )
        codecs[name] = Codec(codec, int(value))
    return codecs


def _by_field(where: Path, names: list[str], option: str, value: object) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    for name in value:
        if name not in names:
            raise LonghaulError(
                f"{where}: {option} names {name!r}, which is not a field. Use: {', '.join(names)}."
            )
    return value
