"""A dataset's last part grows with its members. What it held before is copied, not made again."""

from dataclasses import replace

import numpy as np

from longhaul.prepare.parts import Part
from longhaul.prepare.samples import Batch
from longhaul.schema import checksum
from longhaul.shards import Shard
from longhaul.shards.reader import open_unlisted
from longhaul.store.parts import PartPool


def extending(part: Part, pool: PartPool) -> Part:
    """The same part, but it reads its first samples from a shorter one, if the pool has that."""
    fact = None if pool.record(part.key) else pool.fact(_start_key(part))
    if not fact or not part.key_of_first or fact["samples"] >= part.stop:
        return part
    key = part.key_of_first(fact["samples"])
    record = pool.record(key)
    if record is None:
        return part
    shard = Shard(**record)
    reader, fields = open_unlisted(pool.file(key, record), shard)

    def make(start: int, stop: int) -> Batch:
        if stop > shard.samples:
            return part.make(start, stop)
        batch = reader.gather(np.arange(start, stop), fields)
        # Or the whole shorter part would stay mapped, and count towards the job's memory.
        reader.release()
        return batch

    return replace(part, make=make)


def note_last(part: Part, pool: PartPool) -> None:
    pool.remember(_start_key(part), {"samples": part.stop})


def _start_key(part: Part) -> str:
    return checksum(["starts as", part.key_of_first and part.key_of_first(part.batch_size)])
