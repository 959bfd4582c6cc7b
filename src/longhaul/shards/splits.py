"""Reads and writes the .npy file that holds all splits' sample indices, concatenated."""

import hashlib
import io
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards.format import Array, Indices, damaged, read_limited, reading

# Matched here because np.load would trust any dtype and size in the header.
_HEADER = re.compile(
    rb"\x93NUMPY\x01\0..\{'descr': '<i8', 'fortran_order': False, 'shape': \(\d+,\), *\} *\n",
    re.DOTALL,
)
MAX_HEADER_BYTES = 4096


@dataclass(frozen=True)
class SplitFile:
    file: str
    sha256: str
    ranges: dict[str, tuple[int, int]]  # each split's start and stop in the file's one array


def encode_splits(
    folder: Path, splits: Mapping[str, Array], samples: int
) -> tuple[SplitFile, bytes]:
    """Serialise splits, each (n,) indices below `samples`. Return the file's entry and bytes."""
    parts, ranges, start = [], {}, 0
    for name in sorted(splits):
        parts.append(as_indices(folder, name, splits[name], samples))
        ranges[name] = (start, start + len(parts[-1]))
        start += len(parts[-1])
    stream = io.BytesIO()
    np.save(stream, np.concatenate(parts, dtype="<i8"))
    content = stream.getvalue()
    sha256 = hashlib.sha256(content).hexdigest()
    # Named by content, so new splits never overwrite the file that the current manifest lists.
    return SplitFile(f"splits-{sha256[:16]}.npy", sha256, ranges), content


def read_split(folder: Path, splits: SplitFile, name: str, samples: int) -> Indices:
    """Return one split's sample indices, as int64 (n,)."""
    path = folder / splits.file
    start, stop = splits.ranges[name]
    with reading(path):
        count = max(stop for _, stop in splits.ranges.values())
        content = read_limited(path, MAX_HEADER_BYTES + 8 * count)
        if hashlib.sha256(content).hexdigest() != splits.sha256:
            raise damaged(path, "has been cut off or altered")
        if not (header := _HEADER.match(content)):
            raise ValueError("it is not a .npy file of int64")
        indices = np.frombuffer(content, "<i8", offset=header.end())[start:stop].astype(np.int64)
    if len(indices) != stop - start or not _all_below(indices, samples):
        raise damaged(path, f"does not hold the split {name!r} that the manifest describes")
    return indices


def as_indices(folder: Path, name: str, values: Array, samples: int) -> Indices:
    indices = np.asarray(values)
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise LonghaulError(
            f"{folder}: split {name!r} is {indices.dtype} {indices.shape}. "
            "Give it as a flat array of integer sample indices."
        )
    if not _all_below(indices, samples):
        raise LonghaulError(
            f"{folder}: split {name!r} runs from {indices.min()} to {indices.max()}, but there "
            f"are {samples} samples. Count them from 0, across the shards in order."
        )
    return indices.astype(np.int64)


def _all_below(indices: Array, samples: int) -> bool:
    return not indices.size or bool(indices.min() >= 0 and indices.max() < samples)
