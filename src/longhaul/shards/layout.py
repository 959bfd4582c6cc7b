"""What a shard's own metadata says: its fields, where they lie, and their checksums."""

import hashlib
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.shards import hdf5
from longhaul.shards.format import (
    CHECKSUM_GROUP,
    VERSION_KEY,
    Field,
    Shard,
    check_kind,
    check_version,
    damaged,
)


@dataclass(frozen=True)
class FieldLayout:
    field: Field
    offset: int | None  # None where the values are not one run of plain bytes
    block_samples: int
    checksums: NDArray[np.uint32]  # (blocks,)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read `path` into an error that names it and the cure."""
    try:
        yield
    except FileNotFoundError as error:
        raise damaged(path, "is missing") from error
    # HDF5 reports damage as any of these, by where it meets it.
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, OSError) and error.errno:
            raise LonghaulError(
                f"{path} cannot be read: {os.strerror(error.errno)}. Check the file, its "
                "permissions and the system's limits, then try again."
            ) from error
        raise damaged(path, f"is damaged ({error})") from error


def check_size(path: Path, shard: Shard) -> os.stat_result:
    status = path.stat()
    if status.st_size != shard.bytes:
        raise damaged(path, f"has {status.st_size:,} bytes, but was written with {shard.bytes:,}")
    return status


def read_layout(path: Path, shard: Shard) -> dict[str, FieldLayout]:
    """The layout of each field, by name in sorted order."""
    with hdf5.open_file(path) as file:
        check_version(path, file.attrs.get(VERSION_KEY))
        if (samples := file.attrs["samples"]) != shard.samples:
            raise damaged(path, f"has {samples} samples, but is listed with {shard.samples}")
        return {
            name: _field_layout(path, file, name, shard.samples)
            for name in sorted(file)
            if name != CHECKSUM_GROUP
        }


def fingerprint(layouts: dict[str, FieldLayout]) -> str:
    """A digest of a shard's fields and block checksums.

    Those checksums travel with the file, so another whole shard of the same size would pass
    them. With this digest in the manifest, it does not.
    """
    digest = hashlib.sha256()
    for name, layout in layouts.items():
        header = [name, layout.field.dtype.str, layout.field.shape, layout.block_samples]
        digest.update(json.dumps(header).encode())
        digest.update(layout.checksums.astype("<u4").tobytes())
    return digest.hexdigest()


def _field_layout(path: Path, file: h5py.File, name: str, samples: int) -> FieldLayout:
    dataset = file[name]
    check_kind(path, name, bytes(dataset.attrs["kind"]).decode())
    block_samples = int(dataset.attrs["block_samples"])
    checksums = file[CHECKSUM_GROUP][name][()]
    if len(dataset) != samples or len(checksums) != len(range(0, samples, block_samples)):
        raise damaged(path, f"has the wrong number of samples or checksums in field {name!r}")
    offset = dataset.id.get_offset() if dataset.size else None
    field = Field(np.dtype(dataset.dtype.str), dataset.shape[1:])
    return FieldLayout(field, offset, block_samples, checksums)
