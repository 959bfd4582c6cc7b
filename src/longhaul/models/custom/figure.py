"""A figure of some samples, whatever their shapes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

Array = NDArray[Any]

PANEL_INCHES = 2.8
MOST_PANELS = 8
MOST_CHANNELS = 4
MOST_CLASSES = 30
MOST_PIXELS_A_SIDE = 1024


@dataclass(frozen=True)
class Comparison:
    """A prediction beside its target."""

    found: Array
    truth: Array
    is_classes: bool


@dataclass(frozen=True)
class Example:
    title: str
    arrays: Mapping[str, Array]  # the inputs, and outputs that have no target
    comparisons: Mapping[str, Comparison] = field(default_factory=dict)


def draw(
    path: Path, caption: str, examples: Sequence[Example], numbers: Mapping[str, Comparison | Array]
) -> None:
    """`numbers` are of all samples, for what has only one number in each."""
    rows = [_panels(example)[:MOST_PANELS] for example in examples]
    # One kind of scale for a whole column, so that its samples can be compared.
    logarithmic = {
        title
        for row in rows
        for title, lines, limits in row
        if not limits and _spans_decades(lines)
    }
    across = max(len(numbers), *map(len, rows), 2)
    down = len(rows) + bool(numbers)
    figure = Figure(figsize=(across * 1.15 * PANEL_INCHES, down * PANEL_INCHES + 0.5))
    figure.set_layout_engine("constrained")
    figure.suptitle(caption, parse_math=False, wrap=True)
    parts = list(figure.subfigures(down, squeeze=False)[:, 0])
    if numbers:
        all_axes = parts.pop(0).subplots(1, len(numbers), squeeze=False)[0]
        for axes, (name, values) in zip(all_axes, numbers.items(), strict=True):
            _overview(axes, name, values)
    for part, example, panels in zip(parts, examples, rows, strict=True):
        part.suptitle(example.title, parse_math=False, fontsize="medium")
        all_axes = part.subplots(1, len(panels), squeeze=False)[0] if panels else []
        for axes, (title, lines, limits) in zip(all_axes, panels, strict=True):
            _show(axes, title, lines, limits, "symlog" if title in logarithmic else None)
    figure.savefig(path, format="png", dpi=100, metadata={"Software": None})


# A title, one picture or some named curves, and a picture's range of values.
Panel = tuple[str, dict[str, Array], tuple[float, float] | None]


def _panels(example: Example) -> list[Panel]:
    panels: list[Panel] = [
        (title, {"": values}, None)
        for name, array in example.arrays.items()
        for title, values in _views(name, array).items()
    ]
    for name, pair in example.comparisons.items():
        kind = np.result_type(pair.found, pair.truth)
        founds, truths = (_views(name, each.astype(kind)) for each in (pair.found, pair.truth))
        for (title, truth), found in zip(truths.items(), founds.values(), strict=True):
            if truth.ndim == 1:
                panels.append((title, {"true": truth, "predicted": found}, None))
                continue
            both = np.concatenate([truth.ravel(), found[np.isfinite(found)]])
            limits = (float(both.min()), float(both.max())) if np.ptp(both) else None
            panels += [(f"predicted {title}", {"": found}, limits), (title, {"": truth}, limits)]
            if kind.kind != "c":
                error = abs(found - truth)
                if pair.is_classes:  # An ignored label is negative.
                    error = ((found != truth) & (truth >= 0)).astype(int)
                panels.append(("wrong" if pair.is_classes else "error", {"": error}, None))
    return panels


def _views(name: str, array: Array) -> dict[str, Array]:
    """As real curves or pictures. Of more axes, the first channel or the middle slice."""
    if not array.size:  # as a graph's edges may be
        return {}
    values = np.squeeze(array)
    if values.ndim > 2 and values.shape[-1] <= MOST_CHANNELS < values.shape[0]:
        values = np.moveaxis(values, -1, 0)
    places = [0 if side <= MOST_CHANNELS else side // 2 for side in values.shape[:-2]]
    if places:
        values, name = values[tuple(places)], f"{name}{places}"
    if values.ndim == 2:
        step = -(-max(values.shape) // MOST_PIXELS_A_SIDE)
        values = values[::step, ::step]
    if values.dtype.kind == "c" and values.ndim:
        return {f"|{name}|": abs(values), f"phase of {name}": np.angle(values)}
    return {name: values.astype(np.float64)} if values.ndim else {}


def _spans_decades(lines: dict[str, Array]) -> bool:
    """As diffraction does, which would otherwise show as one bright pixel."""
    return any(each.min() >= 0 and each.max() > 50 * each.mean() > 1 for each in lines.values())


def _show(
    axes: Axes,
    title: str,
    lines: dict[str, Array],
    limits: tuple[float, float] | None,
    norm: str | None,
) -> None:
    axes.set_title(title, fontsize="medium", parse_math=False)
    for label, values in lines.items():
        if values.ndim == 1:
            axes.plot(values, label=label, marker="." if len(values) < 32 else "")
            continue
        low, high = limits or (None, None)
        aspect: Any = "equal" if max(values.shape) <= 4 * min(values.shape) else "auto"
        picture = axes.imshow(values, norm=norm, vmin=low, vmax=high, aspect=aspect)
        axes.figure.colorbar(picture, ax=axes, shrink=0.8)
        axes.set(xticks=[], yticks=[])
    if len(lines) > 1:
        axes.legend(frameon=False)


def _overview(axes: Axes, name: str, values: Comparison | Array) -> None:
    axes.set_title(name, fontsize="medium", parse_math=False)
    if not isinstance(values, Comparison):
        axes.hist(_real(values)[np.isfinite(values)].astype(np.float64), bins=30)
        axes.set(xlabel="predicted", ylabel="samples")
        return
    found, truth = _real(values.found), _real(values.truth)
    classes = int(max(found.max(), truth.max())) + 1 if values.is_classes else 0
    if 0 < classes <= MOST_CLASSES:
        edges = np.arange(classes + 1) - 0.5
        picture = axes.hist2d(truth, found, bins=(edges, edges), cmap="Blues")[3]
        axes.figure.colorbar(picture, ax=axes, label="samples")
        axes.locator_params(integer=True)
    else:
        axes.plot(truth, found, ".", markersize=3)
        axes.axline((truth[0], truth[0]), slope=1, color="grey", linewidth=0.8)
    axes.set(xlabel="true", ylabel="predicted", box_aspect=1)


def _real(values: Array) -> Array:
    return abs(values) if values.dtype.kind == "c" else values
