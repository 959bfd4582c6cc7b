"""Reuses prepared samples when files are appended to a dataset.

The last part then gets longer, and so has a new key. The samples that it already held are copied
from the shorter part instead of being recomputed, and so are the results of later steps.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from longhaul.prepare.parts import Part
from longhaul.prepare.samples import Batch
from longhaul.schema import checksum
from longhaul.shards import Shard
from longhaul.shards.reader import open_unlisted
from longhaul.store.parts import PartPool


def extending(part: Part, pool: PartPool) -> Part:
    """Returns `part`, changed to copy its first samples from a shorter one if the pool has any."""
    if pool.record(part.key) or not (found := _shorter(part, pool)):
        return part
    key, record = found
    shard = Shard(**record)
    reader, fields = open_unlisted(pool.file(key, record), shard)

    def make(start: int, stop: int) -> Batch:
        if stop - part.start > shard.samples:
            return part.make(start, stop)
        batch = reader.gather(np.arange(start, stop) - part.start, fields)
        # Otherwise the whole shorter part stays mapped, and counts towards the job's memory.
        reader.release()
        return batch

    return replace(part, make=make)


def record_growth(parts: Sequence[Part], pool: PartPool) -> None:
    """Records which shard each part grew from, and the last part's length, for later runs."""
    for part in parts:
        found, grown = _shorter(part, pool), pool.record(part.key)
        if found and grown and found[1]["samples"] < grown["samples"]:
            earlier = {name: found[1][name] for name in ("sha256", "samples")}
            pool.remember(_growth_key(grown["sha256"]), earlier)
    if parts[-1].key_of_first:
        pool.remember(_start_key(parts[-1]), {"samples": parts[-1].stop})


def _shorter(part: Part, pool: PartPool) -> tuple[str, dict[str, Any]] | None:
    return next(
        ((k, record) for k in _shorter_keys(part, pool) if (record := pool.record(k))), None
    )


def _shorter_keys(part: Part, pool: PartPool) -> Iterator[str]:
    """Yields the keys of parts that are a prefix of this one, longest first."""
    if part.key_of_first and (fact := pool.fact(_start_key(part))) and fact["samples"] < part.stop:
        yield part.key_of_first(fact["samples"])
    sha256 = part.source
    while sha256 and part.key_in and (fact := pool.fact(_growth_key(sha256))):
        sha256 = fact["sha256"]
        if key := part.key_in(fact["sha256"], fact["samples"]):
            yield key


def _start_key(part: Part) -> str:
    return checksum(["starts as", part.key_of_first and part.key_of_first(part.batch_size)])


def _growth_key(sha256: str) -> str:
    return checksum(["grew from", sha256])
