"""The samples that the loader's benchmarks read, and timing an epoch of them."""

import os
import time
from pathlib import Path

import numpy as np

# Not the system's temporary folder, which may be memory and so never cold.
SCRATCH = Path(__file__).parents[1] / "build"
DATA_BYTES = 2**28
SHARDS = 8
# A float32 frame's side, and the batch size.
SIZES = {"16 KB": (64, 256), "1 MB": (512, 16)}


def frames(side, data_bytes=DATA_BYTES):
    """Photon counts. A frame's first pixel is its number."""
    some = np.random.default_rng(0).poisson(20, (2**22 // side**2, side, side)).astype("f4")
    images = np.resize(some, (data_bytes // some[0].nbytes, side, side))
    images[:, 0, 0] = np.arange(len(images))
    return {"image": images, "label": np.arange(len(images))}


def samples_a_second(batches, samples):
    """Over one epoch, which must be shuffled and hold each sample once, with its own label."""
    labels, pixels, began = [], [], time.perf_counter()
    for batch in batches:
        labels += batch["label"].tolist()
        pixels += batch["image"][:, 0, 0].tolist()
    seconds = time.perf_counter() - began
    assert sorted(labels) == list(range(samples)) != labels == pixels
    return samples / seconds


def evict(folder):
    """Drop these files from the page cache. What a process still maps would stay."""
    paths = list(filter(Path.is_file, folder.rglob("*")))
    for path in paths:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    # A virtual machine may give free memory to its host, and getting it back is slower than a disk.
    np.ones(2 * sum(path.stat().st_size for path in paths), np.uint8)


def in_turns(ways, samples, rounds):
    """Each way's median rate, after a first epoch that is not counted."""
    rates = [[samples_a_second(way(), samples) for way in ways] for _ in range(rounds + 1)]
    return np.median(rates[1:], axis=0)
