"""The file that makes a folder of shards a dataset."""

import json
import os
import reprlib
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
    is_count,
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
    folder: str | os.PathLike[str],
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
    folder = Path(folder)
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
        try:
            document = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"it is not JSON: {error}") from error
        if document and not (isinstance(document, dict) and VERSION_KEY in document):
            raise LonghaulError(
                f"{path} is another program's: it has no {VERSION_KEY!r}. Use another folder."
            )
        check_version(path, (document or {}).get(VERSION_KEY))
        manifest = _from_document(path, _Entry(document, "it"))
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


class _Entry:
    """A JSON object, which says what it lacks or has in the wrong form. `name` is its place."""

    def __init__(self, value: object, name: str) -> None:
        if not isinstance(value, dict):
            raise TypeError(f"{name} is not a JSON object")
        self.values: dict[str, Any] = value
        self._name = name

    def get(self, key: str, kind: type[T]) -> T:
        if key not in self.values:
            raise KeyError(f"{self._name} has no {key!r}")
        value = self.values[key]
        if not isinstance(value, kind) or (kind is int and not is_count(value)):
            raise self.wrong(key)
        return value

    def entry(self, key: str) -> "_Entry":
        return _Entry(self.get(key, object), f"{key!r} of {self._name}")

    def counts(self, key: str, values: object, length: int) -> Any:
        """`values`, which lie under `key`, as a tuple of that many counts."""
        if not isinstance(values, list) or len(values) != length or not all(map(is_count, values)):
            raise self.wrong(key)
        return tuple(values)

    def wrong(self, key: str) -> ValueError:
        return ValueError(f"{self._name} has {reprlib.repr(self.values[key])} for {key!r}")


def _from_document(path: Path, document: _Entry) -> Manifest:
    fields = {}
    for name, value in document.get("fields", dict).items():
        entry = _Entry(value, f"field {name!r}")
        described = entry.get("dtype", str), entry.get("shape", list), entry.get("kind", str)
        fields[name] = parse_field(path, name, *described)
    arrays = [array for name, field in fields.items() for array in array_names(name, field)]
    entries = [_Entry(each, f"shard {n}") for n, each in enumerate(document.get("shards", list))]
    shards = tuple(map(_parse_shard, entries))
    layouts = tuple(_parse_layout(path, entry, arrays) for entry in entries)
    replaced = document.get("replaced", list)
    if not all(isinstance(name, str) for name in replaced):
        raise document.wrong("replaced")
    splits = document.get("splits", object)
    split_file = _parse_splits(_Entry(splits, "'splits'")) if splits else None
    attributes = document.get("attributes", dict)
    return Manifest(fields, shards, layouts, split_file, attributes, tuple(replaced))


def _parse_layout(path: Path, entry: _Entry, names: Sequence[str]) -> Layout:
    listed, arrays = entry.entry("arrays"), {}
    for name in names:
        *numbers, compression = listed.get(name, list) or [None]
        array = arrays[name] = ArrayLayout._make([*listed.counts(name, numbers, 5), compression])
        if compression not in (None, *FILTERS):
            raise LonghaulError(
                f"{path}: {name!r} is compressed with {compression!r}, which this longhaul "
                "cannot read. Upgrade longhaul."
            )
        stop, size = array.offset + array.rows * array.row_bytes, entry.get("bytes", int)
        fits = array.block_rows and array.checksums_offset + 4 * array.blocks <= size
        if not fits or (stop > size and not compression):
            raise ValueError(f"{name!r} does not fit in {entry.get('file', str)}")
    frame = tuple(entry.counts("frame", span, 2) for span in entry.get("frame", list))
    return Layout(arrays, frame, entry.get("fingerprint", str))


def _parse_shard(entry: _Entry) -> Shard:
    counts = entry.get("samples", int), entry.get("bytes", int)
    return Shard(entry.get("file", str), *counts, entry.get("sha256", str))


def _parse_splits(entry: _Entry) -> SplitFile:
    listed = entry.entry("ranges")
    ranges = {name: listed.counts(name, span, 2) for name, span in listed.values.items()}
    return SplitFile(entry.get("file", str), entry.get("sha256", str), ranges)
