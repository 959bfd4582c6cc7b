"""A figure of images with their predicted classes overlaid."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from numpy.typing import NDArray

WIDTH_INCHES = 12
TITLE_INCHES = 0.3
# The panels of images with a larger aspect ratio than this are stacked vertically.
WIDE = 2.5
MAX_SIDE_PX = 2048
OPACITY = 0.55
CLASS_COLOURS = colormaps["tab10"]([1, 9, 2, 6, 8, 4, 0, 5])[:, :3]
ERROR_COLOURS = {"missed": "#0040ff", "not in the mask": "#ff0030", "another class": "#ffe000"}


@dataclass(frozen=True)
class Overlay:
    title: str
    image: NDArray[Any]  # (C, H, W)
    predicted: NDArray[np.uint8]  # (H, W), with 0 for the background
    truth: NDArray[np.uint8] | None
    ignored: int  # the value in `truth` of a pixel that has no label


def draw_overlays(path: Path, overlays: Sequence[Overlay], num_classes: int, caption: str) -> None:
    rows = [_panels(overlay) for overlay in overlays]
    grids, heights = zip(*map(_layout, rows), strict=True)
    figure = Figure(figsize=(WIDTH_INCHES, sum(heights) + 0.8), layout="constrained")
    figure.suptitle(caption, parse_math=False, fontsize="x-large")
    parts = figure.subfigures(len(rows), squeeze=False, height_ratios=heights)[:, 0]
    for part, overlay, panels, grid in zip(parts, overlays, rows, grids, strict=True):
        part.suptitle(overlay.title, parse_math=False)
        for axes, name in zip(part.subplots(*grid).flat, panels, strict=True):
            axes.imshow(panels[name])
            axes.set(xticks=[], yticks=[])
            axes.set_title(name, fontsize="medium")
    # Further classes reuse the colours.
    named = range(1, min(num_classes, len(CLASS_COLOURS) + 1))
    key = [Patch(color=CLASS_COLOURS[n - 1], label=f"class {n}") for n in named]
    if overlays[0].truth is not None:
        errors = list(ERROR_COLOURS.items())[: 2 + (num_classes > 2)]
        key += [Patch(color=colour, label=name) for name, colour in errors]
    figure.legend(handles=key, loc="outside lower center", ncols=min(len(key), 7), frameon=False)
    figure.savefig(path, format="png", dpi=100, metadata={"Software": None})


def _layout(panels: dict[str, NDArray[np.float64]]) -> tuple[tuple[int, int], float]:
    """Returns the (rows, columns) of one image's panels, and their height in inches."""
    height, width, _ = panels["image"].shape
    down, across = (len(panels), 1) if width > WIDE * height else (1, len(panels))
    inches = np.clip(WIDTH_INCHES / across * height / width, TITLE_INCHES, WIDTH_INCHES / 2)
    return (down, across), down * (inches + TITLE_INCHES) + TITLE_INCHES


def _panels(overlay: Overlay) -> dict[str, NDArray[np.float64]]:
    """Returns RGB panels by title, each (H, W, 3) in [0, 1]."""
    step = math.ceil(max(overlay.predicted.shape) / MAX_SIDE_PX)
    channels = overlay.image[:, ::step, ::step].astype(np.float64)
    picture = np.moveaxis(channels if len(channels) == 3 else channels[[0, 0, 0]], 0, -1)
    low, high = np.percentile(picture, (0.5, 99.5))
    picture = ((picture - low) / ((high - low) or 1)).clip(0, 1)
    predicted = overlay.predicted[::step, ::step]
    panels = {"image": picture, "prediction": _tinted(picture, predicted, CLASS_COLOURS)}
    if overlay.truth is None:
        return panels
    truth = overlay.truth[::step, ::step]
    is_ignored = truth == overlay.ignored
    errors = np.select(
        [is_ignored | (truth == predicted), predicted == 0, truth == 0], [0, 1, 2], 3
    )
    colours = np.array([to_rgb(colour) for colour in ERROR_COLOURS.values()])
    return panels | {
        "mask": np.where(is_ignored[..., None], 0, _tinted(picture, truth, CLASS_COLOURS)),
        "errors": _tinted(0.6 + 0.4 * picture, errors, colours, opacity=1),
    }


def _tinted(
    picture: NDArray[Any], classes: NDArray[Any], colours: NDArray[Any], opacity: float = OPACITY
) -> NDArray[np.float64]:
    tint = colours[(classes.astype(int) - 1) % len(colours)]
    return np.where(classes[..., None] > 0, (1 - opacity) * picture + opacity * tint, picture)
