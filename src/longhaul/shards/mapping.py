"""Memory-maps shards, verifies them against the manifest, and detects later changes to them."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards import arena
from longhaul.shards.format import (
    Array,
    Field,
    Indices,
    Shard,
    check_file,
    check_size,
    damaged,
    reading,
)
from longhaul.shards.layout import Layout, fingerprint, frame_pieces
from longhaul.shards.manifest import read_manifest

# A stat() costs more than copying a small sample. So a read stats all its shards only if it touches
# at most FEW_SHARDS. Otherwise it stats each at most once per STAT_EVERY_S, and only checks that
# the rest have not been truncated.
FEW_SHARDS = 4
STAT_EVERY_S = 1.0


@dataclass(frozen=True)
class Listing:
    """The parts of one or more manifests that a reader needs."""

    fields: Mapping[str, Field]
    files: Sequence[Path]
    shards: Sequence[Shard]
    layouts: Sequence[Layout]


@dataclass(frozen=True)
class MappedShard:
    content: Array
    stamp: tuple[int, int]  # inode and mtime in ns
    # each compressed array's chunk spans, once it has been read
    chunks: dict[str, Indices] = field(default_factory=dict)


class ShardChangedError(Exception):
    """A mapped file was replaced or modified, so its earlier checks are no longer valid."""


class MappedShards:
    """The shards that this process has mapped. None is unmapped while this object is alive."""

    def __init__(self, listing: Listing) -> None:
        count = len(listing.shards)
        self.mapped: dict[int, MappedShard] = {}
        sizes = [shard.bytes for shard in listing.shards]
        try:
            self.arena = arena.Arena(sizes)
        except (OSError, OverflowError) as error:
            raise LonghaulError(
                f"{listing.files[0].parent} cannot be mapped ({error}). It takes {sum(sizes):,} "
                "bytes of address space, though not of memory. Check the limits in `ulimit -a`."
            ) from error
        self._listing, self._names = listing, [os.fspath(path) for path in listing.files]
        self._next_stat_s = np.full(count, -np.inf)
        self._earliest_stat_s = -np.inf
        self._lock = threading.Lock()

    def prepare(self, shard_ids: Indices) -> None:
        """Map the given shards, or check that they are unchanged. `shard_ids` may have repeats."""
        touched = np.bincount(shard_ids).nonzero()[0]
        now_s = time.monotonic()
        if len(touched) > FEW_SHARDS:
            if now_s >= self._earliest_stat_s:
                for shard_id in touched[self._next_stat_s[touched] <= now_s].tolist():
                    self._map_or_stat(shard_id, now_s)
                self._earliest_stat_s = self._next_stat_s.min()
            if self.arena.are_intact(touched):
                return
        for shard_id in touched.tolist():
            self._map_or_stat(shard_id, now_s)

    def _map_or_stat(self, shard_id: int, now_s: float) -> None:
        if known := self.mapped.get(shard_id):
            try:
                status = os.stat(self._names[shard_id])
            except OSError:
                raise ShardChangedError(shard_id) from None
            stamp = (status.st_ino, status.st_mtime_ns)
            if stamp != known.stamp or status.st_size != len(known.content):
                raise ShardChangedError(shard_id)
        else:
            with self._lock:
                if shard_id not in self.mapped:
                    self._map(shard_id)
        self._next_stat_s[shard_id] = now_s + STAT_EVERY_S

    def _map(self, shard_id: int) -> None:
        listing = self._listing
        path, shard, layout = (
            listing.files[shard_id],
            listing.shards[shard_id],
            listing.layouts[shard_id],
        )
        if not os.path.exists(self._names[shard_id]) and _was_replaced(path):
            raise LonghaulError(
                f"{path} is gone: the dataset was refreshed and cleaned up after it had been "
                "opened here. Open it again."
            )
        check_file(path, shard)
        with reading(path), open(self._names[shard_id], "rb", buffering=0) as stream:
            status = os.fstat(stream.fileno())
            check_size(path, shard, status)
            content = self.arena.map(shard_id, stream.fileno())
        found = fingerprint(shard, listing.fields, layout.arrays, frame_pieces(content, layout))
        if found != layout.fingerprint:
            raise damaged(path, "is not the shard that the manifest describes, or has been altered")
        self.mapped[shard_id] = MappedShard(content, (status.st_ino, status.st_mtime_ns))


def _was_replaced(path: Path) -> bool:
    try:
        return path.name not in read_manifest(path.parent).files
    except LonghaulError:
        return False
