"""Shuffled batches from shards, against a NumPy gather from memory; and compressed."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.epochs import (
    DATA_BYTES,
    SCRATCH,
    SHARDS,
    SIZES,
    evict,
    frames,
    in_turns,
)
from longhaul.loader import Loader
from longhaul.loader.workers import in_threads
from longhaul.shards import Dataset, write

TARGET = 0.8
BLOCK = 8
# NumPy gets the same threads, and as among the peers each side's best number counts.
WORKERS = (0, 1, 2)


def against_memory(size, folder):
    side, batch = SIZES[size]
    columns, rng = frames(side), np.random.default_rng(0)
    samples = len(columns["label"])
    write(folder, columns, shards=SHARDS, progress=False)

    def gather(rows):
        return {name: values[rows] for name, values in columns.items()}

    def from_memory(threads):
        return in_threads(gather, rng.permutation(samples).reshape(-1, batch), threads, 2 * threads)

    # As in a later job: the loader itself fills the page cache, in its first epoch.
    evict(folder)
    loaders = [Loader(Dataset(folder), batch, shuffle=True, workers=n) for n in WORKERS]
    ways = [partial(from_memory, n) for n in WORKERS] + [each.__iter__ for each in loaders]
    theirs, ours = in_turns(ways, samples, 21).reshape(2, -1)
    ratio = max(ours) / max(theirs)
    each = ", ".join(f"{own:.2f}× with {n}" for n, own in zip(WORKERS, ours / theirs, strict=True))
    print(
        f"{size}: {max(ours):,.0f} samples/s against {max(theirs):,.0f} by a NumPy gather, "
        f"{ratio:.2f}× (target: {TARGET}×); {each} threads on both sides"
    )
    return ratio >= TARGET


def compressed(size, folder, codec):
    side, batch = SIZES[size]
    columns = frames(side, DATA_BYTES // 4)
    dataset = write(folder, columns, shards=SHARDS, compression=codec, progress=False)
    loaders = [Loader(dataset, batch, shuffle=True, shuffle_block=n) for n in (None, BLOCK)]
    plain, by_blocks = in_turns([each.__iter__ for each in loaders], len(dataset), 3)
    smaller = columns["image"].nbytes / sum(shard.bytes for shard in dataset.shards)
    print(
        f"  {codec}, {smaller:.1f}× smaller: {plain:,.0f} samples/s; {by_blocks:,.0f} with "
        f"shuffle_block={BLOCK}"
    )


if __name__ == "__main__":
    SCRATCH.mkdir(exist_ok=True)
    met = []
    for size in SIZES:
        with tempfile.TemporaryDirectory(dir=SCRATCH) as scratch:
            met.append(against_memory(size, Path(scratch, "plain")))
            for codec in ("zstd", "lzf", "gzip"):
                compressed(size, Path(scratch, codec), codec)
    sys.exit(not all(met))
