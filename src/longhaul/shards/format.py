"""The terms that writers and readers of a dataset share."""

import math
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError

FORMAT_VERSION = 1
VERSION_KEY = "longhaul_format"
CHECKSUM_GROUP = "_checksums"
DENSE = "dense"
# NumPy's letters for bool, signed and unsigned integers, floats and complex numbers.
NUMBER_KINDS = "biufc"

Array = NDArray[Any]
Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Field:
    """One named part of every sample. `shape` leaves out the sample axis."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    kind: str = DENSE

    @property
    def sample_bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


@dataclass(frozen=True)
class Shard:
    """One HDF5 file of a dataset. `file` is a bare name, without a folder."""

    file: str
    samples: int
    bytes: int
    sha256: str


def block_checksum(block: Array) -> int:
    """The CRC-32 of a C-ordered array's bytes."""
    return zlib.crc32(block.reshape(-1).view(np.uint8).data)


def damaged(path: Path, fault: str) -> LonghaulError:
    return LonghaulError(f"{path} {fault}. Restore it from a copy, or build the dataset again.")


def check_version(path: Path, version: object) -> None:
    if not isinstance(version, int | np.integer) or version < 1:
        raise damaged(path, "has no longhaul format version")
    if version > FORMAT_VERSION:
        raise LonghaulError(
            f"{path} has format version {version}, and this longhaul reads up to version "
            f"{FORMAT_VERSION}. Upgrade longhaul."
        )


def check_kind(path: Path, name: str, kind: str) -> None:
    if kind != DENSE:
        raise LonghaulError(
            f"{path}: field {name!r} is of the kind {kind!r}, which this longhaul cannot read. "
            "Upgrade longhaul."
        )
