"""Shuffled batches from a cold page cache, against a plain sequential read of the same files."""

import sys
import tempfile
import time
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.epochs import DATA_BYTES, SCRATCH, SHARDS, SIZES, evict, frames
from longhaul.loader import Loader
from longhaul.shards import Dataset, free_memory, write

TARGET = 0.7
ROUNDS = 5
BLOCK = 8
# Of an epoch, where memory is short. In so short a run, the cache seldom holds a sample.
FRACTION = 1 / 16


def sequential(folder):
    """Samples a second. The bytes are neither checked nor kept."""
    dataset, buffer = Dataset(folder), bytearray(2**20)
    evict(folder)
    began = time.perf_counter()
    for path in dataset.files:
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass
    return len(dataset) / (time.perf_counter() - began)


def shuffled(folder, batch_size, fits, **settings):
    """Samples a second, from opening the dataset on; and the order that the samples came in."""
    evict(folder)
    short = mock.patch.object(free_memory, "cgroup_memory_free", return_value=0)
    labels, pixels, began = [], [], time.perf_counter()
    with nullcontext() if fits else short, Dataset(folder) as dataset:
        loader = Loader(dataset, batch_size, shuffle=True, **settings)
        steps = len(loader) if fits else max(int(FRACTION * len(loader)), BLOCK)
        for batch in islice(loader, steps):
            labels += batch["label"].tolist()
            pixels += batch["image"][:, 0, 0].tolist()
        seconds = time.perf_counter() - began
    assert labels == pixels
    assert len(set(labels)) == len(labels)
    return len(labels) / seconds, np.array(labels)


def quality(order, batch_size):
    """Two measures that are about 1 for a uniformly random order, and near 0 for file order.

    How far apart in the epoch neighbours in the files come, which a block shuffle lowers; and how
    much of the variance of the samples' indices lies within a batch, which a buffer lowers.
    """
    distance = np.abs(np.diff(order.argsort())).mean() / (len(order) / 3)
    return distance, order.reshape(-1, batch_size).var(axis=1, ddof=1).mean() / order.var(ddof=1)


def is_full_shuffle(order, by_blocks, batch_size):
    rng = np.random.default_rng(0)
    uniform = np.array([quality(rng.permutation(len(order)), batch_size) for _ in range(100)])
    ours, means, spreads = quality(order, batch_size), uniform.mean(axis=0), uniform.std(axis=0)
    names = ("distance between neighbours", "variance within batches")
    for row in zip(names, ours, means, spreads, quality(by_blocks, batch_size), strict=True):
        print(
            "  {}: {:.3f}, against {:.3f} ± {:.3f} for NumPy's permutations; {:.3f} with "
            "shuffle_block={}".format(*row, BLOCK)
        )
    return (np.abs(ours - means) < 4 * spreads).all()


def measure(size, folder):
    side, batch_size = SIZES[size]
    write(folder, frames(side, 4 * DATA_BYTES), shards=SHARDS, progress=False)
    rounds = []
    for _ in range(ROUNDS):
        rate, order = shuffled(folder, batch_size, fits=True)
        rounds.append([sequential(folder), rate])
    plain, *rates = np.median(rounds, axis=0)
    for block in (None, BLOCK):
        runs = [shuffled(folder, batch_size, fits=False, shuffle_block=block) for _ in range(3)]
        rates.append(np.median([rate for rate, _ in runs]))
    fitting, short, short_by_blocks = (f"{rate:,.0f}, {rate / plain:.2f}×" for rate in rates)
    print(
        f"{size}: {plain:,.0f} samples/s by a sequential read; by the loader {fitting} "
        f"(target: {TARGET}×)\n"
        f"  told that memory is short: {short}; with shuffle_block={BLOCK}, {short_by_blocks}"
    )
    blocks = Loader(
        Dataset(folder), batch_size, fields=["label"], shuffle=True, shuffle_block=BLOCK
    )
    by_blocks = np.concatenate([batch["label"] for batch in blocks])
    return is_full_shuffle(order, by_blocks, batch_size) and rates[0] / plain >= TARGET


if __name__ == "__main__":
    SCRATCH.mkdir(exist_ok=True)
    met = []
    for size in SIZES:
        with tempfile.TemporaryDirectory(dir=SCRATCH) as scratch:
            met.append(measure(size, Path(scratch, "samples")))
    sys.exit(not all(met))
