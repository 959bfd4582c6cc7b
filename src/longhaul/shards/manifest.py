"""Reads and writes manifest.json, which lists a dataset's fields, shards and splits."""

import json
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.paths import local_path
from longhaul.shards.format import (
    FORMAT_VERSION,
    MANIFEST_NAME,
    VERSION_KEY,
    Array,
    Field,
    Shard,
    check_version,
    describe,
    read_limited,
    reading,
)
from longhaul.shards.layout import Layout, inspect
from longhaul.shards.parsing import Entry, parse_fields, parse_shards, parse_splits
from longhaul.shards.splits import SplitFile, encode_splits

__all__ = ["MANIFEST_NAME", "Manifest", "read_manifest", "write_manifest"]

# Each shard adds a few hundred bytes.
MAX_MANIFEST_BYTES = 2**29
MAX_ATTRIBUTE_DEPTH = 64


@dataclass(frozen=True)
class Manifest:
    fields: dict[str, Field]
    shards: tuple[Shard, ...]
    layouts: tuple[Layout, ...]  # one for each shard; empty for Cerebras's layout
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
    """Write the manifest of `shards`, which are in `folder`. Return the new files, manifest last.

    A split is an integer array (n,) of sample indices, counted across the shards in order. `guard`
    is called just before each rename, and can raise to prevent it.
    """
    folder = local_path(folder)
    path = folder / MANIFEST_NAME
    _check_names(path, [shard.file for shard in shards])
    if (existing := durable.read_json(path)) and VERSION_KEY not in existing:
        raise LonghaulError(f"{path} is another program's. Use another folder.")
    fields, layouts = _inspect(folder, shards)
    plain_attributes = as_json(path, attributes or {})
    written, split_file = [], None
    if splits:
        split_file, content = encode_splits(folder, splits, sum(shard.samples for shard in shards))
        written.append(folder / split_file.file)
        with durable.replacing(written[0], guard) as temporary:
            temporary.write_bytes(content)
    manifest = Manifest(fields, tuple(shards), layouts, split_file, plain_attributes)
    with durable.replacing(path, guard) as temporary:
        temporary.write_text(to_text(manifest), encoding="utf-8")
    return [*written, path]


def read_manifest(folder: Path) -> Manifest:
    path = folder / MANIFEST_NAME
    with reading(path):
        if not path.exists():
            raise LonghaulError(
                f"{folder} is not a dataset: it has no {MANIFEST_NAME}. "
                "Check the folder's name, or build the dataset."
            )
        content = read_limited(path, MAX_MANIFEST_BYTES)
        try:
            document = json.loads(content)
        except ValueError as error:
            raise ValueError(f"it is not JSON: {error}") from error
        if document and not (isinstance(document, dict) and VERSION_KEY in document):
            raise LonghaulError(
                f"{path} is another program's: it has no {VERSION_KEY!r}. Use another folder."
            )
        check_version(path, (document or {}).get(VERSION_KEY))
        manifest = _from_document(path, Entry(document, "it"))
    _check_names(path, [*manifest.files, *manifest.replaced])
    return manifest


def _check_names(path: Path, names: Sequence[str]) -> None:
    if not names:
        raise LonghaulError(f"{path}: there is no shard. List at least one, even if it is empty.")
    for name, count in Counter(names).items():
        is_bare = name.isprintable() and not set(name) & set("/\\")
        if name in ("", ".", "..", MANIFEST_NAME) or not is_bare:
            raise LonghaulError(
                f"{path}: {name!r} cannot name a file of the dataset. "
                "Put the file beside the manifest, and list it by a bare name of its own."
            )
        if count > 1:
            raise LonghaulError(f"{path}: {name} is listed {count} times. List each file once.")


def _inspect(folder: Path, shards: Sequence[Shard]) -> tuple[dict[str, Field], tuple[Layout, ...]]:
    """Return the fields, which all shards must share, and each shard's layout."""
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
    """Return a JSON copy of the attributes with sorted keys, so equal ones give equal bytes."""
    try:
        text = json.dumps(dict(attributes), sort_keys=True, allow_nan=False)
        return _check_depth(json.loads(text))
    except (RecursionError, TypeError, ValueError) as error:
        raise LonghaulError(
            f"{path}: the attributes are not JSON ({error}). "
            "Use text, finite Python numbers, lists and dicts."
        ) from error


def _check_depth(attributes: dict[str, Any]) -> dict[str, Any]:
    """Reject deep nesting. Pickling, copying and printing each hit a different recursion limit."""
    level: list[Any] = [attributes]
    for _ in range(MAX_ATTRIBUTE_DEPTH):
        values = (v for each in level for v in (each.values() if isinstance(each, dict) else each))
        level = [value for value in values if isinstance(value, dict | list)]
    if level:
        raise ValueError(f"the attributes nest over {MAX_ATTRIBUTE_DEPTH} levels")
    return attributes


def to_text(manifest: Manifest) -> str:
    """Serialise the manifest as JSON, with one line for each shard."""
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


def _from_document(path: Path, document: Entry) -> Manifest:
    fields = parse_fields(path, document)
    if not (listed := list(parse_shards(path, document, fields))):
        raise ValueError("it lists no shard")
    replaced = document.get("replaced", list)
    if not all(isinstance(name, str) for name in replaced):
        raise document.wrong("replaced")
    shards, layouts = zip(*listed, strict=True)
    attributes = _check_depth(document.get("attributes", dict))
    return Manifest(fields, shards, layouts, parse_splits(document), attributes, tuple(replaced))
