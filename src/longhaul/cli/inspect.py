"""List what a file, an archive or a folder holds, and suggest a config that reads it."""

import argparse
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import yaml

from longhaul.cli.inspecting.items import MAX_ITEMS, Item, items_in
from longhaul.cli.inspecting.products import product_lines
from longhaul.cli.inspecting.rocking import advice, steps_for
from longhaul.cli.inspecting.sources import is_single, is_too_large, list_large_archive, members_at
from longhaul.cli.inspecting.suggestion import FILE, suggest, training_settings, try_fields
from longhaul.errors import LonghaulError
from longhaul.fetch.lists.reading import read_list
from longhaul.fetch.placeholders import HEAD_BYTES, reject_placeholder
from longhaul.fetch.reference import INDEX
from longhaul.fetch.settings import SINGLE_MEMBER
from longhaul.formats.columns import read_columns
from longhaul.formats.contents import RUNS, TABLE, Entry, contents_of
from longhaul.formats.members import Files, Member
from longhaul.formats.spans import Span
from longhaul.prepare.samples import FRAMES, POSITIONS
from longhaul.prepare.step import describe
from longhaul.shards import Dataset, cerebras
from longhaul.shards.format import MANIFEST_NAME, check_file
from longhaul.tables import decoded, is_text

MAX_COLUMN_WIDTH = 60


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", type=Path, help="a file, an archive, a folder, or a shard folder")


def run(args: argparse.Namespace) -> None:
    path = Path(os.path.expanduser(args.path))
    if not (path.is_file() or path.is_dir()):
        is_address = re.match(r"https?:/", str(path))
        hint = "Download it first" if is_address else "Correct the path"
        raise LonghaulError(f"{path} is not a local file or folder. {hint}.")
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for line in _lines(path):
            print(_printable(line).encode(encoding, "backslashreplace").decode(encoding))
    except LonghaulError as error:
        raise LonghaulError("\n".join(map(_printable, str(error).split("\n")))) from None


def _printable(line: str) -> str:
    """Escapes control characters, since names in a file could hold terminal escape codes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)


def _lines(path: Path) -> Iterator[str]:
    if _is_shards(path):
        yield from _shards(path)
    elif is_too_large(path):
        yield f"{path}: an archive, too large to unpack here. Its first members are:"
        yield from _aligned(list(islice(list_large_archive(path), MAX_ITEMS)))
    elif path.is_file() and _is_list(path):
        listed, _ = read_list(path, None, str(path))
        hosts = ", ".join(sorted({each.host for each in listed}))
        yield f"{path}: a list of {len(listed):,} addresses, at {hosts}"
        yield from _config(path, {"files": {FILE: {"path": str(path), "list": True}}})
    else:
        with members_at(path) as members:
            yield from _source(path, members)


def _is_list(path: Path) -> bool:
    head = Span(path).head(HEAD_BYTES)
    reject_placeholder(head, str(path))
    lines = decoded(head).splitlines() if is_text(head) else []
    lines = [line.lower() for line in lines if line.strip() and not line.startswith("#")]
    return 2 * sum("://" in line for line in lines) >= len(lines) > 0


def _is_shards(path: Path) -> bool:
    if not path.is_dir():
        return False
    try:
        if (path / MANIFEST_NAME).is_file():
            return b"longhaul" in Span(path / MANIFEST_NAME).head(HEAD_BYTES)
        return cerebras.build_manifest(path) is not None
    except LonghaulError:
        return False


def _shards(folder: Path) -> Iterator[str]:
    samples = Dataset(folder)
    for file, shard in zip(samples.files, samples.shards, strict=True):
        check_file(file, shard)
    size = sum(shard.bytes for shard in samples.shards)
    yield f"{folder}: {len(samples):,} samples in {len(samples.shards):,} shards, {size:,} bytes"
    yield from _aligned([(name, str(field)) for name, field in samples.fields.items()])
    if samples.splits:
        counts = (f"{name} {len(Dataset(folder, name)):,}" for name in samples.splits)
        yield f"Splits: {', '.join(counts)}"
    if samples.attributes:
        yield "Attributes:"
        shown = {name: _flow(value) for name, value in samples.attributes.items()}
        # A probe or a mask is pages of base64.
        yield from _aligned(
            [(n, re.sub(r"content: [\w+/=]{40,}", "…", v)) for n, v in shown.items()]
        )
    if (folder / INDEX).is_file():
        yield from _config(folder, {"reference": {"path": str(folder)}})


def _source(path: Path, members: Mapping[str, Member]) -> Iterator[str]:
    if not members:
        raise LonghaulError(f"{path} holds no files. Correct the path.")
    if is_single(members):
        items = [Item([SINGLE_MEMBER], None, contents_of(members[SINGLE_MEMBER], str(path)))]
        yield f"{path}: {items[0].contents.format}"
        yield from _aligned([_cells(e.name or "", e) for e in items[0].contents.entries])
    else:
        items = items_in(members)
        kind = "a folder" if path.is_dir() else "an archive"
        yield f"{path}: {kind} of {len(members):,} member{'s' * (len(members) > 1)}"
        yield from _aligned([row for item in items for row in _rows(item)])
        if left := len(members) - sum(len(item.names) for item in items):
            yield f"  and {left:,} more"
    if is_single(members) and items[0].contents.format in (TABLE, RUNS):
        fields = _table_fields(items[0], members[SINGLE_MEMBER], str(path))
        yield from _config(path, {"files": {FILE: {"path": str(path)}}, "fields": fields})
        return
    files = Files(_name(path), {FILE: members})
    found = suggest(items, files)
    if lines := product_lines(files):
        yield from ("", *lines)
    # A product's stack of modes is not a stack of frames.
    if not found.fields or (lines and POSITIONS not in found.fields):
        return
    dataset: dict[str, Any] = {"files": {FILE: {"path": str(path)}}, "fields": found.fields}
    is_scan = {FRAMES, POSITIONS} <= found.fields.keys()
    if is_scan:
        dataset |= training_settings(found, files)
    if found.is_rocking_curve:
        dataset["prepare"] = steps_for(items, FILE)
    yield from _config(path, dataset)
    yield from (f"# {line}" for line in advice() if found.is_rocking_curve)
    try:
        yield from (f"# {line}" for line in try_fields(found.fields, files))
    except LonghaulError as error:
        yield from (f"# {line}" for line in f"That is not enough yet: {error}".splitlines())


def _table_fields(item: Item, member: Member, where: str) -> dict[str, Any]:
    if item.contents.format == RUNS:
        return {"label": {"file": FILE, "run_lengths": "all"}}
    columns = read_columns(member.span(where), where)
    source: dict[str, Any] = {"file": FILE}
    try:
        unit = columns.units[columns.axes()[0]]
    except LonghaulError:
        return {"positions": source | {"axes": ["ROW", "COLUMN"]}}
    return {"positions": source | ({"unit": unit} if unit else {})}


def _rows(item: Item) -> Iterator[Sequence[str]]:
    name, contents = item.pattern or item.names[0], item.contents
    kind = contents.format
    if item.pattern:
        kind = f"{len(item.names):,} {kind} files, {item.names[0]} to {item.names[-1]}"
    if [entry.name for entry in contents.entries] == [None]:
        *cells, note = _cells(name, contents.entries[0])
        yield *cells, ", ".join(filter(None, (kind, note)))
    else:
        yield name, "", kind
        yield from (_cells(f"  {entry.name}", entry) for entry in contents.entries)


def _cells(name: str, entry: Entry) -> Sequence[str]:
    shape = describe(entry.shape) if entry.shape else ""
    kind = " ".join(filter(None, (shape, entry.dtype and entry.dtype.name, entry.unit)))
    return name, "FAULT" if entry.is_error else kind, entry.note


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [min(max(map(len, column)), MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True) if width)
        yield f"  {'  '.join(cells)}".rstrip()


def _name(path: Path) -> str:
    stem = path.absolute().name.partition(".")[0]
    return re.sub("[^A-Za-z0-9_-]+", "_", stem).strip("_-")[:80] or "mine"


def _config(path: Path, dataset: Mapping[str, Any]) -> Iterator[str]:
    yield from ("", "datasets:", f"  {_flow(_name(path))}:")
    for key, value in dataset.items():
        if key in ("reference", "split"):
            yield f"    {key}: {_flow(value)}"
            continue
        yield f"    {key}:"
        if isinstance(value, list):
            yield from (
                f"      - {step if isinstance(step, str) else _flow(step)[1:-1]}" for step in value
            )
        else:
            yield from (f"      {name}: {_flow(each)}" for name, each in value.items())


def _flow(value: Any) -> str:
    options: dict[str, Any] = {"sort_keys": False, "allow_unicode": True, "width": 2**20}
    return str(yaml.safe_dump([value], default_flow_style=True, **options)).strip()[1:-1]
