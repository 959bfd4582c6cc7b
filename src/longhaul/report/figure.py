"""Ptychography figures: a model's images next to a reference, and labels next to their probe."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter
from mpl_toolkits.axes_grid1.anchored_artists import (  # type: ignore[import-untyped]
    AnchoredSizeBar,
)
from numpy.typing import NDArray

PANEL_INCHES = 4.0
OUTLINE: dict[str, Any] = {"color": "#ff3b30", "linestyle": "--", "linewidth": 1.6}
# Quantity → its colour map, and the colour bar's label.
STYLES = {"amplitude": ("gray", "amplitude"), "phase": ("viridis", "phase (rad)")}


def draw_comparison(
    path: Path | BinaryIO,
    columns: Mapping[str, Mapping[str, NDArray[Any]]],
    caption: str,
    held_out: NDArray[np.bool_] | None,
    pixel_size_m: float | None,
) -> None:
    """`columns` maps a title to images by quantity. The last column sets a row's colour scale."""
    reference = list(columns.values())[-1]
    rows, across = next(iter(reference.values())).shape
    aspect = min(max(rows / across, 0.3), 2.0)
    inches = (PANEL_INCHES * len(columns) + 1, PANEL_INCHES * aspect * len(reference) + 0.8)
    figure = Figure(figsize=inches, layout="compressed")
    grid = figure.subplots(len(reference), len(columns), squeeze=False)
    for panels, quantity in zip(grid, reference, strict=True):
        colours, label = STYLES[quantity]
        low, high = np.nanpercentile(reference[quantity], (0.5, 99.5))
        for panel, (title, images) in zip(panels, columns.items(), strict=True):
            drawn = panel.imshow(images[quantity], cmap=colours, vmin=low, vmax=high)
            panel.set(title=f"{title}: {quantity}", xticks=[], yticks=[])
            if held_out is not None and held_out.any():
                _outline(panel, held_out)
            if pixel_size_m:
                _scale_bar(panel, across, pixel_size_m)
        figure.colorbar(drawn, ax=list(panels), label=label)
    if held_out is not None and held_out.any():
        key = Line2D([], [], label=caption or "Held-out region", **OUTLINE)
        figure.legend(handles=[key], loc="outside lower center", frameon=False, fontsize="large")
    elif caption:
        figure.supxlabel(caption)
    figure.savefig(path, format="png", dpi=110, bbox_inches="tight", metadata={"Software": None})


def draw_labels(
    path: Path,
    images: Mapping[str, NDArray[Any]],
    probe: NDArray[Any],
    mean_frame: NDArray[Any],
    caption: str,
) -> None:
    """`probe` is (modes, rows, columns). The mean frame has NaN at its missing pixels."""
    figure = Figure(figsize=(12, 8))
    figure.subplots_adjust(0.02, 0.06, 0.96, 0.95, 0.15, 0.15)
    grid = figure.add_gridspec(2, 6, height_ratios=(3, 2))
    for place, (quantity, image) in enumerate(images.items()):
        panel, (colours, label) = (
            figure.add_subplot(grid[0, 3 * place : 3 * place + 3]),
            STYLES[quantity],
        )
        low, high = np.nanpercentile(image, (0.5, 99.5))
        figure.colorbar(panel.imshow(image, cmap=colours, vmin=low, vmax=high), label=label)
        panel.set(title=f"Labels: {quantity}", xticks=[], yticks=[])
    light = np.square(np.abs(probe))
    modes = f", {len(probe)} modes" * (len(probe) > 1)
    share = f" ({light[0].sum() / (light.sum() or 1):.0%} of the light)" * (len(probe) > 1)
    hues = (np.angle(probe[0]) / (2 * np.pi) % 1, np.ones(light[0].shape), np.sqrt(light[0]))
    lower = {
        f"Probe: amplitude{modes}": np.sqrt(light.sum(axis=0)),
        f"Its phase as hue{share}": hsv_to_rgb(np.dstack(hues) / (1, 1, hues[2].max() or 1)),
        "Mean frame (log), missing pixels in cyan": np.log1p(mean_frame),
    }
    colour_map = colormaps["inferno"].with_extremes(bad="cyan")
    for place, (title, image) in enumerate(lower.items()):
        panel = figure.add_subplot(grid[1, 2 * place : 2 * place + 2])
        panel.imshow(image, cmap=colour_map, interpolation="nearest")
        panel.set(title=title, xticks=[], yticks=[])
    figure.supxlabel(caption)
    figure.savefig(path, format="png", dpi=90, metadata={"Software": None})


def _outline(panel: Axes, mask: NDArray[np.bool_]) -> None:
    # Padded, so that the line closes along the image's edge.
    rows, columns = (np.arange(-1, n + 1) for n in mask.shape)
    limits = {"xlim": panel.get_xlim(), "ylim": panel.get_ylim()}
    style: dict[str, Any] = {f"{name}s": [value] for name, value in OUTLINE.items()}
    panel.contour(columns, rows, np.pad(mask, 1), [0.5], **style).set_clip_on(False)
    panel.set(**limits)


def scale_bar_m(width_m: float) -> float:
    """Returns a round length of at most a quarter of the width."""
    power = 10.0 ** math.floor(math.log10(width_m / 4))
    return max((n * power for n in (2, 5) if n * power <= width_m / 4), default=power)


def _scale_bar(panel: Axes, width_px: int, pixel_size_m: float) -> None:
    length_m = scale_bar_m(width_px * pixel_size_m)
    label = EngFormatter(unit="m")(length_m)
    panel.add_artist(
        AnchoredSizeBar(
            panel.transData,
            length_m / pixel_size_m,
            label,
            "upper left",
            pad=0.3,
            borderpad=0.6,
            size_vertical=width_px / 120,
        )
    )
