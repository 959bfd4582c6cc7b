"""Reads the metrics, history and figures among a task's outputs.

User-defined stages write these files too, so their sizes and contents are checked.
"""

import base64
import io
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from PIL import Image

from longhaul import tables
from longhaul.report.frc import RingCorrelation, ring_correlation
from longhaul.report.lineage import Entry
from longhaul.report.pairs import FOUND, REFERENCE
from longhaul.report.privacy import Censor
from longhaul.report.reading import Unreadable, check_value_count, read_json_object, read_limited
from longhaul.schema import flattened

METRICS, HISTORY, PREDICTIONS = "metrics.json", "history.csv", "predictions.h5"
MEDIA = {".png": "png", ".jpg": "jpeg", ".jpeg": "jpeg", ".gif": "gif", ".svg": "svg+xml"}
FIGURES_A_TASK = 6
MAX_CURVES = 24
# The limit for a figure, and for each image or stack that is correlated.
MAX_PIXELS = 2**26
SMALLER_SIDES_PX = (1600, 1100, 800, 560, 400, 280)


@dataclass(frozen=True)
class Figure:
    name: str
    uri: str
    is_reduced: bool


@dataclass
class Findings:
    """What the report shows of one task's outputs."""

    entry: Entry
    metrics: dict[str, Any] = field(default_factory=dict)  # by dotted name
    warnings: list[str] = field(default_factory=list)
    history: dict[str, list[float]] = field(default_factory=dict)  # by column; NaN where blank
    figures: list[Figure] = field(default_factory=list)
    rings: dict[str, RingCorrelation] = field(default_factory=dict)  # by quantity
    pixel_size_m: float | None = None

    @cached_property
    def losses(self) -> dict[str, list[float]]:
        return {
            name: values
            for name, values in self.history.items()
            if "loss" in name.lower() and any(map(math.isfinite, values))
        }

    @property
    def resolutions(self) -> dict[str, float | None]:
        """The FRC resolutions, as extra metrics."""
        found = {}
        for quantity, rings in self.rings.items():
            found[f"{quantity}_resolution_px"] = period = rings.resolution_px
            if self.pixel_size_m:
                found[f"{quantity}_resolution_m"] = period and period * self.pixel_size_m
        return found


def figures_among(outputs: Mapping[str, Path]) -> list[str]:
    return [name for name in outputs if Path(name).suffix.lower() in MEDIA]


def read_findings(
    entry: Entry, outputs: Mapping[str, Path], figure_bytes: int, censor: Censor
) -> Findings:
    """Reads a task's outputs. A figure larger than `figure_bytes` is downscaled."""
    findings, figures = Findings(entry), figures_among(outputs)
    if len(figures) > FIGURES_A_TASK:
        findings.warnings.append(f"Only {FIGURES_A_TASK} of {len(figures):,} figures are shown.")
    for name in (METRICS, HISTORY, PREDICTIONS, *figures[:FIGURES_A_TASK]):
        if (path := outputs.get(name)) is None:
            continue
        try:
            if name == METRICS:
                _read_metrics(findings, censor(read_json_object(path)))
            elif name == HISTORY:
                _read_history(findings, path, censor)
            elif name == PREDICTIONS:
                _compare_images(findings, path)
            else:
                findings.figures.append(_figure(censor(name), path, figure_bytes))
        # Libraries raise many types, and one bad file must not fail the page.
        except Exception as error:
            cause = str(error).replace(str(path), name)
            if isinstance(error, Unreadable):
                cause = f"it{cause.removeprefix(name)}."
            findings.warnings.append(censor(f"{name} of {entry.name} is left out: {cause}"))
    return findings


def _read_metrics(findings: Findings, stored: dict[str, Any]) -> None:
    if isinstance(stored.get("warnings"), list):
        findings.warnings += map(str, stored.pop("warnings"))
    if str(stored.get("format")).startswith("longhaul-"):
        stored = {k: v for k, v in stored.items() if k not in ("format", "format_version")}
    findings.metrics = flattened(stored)


def _read_history(findings: Findings, path: Path, censor: Censor) -> None:
    """Reads history.csv, whose header is the first line that has an `epoch` column."""
    text = tables.decoded(read_limited(path))
    check_value_count(path, sum(map(text.count, ("\n", *tables.SEPARATORS))))
    table = tables.find_table(
        text, path.name, lambda c: len(c) > 1 and "epoch" in map(str.lower, c)
    )
    if table is None:
        raise ValueError("it needs a column named epoch, and one for each loss.")
    names = [cell.lower() for cell in table.header.cells]
    check_value_count(path, len(names) * text.count("\n"))
    numbers = table.frame().map(_number, separator=table.separator).astype(float)
    places = {name: place for place, name in enumerate(names)}
    kept = numbers[np.isfinite(numbers[places["epoch"]])]
    if kept.empty:
        raise ValueError("it has no row with a number for epoch.")
    losses = [name for name in names if "loss" in name]
    if left_out := set(losses[MAX_CURVES:]):
        findings.warnings.append(f"Only {MAX_CURVES} of {len(losses):,} losses are shown.")
    shown = (name for name in names if name not in left_out)
    findings.history = {censor(n): kept[places[n]].tolist() for n in shown}


def _number(cell: str, separator: str) -> float:
    try:
        return float(cell if separator == "," else cell.replace(",", "."))
    except ValueError:
        return math.nan


def _compare_images(findings: Findings, path: Path) -> None:
    with h5py.File(path, "r", locking=False) as file:
        names = (FOUND, REFERENCE) if FOUND in file else ("stitched", "reference")
        found, reference = map(file.get, names)
        if not (isinstance(found, h5py.Group) and isinstance(reference, h5py.Group)):
            return
        size_m = float(file.attrs.get("pixel_size_m", 0))
        findings.pixel_size_m = size_m if 0 < size_m < math.inf else None
        for quantity in sorted(set(found) & set(reference) - {"held_out"}, reverse=True):
            images = _pixels(found[quantity]), _pixels(reference[quantity])
            is_marked = "held_out" in found
            region = _pixels(found["held_out"]) if is_marked else np.ones(images[0].shape[-2:])
            fit = images[0].shape == images[1].shape and images[0].shape[-2:] == region.shape
            if not fit or region.ndim != 2 or any(map(np.iscomplexobj, images)):
                raise ValueError(f"its images of {quantity} are not real, flat and of one shape.")
            if rings := ring_correlation(*images, region.astype(bool)):
                findings.rings[quantity] = rings


def _pixels(stored: h5py.Dataset) -> Any:
    """Reads a dataset after checking its size, since a small file can declare a huge array."""
    if stored.dtype.kind not in "biufc":
        raise ValueError(f"its {stored.name} holds no numbers.")
    _require_few_pixels(stored.size)
    return stored[()]


def _require_few_pixels(count: int) -> None:
    if count > MAX_PIXELS:
        raise ValueError(f"it has an image of more than {MAX_PIXELS:,} pixels. Reduce that.")


def _figure(name: str, path: Path, max_bytes: int) -> Figure:
    kind, is_reduced = MEDIA[path.suffix.lower()], path.stat().st_size > max_bytes
    if kind == "svg+xml":
        if is_reduced:
            raise ValueError("it is too large for the page. Save it as a PNG.")
        # As an <img>, it can neither run a script nor fetch anything.
        content = path.read_bytes()
    else:
        with Image.open(path, formats=("PNG", "JPEG", "GIF")) as image:
            _require_few_pixels(image.width * image.height)
            image.load()
            content = _reduced(image, max_bytes) if is_reduced else path.read_bytes()
        kind = "jpeg" if is_reduced else kind
    return Figure(
        name, f"data:image/{kind};base64,{base64.b64encode(content).decode()}", is_reduced
    )


def _reduced(image: Image.Image, max_bytes: int) -> bytes:
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    flat = flat.convert("RGB")
    for side_px in SMALLER_SIDES_PX:
        flat.thumbnail((side_px, side_px))
        flat.save(stream := io.BytesIO(), "jpeg", quality=82)
        if stream.tell() <= max_bytes:
            break
    return stream.getvalue()
