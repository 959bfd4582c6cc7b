"""Reads the layout of Cerebras's Model Zoo: files with one HDF5 group for each example."""

import codecs
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards import hdf5
from longhaul.shards.format import (
    DENSE,
    MAX_EXPANSION,
    NUMBER_KINDS,
    Array,
    Field,
    Indices,
    Shard,
    as_bytes,
    check_file,
    damaged,
    describe,
    parse_field,
    read_limited,
    reading,
)
from longhaul.shards.manifest import Manifest
from longhaul.shards.mapping import Listing

COUNT_KEY = "n_examples"
PARAMS_NAME = "data_params.json"
MAX_META_BYTES = 2**26


def example_name(number: int) -> str:
    return f"example_{number}"


def meta_name(split: str) -> str:
    return f"meta_{split}.dat"


def build_manifest(folder: Path) -> Manifest | None:
    """Build a manifest for one split's folder. Return None if it has another layout."""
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
                    f"{path} has no attribute {COUNT_KEY}, so it is not in Cerebras's layout, "
                    "unlike the files beside it. Move it out of the folder."
                )
            samples = _count(file)
            if samples != len(file) or samples != listed.get(path.name, samples):
                raise damaged(path, f"has {len(file)} examples, which is not its recorded number")
            if samples and not fields:
                fields = _fields(path, hdf5.get_local(file, example_name(0)))
            size = path.stat().st_size
            if samples * sum(each.sample_bytes for each in fields.values()) > MAX_EXPANSION * size:
                raise damaged(path, f"is too small to hold examples of {describe(fields)}")
            shards.append(Shard(path.name, samples, size, ""))
    return Manifest(fields, tuple(shards), (), None, {})


def has_cerebras_layout(folder: Path) -> bool:
    try:
        return any(map(_has_count, _files(folder)[:1]))
    except LonghaulError:  # e.g. a concurrent writer's shard that has just been deleted
        return False


class Reader:
    """Reads each example through h5py. These files have no checksums to verify."""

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
            status = check_file(path, self._listing.shards[number])
            with reading(path):
                file = self._files.get(path, (status.st_ino, status.st_mtime_ns)).file
                for place in np.flatnonzero(numbers == number).tolist():
                    for name, field in fields.items():
                        key = f"{example_name(rows[place])}/{name}"
                        _read_array(path, file, key, field, batch[name][place, ...])
        return batch


def _read_array(path: Path, file: h5py.File, key: str, field: Field, out: Array) -> None:
    # h5py's low-level API takes a third of the time of the high-level one.
    hdf5.check_no_link(file, key)
    stored = h5py.h5d.open(file.id, key.encode())
    # A dataset that has an offset is contiguous in this file, so it needs no such checks.
    if stored.get_offset() is None:
        hdf5.check_stored_here(stored, key)
        _check_chunks(h5py.Dataset(stored), file.id.get_filesize(), key)
    if stored.shape != field.shape or stored.dtype.newbyteorder("=") != field.dtype:
        raise LonghaulError(
            f"{path}: {key} is {stored.dtype} {stored.shape}, but the first example has {field}. "
            "Give all examples one type and shape."
        )
    if out.size:
        # HDF5 leaves the buffer alone where an array was created but never written.
        as_bytes(out)[:] = 0
        stored.read(h5py.h5s.ALL, h5py.h5s.ALL, out)


def _check_chunks(stored: h5py.Dataset, file_bytes: int, key: str) -> None:
    """Reject implausible chunking: HDF5 spends memory on every chunk, even unwritten ones."""
    size = math.prod(stored.chunks or stored.shape or ()) or 1
    if size * stored.dtype.itemsize > MAX_EXPANSION * file_bytes or stored.size > size * file_bytes:
        raise ValueError(f"{key} has more chunks, or larger ones, than the file can hold")


def _count(file: h5py.File) -> int:
    stored = file.attrs.get_id(COUNT_KEY)
    if stored.dtype.kind not in "iuf" or stored.shape not in ((), (1,)):
        raise ValueError(f"{COUNT_KEY} is not a number")
    return int(np.ravel(file.attrs[COUNT_KEY])[0])


def _fields(path: Path, example: Any) -> dict[str, Field]:
    if not isinstance(example, h5py.Group) or not len(example):
        raise ValueError(f"{example.name} is not a group of arrays")
    fields = {}
    for name in sorted(example):
        if not isinstance(name, str):
            raise ValueError(f"{name!r} is not UTF-8")
        stored = hdf5.get_local(example, name)
        if not isinstance(stored, h5py.Dataset) or stored.dtype.kind not in NUMBER_KINDS:
            raise LonghaulError(
                f"{path}: {example.name}/{name} is not an array of numbers. "
                "Read the examples with h5py, and give them to write()."
            )
        native = stored.dtype.newbyteorder("=").str
        fields[name] = parse_field(path, name, native, stored.shape, DENSE)
    return fields


def _files(folder: Path) -> list[Path]:
    """List the .h5 files, skipping hidden ones such as the `._` files that macOS adds to copies."""
    return sorted(folder.glob("[!.]*.h5"), key=_by_number)


def _has_count(path: Path) -> bool:
    with reading(path), hdf5.open_file(path) as file:
        return COUNT_KEY in file.attrs


def _read_meta(path: Path) -> dict[str, int]:
    """Return each file's example count by base name, as the paths are from the writer's machine."""
    if not path.is_file():
        return {}
    with reading(path):
        content = read_limited(path, MAX_META_BYTES)
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    counts = {}
    for number, line in enumerate(text.splitlines(), 1):
        words = line.strip().rsplit(maxsplit=1)
        if len(words) == 2 and re.fullmatch("[0-9]{1,18}", words[1]):
            counts[re.split(r"[/\\]", words[0])[-1]] = int(words[1])
        elif words:
            raise LonghaulError(
                f"{path}, line {number}, is not a file's path and its number of examples. "
                "Correct it, or delete this file, which is only used as a cross-check."
            )
    return counts


def _by_number(path: Path) -> list[str | int]:
    """Natural sort key: data-2 comes before data-10."""
    pieces = re.split(r"([0-9]+)", path.name)
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)]
