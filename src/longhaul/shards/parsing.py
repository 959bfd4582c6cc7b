"""Parses and validates a manifest's JSON. Readers use its numbers to index mapped memory."""

import reprlib
from collections.abc import Iterator, Mapping
from itertools import chain, pairwise
from pathlib import Path
from typing import Any, TypeVar

from longhaul.errors import LonghaulError
from longhaul.shards.codecs import FILTERS
from longhaul.shards.format import (
    Field,
    Shard,
    array_names,
    is_count,
    is_field_name,
    parse_field,
)
from longhaul.shards.layout import ArrayLayout, Layout, check_arrays
from longhaul.shards.splits import SplitFile

T = TypeVar("T")


class Entry:
    """A JSON object with type-checked getters. `name` identifies it in error messages."""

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

    def entry(self, key: str) -> "Entry":
        return Entry(self.get(key, object), f"{key!r} of {self._name}")

    def counts(self, key: str, values: object, length: int) -> Any:
        """Return `values`, found under `key`, as a tuple of `length` non-negative integers."""
        if not isinstance(values, list) or len(values) != length or not all(map(is_count, values)):
            raise self.wrong(key)
        return tuple(values)

    def wrong(self, key: str) -> ValueError:
        return ValueError(f"{self._name} has {reprlib.repr(self.values[key])} for {key!r}")


def parse_fields(path: Path, document: Entry) -> dict[str, Field]:
    fields = {}
    for name, value in document.get("fields", dict).items():
        entry = Entry(value, f"field {name!r}")
        described = entry.get("dtype", str), entry.get("shape", list), entry.get("kind", str)
        fields[name] = parse_field(path, name, *described)
    if not fields or not all(map(is_field_name, fields)):
        raise document.wrong("fields")
    return fields


def parse_shards(
    path: Path, document: Entry, fields: Mapping[str, Field]
) -> Iterator[tuple[Shard, Layout]]:
    names = [array for name, field in fields.items() for array in array_names(name, field)]
    for number, value in enumerate(document.get("shards", list)):
        entry = Entry(value, f"shard {number}")
        counts = entry.get("samples", int), entry.get("bytes", int)
        shard = Shard(entry.get("file", str), *counts, entry.get("sha256", str))
        listed = entry.entry("arrays")
        arrays = {name: _parse_array(path, listed, name) for name in names}
        check_arrays(shard, fields, arrays)
        frame = tuple(entry.counts("frame", span, 2) for span in entry.get("frame", list))
        if any(a > b for a, b in pairwise([*chain(*frame), shard.bytes])):
            raise entry.wrong("frame")
        yield shard, Layout(arrays, frame, entry.get("fingerprint", str))


def _parse_array(path: Path, listed: Entry, name: str) -> ArrayLayout:
    *numbers, compression = listed.get(name, list) or [None]
    array = ArrayLayout._make([*listed.counts(name, numbers, 5), compression])
    if compression not in (None, *FILTERS):
        raise LonghaulError(
            f"{path}: {name!r} is compressed with {reprlib.repr(compression)}, which this longhaul "
            "cannot read. Upgrade longhaul."
        )
    return array


def parse_splits(document: Entry) -> SplitFile | None:
    if not (described := document.get("splits", object)):
        return None
    entry = Entry(described, "'splits'")
    listed = entry.entry("ranges")
    ranges = {name: listed.counts(name, span, 2) for name, span in listed.values.items()}
    return SplitFile(entry.get("file", str), entry.get("sha256", str), ranges)
