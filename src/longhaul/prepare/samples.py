"""How the arrays in a dataset's files become samples."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import (
    AfterValidator,
    BeforeValidator,
    Discriminator,
    NonNegativeInt,
    PositiveFloat,
    Tag,
)

from longhaul.errors import LonghaulError
from longhaul.formats.members import ArrayRef, Files
from longhaul.schema import Name, Settings

# Field name → values, with samples on the first axis.
Batch = dict[str, NDArray[Any]]
# One sample's shape; None until the file that decides it is at hand.
Shape = tuple[int, ...] | None
Shapes = dict[str, Shape]

FRAMES = "frames"
LABELS = "labels"
# (row, column) of a frame's centre, in the pixels of the labels and the stitched image.
POSITIONS = "positions"
# Volumes about a Bragg peak: the complex wave, its modulus, the counts, and the crystal itself.
DIFFRACTION = "diffraction"
MAGNITUDE = "magnitude"
INTENSITY = "intensity"
OBJECT = "object"
VOLUMES = frozenset({DIFFRACTION, MAGNITUDE, INTENSITY, OBJECT})
# For segmentation: a picture, the class of each of its pixels, and the bytes of its file's name.
IMAGE = "image"
LABEL = "label"
MEMBER = "member"
# A last axis that is no longer than this holds an image's channels, and not its columns.
MOST_CHANNELS_LAST = 4
# Fields that preparation adds: whether a sample has a label, and whether a step made it up.
LABELLED = "labelled"
SYNTHETIC = "synthetic"
# A sample's number, or a hash of its member's name. It decides its noise, and a random split.
IDENTITY = "identity"

MAX_SCAN_PIXELS = 2**28


class ArrayField(ArrayRef):
    # How many leading axes count samples. By default all but those of an image, a volume or a
    # position.
    sample_axes: NonNegativeInt | None = None


class MembersField(Settings):
    """Each member of a file that fits the pattern `members` is one sample.

    With `crops`, the id of a CSV index, each of its rows is one, cut from the member that it names.
    """

    file: Name
    members: str
    array: str | None = None
    crops: Name | None = None
    channels: Literal[1, 3] | None = None  # to turn images into
    ragged: Annotated[bool | None, AfterValidator(lambda is_on: is_on or None)] = None


def _class_ids(value: Any) -> Any:
    ids = list(value) if isinstance(value, list | tuple) else [value]
    are_numbers = all(type(each) is int and each > 0 for each in ids)
    if value != "all" and not (ids and are_numbers and len(set(ids)) == len(ids)):
        raise ValueError(f"must be all, or different ClassIds such as [3, 4], not {value!r}")
    return value if value == "all" else tuple(ids)


class RunLengthField(Settings):
    """The masks of the field `image`, from a CSV. `run_lengths` chooses among its classes."""

    file: Name
    member: str | None = None
    run_lengths: Annotated[Literal["all"] | tuple[int, ...], BeforeValidator(_class_ids)]


class RasterField(Settings):
    """Positions on a grid, for frames that are saved as (scan row, scan column, …)."""

    raster_step_px: PositiveFloat


def _field_kind(value: Any) -> str:
    keys = value if isinstance(value, dict) else getattr(value, "__dict__", ())
    kinds = {"raster_step_px": "<raster>", "run_lengths": "<runs>", "members": "<members>"}
    return next((kind for key, kind in kinds.items() if key in keys), "<array>")


FieldSource = Annotated[
    Annotated[ArrayField, Tag("<array>")]
    | Annotated[MembersField, Tag("<members>")]
    | Annotated[RunLengthField, Tag("<runs>")]
    | Annotated[RasterField, Tag("<raster>")],
    Discriminator(_field_kind),
]


class Samples:
    """The raw samples of a dataset. Making one reads only the arrays' headers."""

    def __init__(self, fields: Mapping[str, FieldSource], files: Files) -> None:
        self._where = f"datasets.{files.dataset}.fields"
        self._rasters = {n: f for n, f in fields.items() if isinstance(f, RasterField)}
        arrays = {n: f for n, f in fields.items() if isinstance(f, ArrayField)}
        self._arrays = {name: files.open(field) for name, field in arrays.items()}
        self._axes = {name: self._sample_axes(name, field) for name, field in arrays.items()}
        grids = {name: self._arrays[name].shape[:axes] for name, axes in self._axes.items()}
        self.grid = self._common_grid(grids)
        self.count = math.prod(self.grid)
        self.shapes: dict[str, tuple[int, ...]] = {
            name: self._arrays[name].shape[axes:] for name, axes in self._axes.items()
        } | dict.fromkeys(self._rasters, (2,))
        if self.shapes.get(POSITIONS, (2,)) != (2,):
            raise LonghaulError(
                f"{self._where}.{POSITIONS} has the shape {self._arrays[POSITIONS].shape}. "
                "Save one (row, column) pair for each frame, on the last axis."
            )

    @property
    def bytes_each(self) -> int:
        return sum(math.prod(self.shapes[n]) * a.dtype.itemsize for n, a in self._arrays.items())

    def read(self, start: int, stop: int) -> Batch:
        return {name: self._read_field(name, start, stop) for name in sorted(self.shapes)}

    def positions(self) -> NDArray[np.float64] | None:
        """All positions, as (samples, 2), if the dataset has them."""
        if POSITIONS not in self.shapes:
            return None
        positions = self._read_field(POSITIONS, 0, self.count)
        rows, columns = np.ptp(positions, axis=0)
        if (self.count > 1 and max(rows, columns) < 1) or rows * columns > MAX_SCAN_PIXELS:
            raise LonghaulError(
                f"{self._where}.{POSITIONS} span {rows:g} × {columns:g}, which cannot be a scan "
                "in pixels. Divide them by the object's pixel size."
            )
        return positions

    def _read_field(self, name: str, start: int, stop: int) -> NDArray[Any]:
        if name in self._rasters:
            places = np.stack(np.unravel_index(np.arange(start, stop), self.grid), axis=1)
            return places * float(self._rasters[name].raster_step_px)
        values = self._arrays[name].read(self._axes[name], start, stop)
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            first = start + int(np.argwhere(~np.isfinite(values))[0, 0])
            raise LonghaulError(
                f"{self._where}.{name}: sample {first} holds NaN or infinity. Replace those "
                "values in the file."
            )
        return values.astype(np.float64) if name == POSITIONS else values

    def _sample_axes(self, name: str, field: ArrayField) -> int:
        shape = self._arrays[name].shape
        axes = field.sample_axes
        if axes is None and name in VOLUMES:
            axes = max(len(shape) - 3, 0)
        elif axes is None and name in (IMAGE, LABEL):
            axes = max(len(shape) - 2, 0)
        elif axes is None:
            axes = max(len(shape) - (1 if name == POSITIONS else 2), 1)
        if axes > len(shape) or 0 in shape:
            raise LonghaulError(
                f"{self._where}.{name} has the shape {shape}, which holds no samples on its "
                f"first {axes} axes. Check the member, and `sample_axes`."
            )
        return axes

    def _common_grid(self, grids: dict[str, tuple[int, ...]]) -> tuple[int, ...]:
        counts = {name: math.prod(grid) for name, grid in grids.items()}
        if len(set(counts.values())) > 1:
            listing = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
            raise LonghaulError(
                f"{self._where} differ in their number of samples: {listing}. Check the "
                "members, and `sample_axes`."
            )
        squeezed = [tuple(n for n in grids[name] if n > 1) or (1,) for name in sorted(grids)]
        grid = max(squeezed, key=len)
        if self._rasters and len(grid) != 2:
            raise LonghaulError(
                f"{self._where}: raster_step_px needs frames saved as (scan row, scan column, "
                f"height, width), but they come as a grid of {grid}. Name an array of positions."
            )
        return grid


def fractions(positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Positions (n, 2) as fractions of the scan's extent, from 0 up to but not reaching 1."""
    low, extent = positions.min(axis=0), np.ptp(positions, axis=0)
    # Rounded, so that a scan line that lies on a boundary falls on the same side for everyone.
    share = np.round((positions - low) / np.where(extent > 0, extent, 1), 9)
    return np.asarray(np.minimum(share, 1 - 1e-9))
