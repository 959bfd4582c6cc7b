"""The file that makes a folder of shards a dataset."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.shards.format import (
    FORMAT_VERSION,
    NUMBER_KINDS,
    VERSION_KEY,
    Array,
    Field,
    Shard,
    check_kind,
    check_version,
)
from longhaul.shards.layout import check_size, fingerprint, read_layout, reading
from longhaul.shards.splits import SplitFile, encode_splits

MANIFEST_NAME = "manifest.json"

T = TypeVar("T")


@dataclass(frozen=True)
class Manifest:
    fields: dict[str, Field]
    shards: tuple[Shard, ...]
    fingerprints: tuple[str, ...]  # one for each shard
    splits: SplitFile | None
    attributes: dict[str, Any]


def write_manifest(
    folder: Path,
    shards: Sequence[Shard],
    *,
    splits: Mapping[str, Array] | None = None,
    attributes: Mapping[str, Any] | None = None,
    guard: Callable[[], None] | None = None,
) -> list[Path]:
    """Make a dataset of `shards`, which lie in `folder`. Return the files written, manifest last.

    A split is an integer array of shape (n,) that counts samples across the shards in order.
    `guard` runs just before each rename, and raises to prevent it.
    """
    path = folder / MANIFEST_NAME
    _check_names(path, [shard.file for shard in shards])
    fields, fingerprints = _inspect(folder, shards)
    plain_attributes = _as_json(path, attributes or {})
    written, split_file = [], None
    if splits:
        split_file, content = encode_splits(folder, splits, sum(shard.samples for shard in shards))
        written.append(folder / split_file.file)
        with durable.replacing(written[0], guard) as aside:
            aside.write_bytes(content)
    manifest = Manifest(fields, tuple(shards), fingerprints, split_file, plain_attributes)
    durable.write_json(path, _to_document(manifest), guard)
    return [*written, path]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    with reading(path):
        if not path.exists():
            raise LonghaulError(
                f"{folder} is not a dataset: it has no {MANIFEST_NAME}. "
                "Check the folder's name, or build the dataset."
            )
        document = _expect(json.loads(path.read_bytes()), dict)
        check_version(path, document.get(VERSION_KEY))
        manifest = _from_document(path, document)
    side_files = [manifest.splits.file] if manifest.splits else []
    _check_names(path, [shard.file for shard in manifest.shards] + side_files)
    return manifest


def _check_names(path: Path, names: Sequence[str]) -> None:
    if not names:
        raise LonghaulError(f"{path}: there is no shard. List at least one, even if it is empty.")
    for name, count in Counter(names).items():
        if name in ("", ".", "..", MANIFEST_NAME) or set(name) & set("/\\\0"):
            raise LonghaulError(
                f"{path}: {name!r} cannot name a file of the dataset. "
                "Put the file beside the manifest, and list it by a bare name of its own."
            )
        if count > 1:
            raise LonghaulError(f"{path}: {name} is listed {count} times. List each file once.")


def _inspect(folder: Path, shards: Sequence[Shard]) -> tuple[dict[str, Field], tuple[str, ...]]:
    """The fields that all the shards share, and the fingerprint of each shard."""
    shared: dict[str, Field] = {}
    fingerprints: list[str] = []
    for shard in shards:
        path = folder / shard.file
        with reading(path):
            check_size(path, shard)
            layouts = read_layout(path, shard)
        fields = {name: layout.field for name, layout in layouts.items()}
        if fingerprints and fields != shared:
            raise LonghaulError(
                f"{path} holds {_describe(fields)}, but {shards[0].file} holds "
                f"{_describe(shared)}. Give all shards of a dataset the same fields."
            )
        shared = fields
        fingerprints.append(fingerprint(layouts))
    return shared, tuple(fingerprints)


def _describe(fields: Mapping[str, Field]) -> str:
    return ", ".join(f"{name}: {field}" for name, field in fields.items())


def _as_json(path: Path, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes with their keys sorted, so that equal ones give equal bytes."""
    try:
        return dict(json.loads(json.dumps(dict(attributes), sort_keys=True, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise LonghaulError(
            f"{path}: the attributes are not JSON ({error}). "
            "Use text, finite Python numbers, lists and dicts."
        ) from error


def _to_document(manifest: Manifest) -> dict[str, Any]:
    return {
        VERSION_KEY: FORMAT_VERSION,
        "fields": {
            name: {"kind": field.kind, "dtype": field.dtype.str, "shape": field.shape}
            for name, field in manifest.fields.items()
        },
        "shards": [
            asdict(shard) | {"fingerprint": digest}
            for shard, digest in zip(manifest.shards, manifest.fingerprints, strict=True)
        ],
        "splits": asdict(manifest.splits) if manifest.splits else None,
        "attributes": manifest.attributes,
    }


def _from_document(path: Path, document: dict[str, Any]) -> Manifest:
    fields, shards = _expect(document["fields"], dict), _expect(document["shards"], list)
    return Manifest(
        fields={name: _parse_field(path, name, entry) for name, entry in fields.items()},
        shards=tuple(_parse_shard(entry) for entry in shards),
        fingerprints=tuple(_expect(entry["fingerprint"], str) for entry in shards),
        splits=_parse_splits(document["splits"]) if document["splits"] else None,
        attributes=_expect(document["attributes"], dict),
    )


def _parse_field(path: Path, name: str, entry: dict[str, Any]) -> Field:
    check_kind(path, name, entry["kind"])
    dtype = np.dtype(_expect(entry["dtype"], str))
    if dtype.kind not in NUMBER_KINDS:
        raise ValueError(f"{dtype} is not a number type")
    return Field(dtype, tuple(_count(size) for size in entry["shape"]))


def _parse_shard(entry: dict[str, Any]) -> Shard:
    file, sha256 = _expect(entry["file"], str), _expect(entry["sha256"], str)
    return Shard(file, _count(entry["samples"]), _count(entry["bytes"]), sha256)


def _parse_splits(entry: dict[str, Any]) -> SplitFile:
    ranges = {
        name: (_count(start), _count(stop))
        for name, (start, stop) in _expect(entry["ranges"], dict).items()
    }
    return SplitFile(_expect(entry["file"], str), _expect(entry["sha256"], str), ranges)


def _expect(value: object, expected: type[T]) -> T:
    if not isinstance(value, expected):
        raise TypeError(f"{type(value).__name__} in place of {expected.__name__}")
    return value


def _count(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise ValueError(f"{value!r} is not a count")
    return value
