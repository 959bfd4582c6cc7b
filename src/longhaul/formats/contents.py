"""Lists what a user's file contains, without reading its large arrays."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, natural_order
from longhaul.formats.columns import read_columns
from longhaul.formats.crops import is_index_header, read_crops
from longhaul.formats.hdf5 import array_at
from longhaul.formats.hdf5_tree import Node, as_text, links_in, opened
from longhaul.formats.headers import NoTableError
from longhaul.formats.limits import MAX_TEXT_BYTES
from longhaul.formats.matlab import variables
from longhaul.formats.members import Member
from longhaul.formats.opening import open_array
from longhaul.formats.pictures import read_picture
from longhaul.formats.run_lengths import is_runs_header, read_run_lengths
from longhaul.formats.signatures import PICTURES, Format, format_of
from longhaul.formats.spans import Span
from longhaul.tables import SEPARATORS, SPACES, decoded, find_table

# The values of arrays up to this size are shown.
VALUES_SHOWN = 3
TEXT_SHOWN = 60


@dataclass(frozen=True)
class Entry:
    """An array or another named object in a file."""

    name: str | None  # as the `array` setting takes it; None if it is the file's only array
    shape: tuple[int, ...] | None = None
    dtype: np.dtype[Any] | None = None
    unit: str | None = None
    note: str = ""
    is_error: bool = False


@dataclass(frozen=True)
class Contents:
    format: Format | str
    entries: list[Entry]


CROPS, RUNS, TABLE = "index of crops", "run lengths", "table"


def contents_of(member: Member, where: str) -> Contents:
    """List a file. An unreadable file raises; an unreadable item becomes an error entry."""
    span = member.span(where)
    kind = format_of(span)
    if kind == "HDF5":
        with opened(span, where) as root:
            links = links_in(root)
            paths = sorted(links, key=natural_order)
            return Contents(kind, [e for path in paths for e in _in_hdf5(root, path, links[path])])
    if kind == "MATLAB":
        found = variables(span, where).items()
        return Contents(
            kind, [Entry(n, note=v) if isinstance(v, str) else _entry(n, v) for n, v in found]
        )
    if kind == "text":
        return _in_text(span, where)
    if kind in PICTURES and (kind != "TIFF" or _is_one_picture(span, where)):
        colours = read_picture(span, where).colours
        note = f"{len(colours)} channels" * (len(colours) > 1)
        return Contents(kind, [Entry(None, colours.shape[1:], colours.dtype, note=note)])
    array = open_array(span, None, where)
    shape = tuple(side for axis, side in enumerate(array.shape) if axis not in array.channel_axes)
    if array.channel_axes:
        note = f"{math.prod(array.shape[axis] for axis in array.channel_axes)} channels"
        return Contents(kind, [Entry(None, shape, array.dtype.newbyteorder("="), note=note)])
    return Contents(kind, [_entry(None, array)])


def _is_one_picture(span: Span, where: str) -> bool:
    """Return whether a TIFF is a single image with several channels."""
    array = open_array(span, None, where)
    return 0 < len(array.channel_axes) == len(array.shape) - 2


def _entry(name: str | None, array: Array, note: str = "") -> Entry:
    if 0 < math.prod(array.shape) <= VALUES_SHOWN:
        values = ", ".join(f"{value:g}" for value in array.read_all().ravel().tolist())
        note = f"= {values} {note}".strip()
    return Entry(name, array.shape, array.dtype.newbyteorder("="), array.unit, note)


def _in_hdf5(root: Node, path: str, link: Any) -> Iterator[Entry]:
    note = ""
    if isinstance(link, h5py.SoftLink | h5py.ExternalLink):
        note = f"→ {link.filename}:{link.path}" if hasattr(link, "filename") else f"→ {link.path}"
    try:
        with root.scoped() as here:
            node = here.get(path)
            if node and node.is_array:
                yield _array_in_hdf5(node, note)
            elif note:
                yield Entry(path, note=f"{note}, a group")
    except LonghaulError as error:
        yield Entry(path, note=str(error).removeprefix(f"{root.file}: {path} "), is_error=True)


def _array_in_hdf5(node: Node, note: str) -> Entry:
    dataset = node.item
    if dataset.dtype.kind in "OSU" and not (dataset.is_virtual or dataset.external):
        text = node.scalar_text
        shown = repr(text[:TEXT_SHOWN] + "…" * (len(text) > TEXT_SHOWN)) if text else "not numbers"
        return Entry(node.path, note=f"{shown} {note}".strip())
    if dataset.dtype.kind == "V" and len(dataset.dtype.names or ()) != 2:
        return Entry(node.path, note=f"records of {', '.join(dataset.dtype.names or ['bytes'])}")
    array, creation = array_at(node), dataset.id.get_create_plist()
    filters = [as_text(creation.get_filter(n)[3]) for n in range(creation.get_nfilters())]
    notes = [note, *(name.partition(";")[0].partition(" filter")[0] for name in filters)]
    if dataset.is_virtual:
        files = {each.file_name for each in dataset.virtual_sources()} - {"."}
        others = f" and {len(files) - 1:,} more" * (len(files) > 1)
        notes.append(f"virtual, from {min(files)}{others}" if files else "virtual")
    return _entry(node.path, array, ", ".join(filter(None, notes)))


def _in_text(span: Span, where: str) -> Contents:
    if span.length() > MAX_TEXT_BYTES:
        return Contents("text", [])
    content = span.head(span.length())
    text = decoded(content)
    if find_table(text, where, is_index_header, (*SEPARATORS, SPACES)):
        crops = read_crops(span, where)
        images, first = len({crop.image for crop in crops}), crops[0]
        note = f"{len(crops):,} crops of {first.width}×{first.height}, from {images:,} images"
        return Contents(CROPS, [Entry(None, note=note)])
    if find_table(text, where, is_runs_header):
        runs = read_run_lengths(content, where)
        classes = sorted({row.class_id for rows in runs.values() for row in rows})
        return Contents(RUNS, [Entry(None, note=f"{len(runs):,} images, with classes {classes}")])
    try:
        columns, entries = read_columns(span, where), []
    except NoTableError:
        return Contents("text", [])
    for place, name in enumerate(columns.names):
        label = name or str(place + 1)
        if not any(columns.cells[place]):
            continue
        try:
            values = columns.column(place).read_all()
        except LonghaulError as error:
            entries.append(
                Entry(label, note=str(error).removeprefix(f"{where}, ").partition(". ")[0])
            )
            continue
        note = f"from {values.min():g} to {values.max():g}"
        entries.append(Entry(label, values.shape, values.dtype, columns.units[place], note))
    return Contents(TABLE, entries)
