"""A figure of central slices through crystals, with their refinement curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure, SubFigure
from numpy.typing import NDArray

PANEL_INCHES = 1.6
CURVES_INCHES = 2.6
SECTIONS_INCHES = 2.7
PLANES = ("row, column", "frame, column", "frame, row")
# Phase is meaningless outside the crystal, so it is masked below this relative amplitude.
VISIBLE_AMPLITUDE = 0.2
MIN_PHASE_RANGE_RAD = 0.2
MAGNITUDE_DECADES = 3


@dataclass(frozen=True)
class Row:
    crystal: NDArray[Any] | None  # complex (z, y, x)
    magnitude: NDArray[Any]  # NaN where it was not measured


@dataclass(frozen=True)
class Section:
    """A quantity in planes through the crystal, each named by its horizontal and vertical axes."""

    label: str
    planes: Mapping[str, NDArray[Any]]  # NaN outside the crystal
    reach_nm: float  # from the centre to each edge


def draw_slices(
    path: Path,
    rows: Mapping[str, Row],
    sections: Sequence[Section],
    curves: Mapping[str, NDArray[Any]],
    caption: str,
) -> None:
    """`curves` are χ² by (volume, iteration). The last row that has a quantity sets its scale."""
    heights = [PANEL_INCHES * len(rows) + 1] + [SECTIONS_INCHES] * bool(sections)
    heights += [CURVES_INCHES] * bool(curves)
    figure = Figure(figsize=(PANEL_INCHES * 7 + 0.6, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(caption)
    parts = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    grid = parts[0].subplots(len(rows), 7, squeeze=False)
    for panels, title in zip(grid, rows, strict=True):
        panels[0].set_ylabel(title, fontsize="large")
    for panel in grid.flat:
        panel.set(xticks=[], yticks=[], frame_on=False)

    crystals = {n: row.crystal for n, row in enumerate(rows.values()) if row.crystal is not None}
    amplitudes = {n: np.abs(crystal) for n, crystal in crystals.items()}
    phases = {
        n: np.ma.masked_where(each < VISIBLE_AMPLITUDE * each.max(), np.angle(crystals[n]))
        for n, each in amplitudes.items()
    }
    magnitudes = {n: row.magnitude for n, row in enumerate(rows.values())}
    last, peak = max(crystals), float(np.nanmax(magnitudes[len(rows) - 1]))
    limit = max(float(np.percentile(np.abs(phases[last].compressed()), 99)), MIN_PHASE_RANGE_RAD)
    floor = peak / 10**MAGNITUDE_DECADES
    magnitudes = {n: each.clip(min=floor) for n, each in magnitudes.items()}
    brightest = 1.15 * float(amplitudes[last].max()) or 1
    for label, panels, volumes, colours, scale in (
        ("amplitude", grid[:, :3], amplitudes, "gray", Normalize(0, brightest)),
        ("phase (rad)", grid[:, 3:6], phases, "coolwarm", Normalize(-limit, limit)),
        ("magnitude", grid[:, 6:], magnitudes, "viridis", LogNorm(floor, peak)),
    ):
        for n, volume in volumes.items():
            for axis, panel in enumerate(panels[n]):
                middle = volume.take(volume.shape[axis] // 2, axis)
                drawn = panel.imshow(middle, cmap=colours, norm=scale)
                panel.set(title=PLANES[axis] * (n == 0), frame_on=True)
        aspect = 10 * panels.shape[1]
        parts[0].colorbar(drawn, ax=panels, label=label, location="bottom", aspect=aspect, pad=0.02)
    if sections:
        _draw_sections(parts[1], sections)
    if curves:
        _draw_curves(parts[-1].subplots(), curves)
    figure.savefig(path, format="png", dpi=100, metadata={"Software": None})


def _draw_sections(part: SubFigure, sections: Sequence[Section]) -> None:
    grid = part.subplots(1, 3 * len(sections), sharex=True, sharey=True).reshape(-1, 3)
    for panels, section in zip(grid, sections, strict=True):
        values = np.abs([*section.planes.values()])
        limit = float(np.percentile([0, *values[np.isfinite(values)]], 99)) or 1
        scale, extent = Normalize(-limit, limit), (-section.reach_nm, section.reach_nm) * 2
        for panel, (axes, plane) in zip(panels, section.planes.items(), strict=True):
            drawn = panel.imshow(plane, "coolwarm", scale, origin="lower", extent=extent)
            panel.set(xlabel=f"{axes[0]} (nm)", ylabel=f"{axes[1]} (nm)")
        label = f"{section.label} along the Bragg vector"
        part.colorbar(drawn, ax=panels, label=label, location="bottom", aspect=30, pad=0.02)


def _draw_curves(panel: Axes, curves: Mapping[str, NDArray[Any]]) -> None:
    for label, values in curves.items():
        low, median, high = np.percentile(values, (25, 50, 75), axis=0)
        panel.plot(median, label=label)
        panel.fill_between(range(len(median)), low, high, alpha=0.2)
    panel.set(xlabel="iteration", ylabel="χ²: median and quartiles", yscale="log", xmargin=0)
    panel.legend(frameon=False)
