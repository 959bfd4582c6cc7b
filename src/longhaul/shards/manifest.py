"""The file that makes a folder of shards a dataset."""

import json
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.shards.codecs import FILTERS
from longhaul.shards.format import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    VERSION_KEY,
    Array,
    Field,
    Shard,
    array_names,
    check_version,
    describe,
    parse_field,
    reading,
)
from longhaul.shards.layout import ArrayLayout, Layout, inspect
from longhaul.shards.splits import SplitFile, encode_splits

__all__ = ["MANIFEST_NAME", "Manifest", "read_manifest", "write_manifest"]

T = TypeVar("T")


@dataclass(frozen=True)
class Manifest:
    fields: dict[str, Field]
    shards: tuple[Shard, ...]
    layouts: tuple[Layout, ...]  # one for each shard, or none in a folder of Cerebras's
    splits: SplitFile | None
    attributes: dict[str, Any]
    replaced: tuple[str, ...] = ()  # files of earlier manifests, until they are cleaned up

    @property
    def samples(self) -> int:
        return sum(shard.samples for shard in self.shards)

    @property
    def files(self) -> list[str]:
        return [shard.file for shard in self.shards] + ([self.splits.file] if self.splits else [])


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
    fields, layouts = _inspect(folder, shards)
    plain_attributes = as_json(path, attributes or {})
    written, split_file = [], None
    if splits:
        split_file, content = encode_splits(folder, splits, sum(shard.samples for shard in shards))
        written.append(folder / split_file.file)
        with durable.replacing(written[0], guard) as aside:
            aside.write_bytes(content)
    manifest = Manifest(fields, tuple(shards), layouts, split_file, plain_attributes)
    with durable.replacing(path, guard) as aside:
        aside.write_text(to_text(manifest), encoding="utf-8")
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
        if not manifest.shards:
            raise ValueError("it lists no shard")
    _check_names(path, [*manifest.files, *manifest.replaced])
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


def _inspect(folder: Path, shards: Sequence[Shard]) -> tuple[dict[str, Field], tuple[Layout, ...]]:
    """The fields that all the shards share, and the layout of each shard."""
    found = [inspect(folder / shard.file, shard) for shard in shards]
    shared = found[0][0]
    for shard, (fields, _) in zip(shards, found, strict=True):
        if fields != shared:
            raise LonghaulError(
                f"{folder / shard.file} holds {describe(fields)}, but {shards[0].file} holds "
                f"{describe(shared)}. Give all shards of a dataset the same fields."
            )
    return shared, tuple(layout for _, layout in found)


def as_json(path: Path, attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes with their keys sorted, so that equal ones give equal bytes."""
    try:
        return dict(json.loads(json.dumps(dict(attributes), sort_keys=True, allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise LonghaulError(
            f"{path}: the attributes are not JSON ({error}). "
            "Use text, finite Python numbers, lists and dicts."
        ) from error


def to_text(manifest: Manifest) -> str:
    """JSON with a line for each shard."""
    head = {
        VERSION_KEY: FORMAT_VERSION,
        "fields": {
            name: {"kind": field.kind, "dtype": field.dtype.str, "shape": field.shape}
            for name, field in manifest.fields.items()
        },
        "splits": asdict(manifest.splits) if manifest.splits else None,
        "attributes": manifest.attributes,
        "replaced": manifest.replaced,
    }
    pairs = zip(manifest.shards, manifest.layouts, strict=True)
    shards = ",\n".join(f"    {json.dumps(vars(shard) | vars(layout))}" for shard, layout in pairs)
    lines = "".join(f'  "{key}": {json.dumps(value)},\n' for key, value in head.items())
    return f'{{\n{lines}  "shards": [\n{shards}\n  ]\n}}\n'


def _from_document(path: Path, document: dict[str, Any]) -> Manifest:
    fields = {
        name: parse_field(path, name, _expect(entry["dtype"], str), entry["shape"], entry["kind"])
        for name, entry in _expect(document["fields"], dict).items()
    }
    arrays = [array for name, field in fields.items() for array in array_names(name, field)]
    entries = _expect(document["shards"], list)
    return Manifest(
        fields=fields,
        shards=tuple(_parse_shard(entry) for entry in entries),
        layouts=tuple(_parse_layout(path, entry, arrays) for entry in entries),
        splits=_parse_splits(document["splits"]) if document["splits"] else None,
        attributes=_expect(document["attributes"], dict),
        replaced=tuple(_expect(name, str) for name in document.get("replaced", ())),
    )


def _parse_layout(path: Path, entry: dict[str, Any], names: Sequence[str]) -> Layout:
    arrays = {name: ArrayLayout(*entry["arrays"][name]) for name in names}
    for name, array in arrays.items():
        if array.compression is not None and array.compression not in FILTERS:
            raise LonghaulError(
                f"{path}: {name!r} is compressed with {array.compression!r}, which this longhaul "
                "cannot read. Upgrade longhaul."
            )
        rows, row_bytes, block_rows, offset, checksums_offset = map(_count, array[:5])
        stop = 0 if array.compression else offset + rows * row_bytes
        if not block_rows or max(stop, checksums_offset + 4 * array.blocks) > entry["bytes"]:
            raise ValueError(f"{name!r} does not fit in {entry['file']}")
    frame = tuple((_count(start), _count(stop)) for start, stop in entry["frame"])
    return Layout(arrays, frame, _expect(entry["fingerprint"], str))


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
