"""Builds the new manifest from the current one and the shards that a write has produced."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.shards.cleanup import check_not_abandoned
from longhaul.shards.format import MANIFEST_NAME, DamagedError, Field, Indices, describe
from longhaul.shards.manifest import Manifest, as_json, read_manifest, to_text
from longhaul.shards.parallel_write import WrittenShard
from longhaul.shards.splits import SplitFile, as_indices, encode_splits, read_split


def validate_splits(
    folder: Path, splits: Mapping[str, Any] | None, samples: int
) -> dict[str, Indices]:
    if not isinstance(splits, Mapping | None):
        raise LonghaulError(
            f"{folder}: splits is not a dict. Give one, as {{'train': range(100)}}."
        )
    for name in splits or {}:
        if not isinstance(name, str):
            raise LonghaulError(f"{folder}: {name!r} cannot name a split. Use text.")
    return {name: as_indices(folder, name, each, samples) for name, each in (splits or {}).items()}


def already_exists_error(folder: Path) -> LonghaulError:
    return LonghaulError(
        f'{folder} already holds a dataset. Use mode="append" to add to it, or mode="refresh" '
        "to replace it."
    )


def current_manifest(folder: Path, mode: str) -> Manifest | None:
    if not os.path.exists(folder / MANIFEST_NAME):
        return None
    try:
        return read_manifest(folder)
    except DamagedError:
        # A refresh is how users rebuild a damaged dataset, so it must not fail here.
        if mode != "refresh":
            raise
        return None


def check_fields(folder: Path, fields: Mapping[str, Field], current: Manifest) -> None:
    if fields != current.fields:
        raise LonghaulError(
            f"{folder} holds {describe(current.fields)}, and not {describe(fields)}. "
            "Append samples with the same fields, or refresh the dataset."
        )


@dataclass(frozen=True)
class Revision:
    """The shards, splits and attributes of one write, ready to be committed."""

    folder: Path
    writer: str
    stem: str
    mode: str
    fields: dict[str, Field]
    written: list[WrittenShard]
    splits: dict[str, Indices]
    attributes: dict[str, Any]

    def text(self) -> str:
        """Return the new manifest's JSON."""
        shards, layouts = zip(*self.written, strict=True)
        added = Manifest(self.fields, shards, layouts, None, self.attributes)
        folder = self.folder
        old = current_manifest(folder, self.mode)
        # Already committed: NFS can report a successful rename as failed if its reply is lost.
        if old and shards[0].file in (*old.files, *old.replaced):
            return to_text(old)
        check_not_abandoned(folder, self.writer)
        if old and self.mode == "create":
            raise already_exists_error(folder)
        splits = validate_splits(folder, self.splits, added.samples)
        if old and self.mode == "append":
            new = self._appended(old, added, splits)
        else:
            new = replace(added, splits=self._store_splits(splits, added.samples))
        dropped = {*old.files, *old.replaced} - set(new.files) if old else set()
        return to_text(replace(new, replaced=tuple(sorted(dropped & set(os.listdir(folder))))))

    def _appended(self, old: Manifest, added: Manifest, splits: dict[str, Indices]) -> Manifest:
        check_fields(self.folder, added.fields, old)
        split_file = old.splits
        if splits:
            joined = {name: indices + old.samples for name, indices in splits.items()}
            if old.splits:
                for name in old.splits.ranges:
                    earlier = read_split(self.folder, old.splits, name, old.samples)
                    joined[name] = np.concatenate([earlier, joined.get(name, earlier[:0])])
            split_file = self._store_splits(joined, old.samples + added.samples)
        attributes = as_json(self.folder, old.attributes | added.attributes)
        shards, layouts = old.shards + added.shards, old.layouts + added.layouts
        return Manifest(old.fields, shards, layouts, split_file, attributes)

    def _store_splits(self, splits: dict[str, Indices], samples: int) -> SplitFile | None:
        if not splits:
            return None
        described, content = encode_splits(self.folder, splits, samples)
        name = f"{self.stem}-{described.file}"
        with durable.replacing(self.folder / name) as temporary:
            temporary.write_bytes(content)
        return replace(described, file=name)
