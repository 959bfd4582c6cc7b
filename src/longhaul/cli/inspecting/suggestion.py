"""Guesses the `fields` that would read a source, and tries them."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from longhaul.cli.inspecting.items import Item
from longhaul.cli.inspecting.rocking import is_rocking_curve
from longhaul.config.dataset import Recipe
from longhaul.errors import LonghaulError
from longhaul.formats.contents import CROPS, RUNS, TABLE, Entry
from longhaul.formats.members import Files
from longhaul.formats.units import METRES
from longhaul.models.ptychonn.given import MAX_MODES
from longhaul.prepare.samples import (
    BLANK,
    DIFFRACTION,
    FRAMES,
    IMAGE,
    INTENSITY,
    LABEL,
    MISSING_COUNT,
    POSITIONS,
    Samples,
)
from longhaul.prepare.segmentation import member_samples
from longhaul.prepare.stacks import scan_in
from longhaul.prepare.step import describe

FILE = "data"
HELD_OUT = 0.25
FRAMES_SAMPLED = 256
_MASKS = re.compile("label|mask|truth|gt|seg|annot", re.IGNORECASE)
Source = dict[str, Any]


@dataclass
class Suggestion:
    fields: dict[str, Source] = field(default_factory=dict)
    probe: Source | None = None
    is_rocking_curve: bool = False


def suggest(items: list[Item], files: Files) -> Suggestion:
    for item in (item for item in items if item.contents.format == "HDF5" and not item.pattern):
        if found := _from_cxi_or_nexus(item, files):
            found.probe = _probe(items, files, found.fields)
            return found
    found = Suggestion(_stack(items, files) or _images(items, files))
    if found.fields.keys() in ({FRAMES}, {IMAGE}):
        (source,) = found.fields.values()
        if is_rocking_curve(source, files):
            return Suggestion({INTENSITY: source}, is_rocking_curve=True)
    if FRAMES in found.fields:
        found.probe = _probe(items, files, found.fields)
    return found


def try_fields(fields: dict[str, Source], files: Files) -> list[str]:
    """Reads a sample with these fields, and returns lines that describe the result."""
    recipe = Recipe.model_validate({"fields": fields})
    if recipe.is_by_members:
        members = member_samples(recipe.fields, files)
        return [_samples(len(members.rows), members.shapes())]
    samples = Samples(recipe.fields, files)
    samples.read(0, 1)
    lines = [_samples(samples.count, samples.shapes)]
    if (positions := samples.positions()) is not None:
        rows, columns = np.ptp(positions, axis=0)
        lines.append(f"The positions span {rows:.1f} rows and {columns:.1f} columns.")
    if samples.geometry:
        values = (f"{name} {value:.6g}" for name, value in samples.geometry.stated.items())
        lines.append(f"The geometry is {', '.join(values)}.")
    for name, count in samples.masked_pixels().items():
        lines.append(f"A mask covers {count:,} of the pixels in {name}.")
    return lines + _missing(samples)


def _missing(samples: Samples) -> list[str]:
    """Describes the data that preparation would treat as missing, from frames across the scan."""
    if not (detector := samples.detector):
        return []
    rows = np.unique(np.linspace(0, samples.count - 1, FRAMES_SAMPLED).astype(int)).tolist()
    batches = [samples.read(row, row + 1) for row in rows]
    counts = [int(batch[MISSING_COUNT][0]) for batch in batches if not batch[BLANK][0]]
    always = int(detector.bad.unpacked().sum()) if detector.bad else 0
    others, blank = sum(counts) - always * len(counts), len(rows) - len(counts)
    if not (always or others or blank):
        return []
    return [
        f"Left out as missing: {always:,} pixels of every frame; and, of the {len(rows):,} frames "
        f"that were looked at, {blank:,} blank ones and {others:,} more pixels."
    ]


def training_settings(found: Suggestion, files: Files) -> dict[str, Any]:
    """Returns the steps and the split that are needed to train on a scan."""
    probe = {"probe": found.probe} if found.probe else {}
    steps: list[Any] = [{"reconstruct": probe | {"rows": [0, 1 - HELD_OUT]}}]
    try:
        samples = Samples(Recipe.model_validate({"fields": found.fields}).fields, files)
        frame = np.abs(samples.read(0, min(samples.count, 4))[FRAMES].astype(np.float64)).sum(0)
    except LonghaulError:
        return {"prepare": steps}
    middle = tuple(slice(side // 4, side - side // 4) for side in frame.shape)
    if np.fft.fftshift(frame)[middle].sum() > 2 * frame[middle].sum():
        steps.insert(0, "fftshift")
    size = frame.shape[0] if len(set(frame.shape)) == 1 else list(frame.shape)
    steps.append({"patches": {"size": size}})
    return {"prepare": steps, "split": {"by": "region", "test": HELD_OUT}}


def _samples(count: int, shapes: dict[str, tuple[int, ...]]) -> str:
    each = ", ".join(f"{name} of {describe(shape)}" for name, shape in shapes.items())
    return f"That gives {count:,} sample{'s' * (count != 1)}: {each}."


def _source(item: Item, files: Files, entry: Entry | None = None) -> Source:
    source = {"file": FILE}
    if item.pattern:
        source["members"] = item.pattern
    elif len(files.members[FILE]) > 1:
        source["member"] = item.names[0]
    return source | ({"array": entry.name} if entry and entry.name else {})


def _from_cxi_or_nexus(item: Item, files: Files) -> Suggestion | None:
    try:
        scan = scan_in(files.members[FILE][item.names[0]], None, "", files)
    except LonghaulError:
        return None
    if not (scan and scan.frames):
        return None
    fields = {FRAMES: _source(item, files)}
    if path := scan.translation or (scan.motors and scan.motors["x"][0]):
        unit = next((each.unit for each in item.arrays if each.name == path), None) or scan.unit
        fields[POSITIONS] = _source(item, files) | ({"unit": unit} if unit in METRES else {})
    return Suggestion(fields)


def _arrays(items: list[Item]) -> Iterator[tuple[Item, Entry, tuple[int, ...]]]:
    return ((item, entry, entry.shape or ()) for item in items for entry in item.arrays)


def _stack(items: list[Item], files: Files) -> dict[str, Source]:
    """Finds the largest array that is a stack of images, or a series of images with positions."""
    by_size = sorted(_arrays(items), key=lambda each: -math.prod(each[2]) * len(each[0].names))
    for item, entry, shape in by_size:
        if len(shape) < 2 or min(shape[-2:]) < 4 or _is_complex(entry):
            continue
        counts = {math.prod(shape[:-2]) * len(item.names): 0}
        if item.contents.format == "MATLAB" and not item.pattern:
            counts = {math.prod(shape[2:]): 2 - len(shape), math.prod(shape[:-2]): len(shape) - 2}
        for count, axes in counts.items():
            if count > 1 and (positions := _positions(items, files, count)):
                is_clear = not axes or (shape[0] == shape[1]) != (shape[-2] == shape[-1])
                frames = _source(item, files, entry) | ({} if is_clear else {"sample_axes": axes})
                return {FRAMES: frames, POSITIONS: positions}
    for item, entry, shape in by_size[:1]:
        if len(shape) > 2:
            is_volume = len(set(shape[-3:])) == 1 or (item.pattern and len(shape) == 3)
            volume = DIFFRACTION if _is_complex(entry) else INTENSITY
            return {volume if is_volume else FRAMES: _source(item, files, entry)}
    return {}


def _positions(items: list[Item], files: Files, count: int) -> Source | None:
    singles: dict[str, tuple[Item, Entry]] = {}
    for item, entry, shape in _arrays([item for item in items if not item.pattern]):
        unit = {"unit": entry.unit} if entry.unit in METRES else {}
        if item.contents.format == TABLE:
            if shape == (count,):
                unit = next(({"unit": e.unit} for e in item.arrays if e.unit in METRES), {})
                return _source(item, files) | unit
        elif math.prod(shape) == 2 * count and 2 in (shape[0], shape[-1]):
            return _source(item, files, entry) | unit
        elif math.prod(shape) == count:
            name = re.split("[/.]", entry.name or item.names[0])[-1].lower()
            for axis in re.findall("^[xy]|[xy]$", name)[:1]:
                singles.setdefault(axis, (item, entry))
    if len(singles) < 2:
        return None
    (item, y), (other, x) = singles["y"], singles["x"]
    unit = {"unit": y.unit} if y.unit in METRES else {}
    if item is other:
        return _source(item, files) | {"axes": [y.name, x.name]} | unit
    return {"file": FILE, "axes": [item.names[0], other.names[0]]}


def _images(items: list[Item], files: Files) -> dict[str, Source]:
    series = [i for i in items if i.pattern and i.arrays and len(i.arrays[0].shape or ()) == 2]
    masks = [item for item in series if _MASKS.search(item.pattern or "")]
    images = [item for item in series if item not in masks] or masks
    if not images or any(item.contents.format == CROPS for item in items):
        return {}
    fields = {IMAGE: _source(images[0], files)}
    if masks and images is not masks:
        fields[LABEL] = _source(masks[0], files)
    elif runs := [item for item in items if item.contents.format == RUNS]:
        fields[LABEL] = _source(runs[0], files) | {"run_lengths": "all"}
    return fields


def _probe(items: list[Item], files: Files, fields: dict[str, Source]) -> Source | None:
    for item, entry, shape in _arrays([item for item in items if not item.pattern]):
        name = f"{item.names[0]} {entry.name}".lower()
        is_one_image = len(shape) > 1 and math.prod(shape[:-2]) <= (
            MAX_MODES if _is_complex(entry) else 1
        )
        if is_one_image and POSITIONS in fields and re.search("probe|illumination", name):
            return _source(item, files, entry)
    return None


def _is_complex(entry: Entry) -> bool:
    return entry.dtype is not None and entry.dtype.kind == "c"
