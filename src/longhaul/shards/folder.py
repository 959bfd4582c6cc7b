"""`write`: creates, appends to or refreshes a dataset, atomically."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from numpy.typing import ArrayLike

from longhaul.errors import LonghaulError
from longhaul.paths import local_path
from longhaul.shards.cerebras import has_cerebras_layout
from longhaul.shards.cleanup import check_not_abandoned, discard, marker_path, new_writer_id
from longhaul.shards.codecs import Compression, Level
from longhaul.shards.commit import commit
from longhaul.shards.dataset import Dataset, Folder
from longhaul.shards.format import Field
from longhaul.shards.manifest import Manifest, as_json
from longhaul.shards.options import check_count, check_name, writing_to
from longhaul.shards.parallel_write import WritePlan, write_shards
from longhaul.shards.revision import (
    Revision,
    already_exists_error,
    check_fields,
    current_manifest,
    validate_splits,
)
from longhaul.shards.samples import Schema
from longhaul.shards.sources import Indexable, as_source

MODES = ("create", "append", "refresh")

Fields = Mapping[str, Field | None] | Sequence[str] | None


def write(
    folder: Folder,
    samples: Any,
    *,
    fields: Fields = None,
    mode: Literal["create", "append", "refresh"] = "create",
    shards: int | None = None,
    shard_bytes: int | None = None,
    processes: int = 1,
    prefix: str = "shard",
    compression: Compression = None,
    level: Level = None,
    splits: Mapping[str, ArrayLike] | None = None,
    attributes: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Dataset:
    """Write `samples` to `folder` atomically, and return the resulting dataset.

    `samples` is a map-style dataset, an iterable, or a dict of whole columns. A sample is a dict or
    a tuple. `fields` names a tuple's items, and declares any field that should not be inferred.
    `splits` holds indices into `samples`. See docs/shards.md for the other options.
    """
    folder, writer = local_path(folder).resolve(), new_writer_id()
    _check_options(folder, mode, shards, shard_bytes, processes, prefix)
    source, attributes = as_source(folder, samples), as_json(folder, attributes or {})
    splits = validate_splits(
        folder, splits, source.count if isinstance(source, Indexable) else 2**63
    )
    current = current_manifest(folder, mode)
    if current and mode == "create":
        raise already_exists_error(folder)
    if not current and has_cerebras_layout(folder):
        raise LonghaulError(
            f"{folder} has Cerebras's layout, and a manifest would hide its samples. Convert it "
            "with write(new_folder, Dataset(folder)), and write there."
        )
    schema = _schema(folder, fields, samples, current if mode == "append" else None)
    stem = f"{prefix}-{writer}"
    plan = WritePlan(schema, stem, shards, shard_bytes, processes, compression, level, progress)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        marker_path(folder, writer).touch()
    revision = None
    try:
        revision = Revision(
            folder, writer, stem, mode, *write_shards(plan, source), splits, attributes
        )
        commit(folder, revision.text)
    except BaseException as error:
        # After any error but a LonghaulError the commit may have succeeded, so keep the files.
        if revision is None or isinstance(error, LonghaulError):
            try:
                check_not_abandoned(folder, writer)
            finally:
                discard(folder, writer)
        raise
    marker_path(folder, writer).unlink(missing_ok=True)
    return Dataset(folder)


def _check_options(
    folder: Path, mode: str, shards: int | None, size: int | None, processes: int, prefix: str
) -> None:
    if mode not in MODES:
        raise LonghaulError(f"{folder}: {mode!r} is not a mode. Use one of: {', '.join(MODES)}.")
    if shards is not None and size is not None:
        raise LonghaulError(f"{folder}: both shards and shard_bytes are given. Leave one out.")
    for option, value in (("shards", shards), ("shard_bytes", size)):
        if value is not None:
            check_count(folder, option, value)
    check_count(folder, "processes", processes)
    check_name(folder, "prefix", prefix)


def _schema(folder: Path, fields: Fields, samples: Any, current: Manifest | None) -> Schema:
    given = dict(fields) if isinstance(fields, Mapping) else dict.fromkeys(fields or ())
    usable = all(field is None or isinstance(field, Field) for field in given.values())
    if not usable or isinstance(fields, str | set) or len(given) != len(fields or ()):
        raise LonghaulError(
            f"{folder}: fields is {fields!r}. Give a list of different names, or a dict such as "
            "{'points': Field('float32', (None, 3)), 'label': None}."
        )
    declared = {name: field for name, field in given.items() if field}
    if current:
        check_fields(folder, current.fields | declared, current)
        return Schema(folder, list(given), current.fields, complete=True)
    inherited = samples.fields if isinstance(samples, Dataset) else {}
    return Schema(folder, list(given), {**inherited, **declared})
