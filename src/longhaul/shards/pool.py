"""Bounding how many shards of a dataset one process holds open."""

import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path

from longhaul.shards.format import Array, Indices
from longhaul.shards.manifest import Manifest
from longhaul.shards.reader import ShardReader

# Leaves room for several datasets under the usual limit of 1,024 descriptors.
MAX_OPEN_SHARDS = 128


class ReaderPool:
    """The readers of one dataset in one process. The least recently used let go of their files."""

    def __init__(self, folder: Path, manifest: Manifest) -> None:
        self.pid = os.getpid()
        self._readers = [
            ShardReader(folder / shard.file, shard, manifest.fields, fingerprint)
            for shard, fingerprint in zip(manifest.shards, manifest.fingerprints, strict=True)
        ]
        self._open: OrderedDict[int, ShardReader] = OrderedDict()
        self._lock = threading.Lock()

    def gather(self, number: int, rows: Indices, names: Sequence[str]) -> dict[str, Array]:
        """New arrays of shape (n, *field.shape), for `rows` of shape (n,) in shard `number`."""
        try:
            return self._readers[number].gather(rows, names)
        finally:
            # Counted after the read, so that a file reopened beside an eviction is counted too.
            self._count_open(number)

    def _count_open(self, number: int) -> None:
        with self._lock:
            self._open[number] = self._readers[number]
            self._open.move_to_end(number)
            if len(self._open) <= MAX_OPEN_SHARDS:
                return
            _, evicted = self._open.popitem(last=False)
        evicted.release()
