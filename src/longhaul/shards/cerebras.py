"""Reading the layout of Cerebras's Model Zoo: files with one HDF5 group for each example."""

import codecs
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards import hdf5
from longhaul.shards.format import (
    NUMBER_KINDS,
    Array,
    Field,
    Indices,
    Shard,
    as_bytes,
    check_size,
    damaged,
    reading,
)
from longhaul.shards.manifest import Manifest
from longhaul.shards.maps import Listing

COUNT_KEY = "n_examples"
PARAMS_NAME = "data_params.json"


def example_name(number: int) -> str:
    return f"example_{number}"


def meta_name(split: str) -> str:
    return f"meta_{split}.dat"


def survey(folder: Path) -> Manifest | None:
    """What a manifest would say of one split's folder, or None if it has another layout."""
    paths = _files(folder)
    if not paths and (folder / PARAMS_NAME).exists():
        splits = sorted({path.parent.name for path in folder.glob("*/*.h5")})
        raise LonghaulError(
            f"{folder} has Cerebras's layout. Open a split's folder in it: {', '.join(splits)}."
        )
    listed = _read_meta(folder.parent / meta_name(folder.name))
    if not listed and not (paths and _has_count(paths[0])):
        return None
    for name in sorted(listed.keys() - {path.name for path in paths}):
        raise damaged(folder / name, f"is missing, but {meta_name(folder.name)} lists it")
    shards, fields = [], dict[str, Field]()
    for path in paths:
        with reading(path), hdf5.open_file(path) as file:
            if COUNT_KEY not in file.attrs:
                raise LonghaulError(
                    f"{path} has no attribute {COUNT_KEY}, so it is not of Cerebras's layout, as "
                    "its neighbours are. Move it out of the folder."
                )
            samples = int(file.attrs[COUNT_KEY])
            if samples != len(file) or samples != listed.get(path.name, samples):
                raise damaged(path, f"has {len(file)} examples, which is not its recorded number")
            if samples and not fields:
                fields = _fields(path, file[example_name(0)])
            shards.append(Shard(path.name, samples, path.stat().st_size, ""))
    return Manifest(fields, tuple(shards), (), None, {})


def has_their_layout(folder: Path) -> bool:
    try:
        return any(map(_has_count, _files(folder)[:1]))
    except LonghaulError:  # such as a shard of another writer's, which has gone since
        return False


class Reader:
    """Goes through HDF5 for every example. These files have no checksums to verify."""

    def __init__(self, listing: Listing) -> None:
        self._listing, self._files = listing, hdf5.OpenFiles()

    def gather(
        self, numbers: Indices, rows: Indices, names: Sequence[str], out: Mapping[str, Array]
    ) -> dict[str, Any]:
        fields = {name: self._listing.fields[name] for name in names}
        batch = {
            name: out[name] if name in out else np.empty((len(rows), *field.shape), field.dtype)
            for name, field in fields.items()
        }
        for number in np.unique(numbers).tolist():
            path = self._listing.files[number]
            with reading(path):
                status = path.stat()
                check_size(path, self._listing.shards[number], status)
                file = self._files.get(path, (status.st_ino, status.st_mtime_ns)).file
                for place in np.flatnonzero(numbers == number).tolist():
                    for name, field in fields.items():
                        key = f"{example_name(rows[place])}/{name}"
                        _read_array(path, file, key, field, batch[name][place, ...])
        return batch


def _read_array(path: Path, file: h5py.File, key: str, field: Field, out: Array) -> None:
    # The low-level calls take a third of the time.
    stored = h5py.h5d.open(file.id, key.encode())
    if stored.shape != field.shape or stored.dtype.newbyteorder("=") != field.dtype:
        raise LonghaulError(
            f"{path}: {key} is {stored.dtype} {stored.shape}, but the first example has {field}. "
            "Give all examples one type and shape."
        )
    if out.size:
        # HDF5 leaves the buffer alone where an array was created but never written.
        as_bytes(out)[:] = 0
        stored.read(h5py.h5s.ALL, h5py.h5s.ALL, out)


def _fields(path: Path, example: h5py.Group) -> dict[str, Field]:
    fields = {}
    for name, stored in sorted(example.items()):
        if not isinstance(stored, h5py.Dataset) or stored.dtype.kind not in NUMBER_KINDS:
            raise LonghaulError(
                f"{path}: {example.name}/{name} is not an array of numbers. "
                "Read the examples with h5py, and give them to write()."
            )
        fields[name] = Field(stored.dtype, stored.shape)
    return fields


def _files(folder: Path) -> list[Path]:
    """Without hidden ones, such as the `._` file that macOS leaves beside each on a copy."""
    return sorted(folder.glob("[!.]*.h5"), key=_by_number)


def _has_count(path: Path) -> bool:
    with reading(path), hdf5.open_file(path) as file:
        return COUNT_KEY in file.attrs


def _read_meta(path: Path) -> dict[str, int]:
    """Each file's count, by its bare name: the paths are those of the machine that wrote them."""
    if not path.is_file():
        return {}
    with reading(path):
        content = path.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_wide else "utf-8-sig", "replace")
    counts = {}
    for number, line in enumerate(text.splitlines(), 1):
        if found := re.fullmatch(r"(?:.*[/\\])?(.+?)\s+([0-9]+)", line.strip()):
            counts[found[1]] = int(found[2])
        elif line.strip():
            raise LonghaulError(
                f"{path}, line {number}, is not a file's path and its number of examples. "
                "Correct it, or delete this file, which is only checked against."
            )
    return counts


def _by_number(path: Path) -> list[str | int]:
    """So that data-2 comes before data-10."""
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
