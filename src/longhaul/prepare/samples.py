"""The standard field names, and reading samples from a dataset's stacked arrays."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.members import Files, Member
from longhaul.formats.npy import LoadedArray
from longhaul.prepare.detector import Detector
from longhaul.prepare.fields import ArrayField as ArrayField
from longhaul.prepare.fields import FieldSource as FieldSource
from longhaul.prepare.fields import MembersField as MembersField
from longhaul.prepare.fields import RasterField as RasterField
from longhaul.prepare.fields import RunLengthField as RunLengthField
from longhaul.prepare.fields import is_stacked, mask_of
from longhaul.prepare.geometry import Geometry
from longhaul.prepare.masks import apply_masks, combined_mask, masks_of
from longhaul.prepare.positions import position_refs, read_positions
from longhaul.prepare.screening import ScreenedScan
from longhaul.prepare.stacks import Stack, images_among, open_stack

# Field name → values, with samples on the first axis.
Batch = dict[str, NDArray[Any]]
# One sample's shape, or None until the file that decides it is available.
Shape = tuple[int, ...] | None
Shapes = dict[str, Shape]

FRAMES = "frames"
LABELS = "labels"
# (row, column) of a frame's centre, in the pixels of the labels and the stitched image.
POSITIONS = "positions"
# Volumes around a Bragg peak: the complex wave, its modulus, the counts, and the crystal itself.
DIFFRACTION = "diffraction"
MAGNITUDE = "magnitude"
INTENSITY = "intensity"
OBJECT = "object"
VOLUMES = frozenset({DIFFRACTION, MAGNITUDE, INTENSITY, OBJECT})
# For segmentation: a picture, the class of each of its pixels, and the bytes of its file's name.
IMAGE = "image"
LABEL = "label"
MEMBER = "member"
# Fields that preparation adds: whether a sample has a label, and whether a step generated it.
LABELLED = "labelled"
SYNTHETIC = "synthetic"
# Fields added to a scan: each frame's valid pixels, the number of missing pixels in the raw frame,
# and whether the frame is blank.
VALID = "valid_pixels"
MISSING_COUNT = "missing_pixels"
BLANK = "blank_frame"
# The file's original positions, if a reconstruction corrected them. Splits use these.
STATED_POSITIONS = "stated_positions"
# A sample's index, or a hash of its member's name. It seeds its noise, and decides a random split.
IDENTITY = "identity"
ADDED = (IDENTITY, LABELLED, MEMBER, SYNTHETIC, VALID, MISSING_COUNT, BLANK, STATED_POSITIONS)

MAX_SCAN_PIXELS = 2**28


def is_scan(fields: Mapping[str, FieldSource]) -> bool:
    """Returns whether the frames come from a detector, and so may have missing pixels."""
    return is_stacked(fields) and {FRAMES, POSITIONS} <= fields.keys()


def members_read(fields: Mapping[str, FieldSource], files: Files) -> list[Member]:
    """Returns every member that `Samples` reads."""
    found: list[Member] = []
    for _, field in sorted(fields.items()) if is_stacked(fields) else ():
        if isinstance(field, ArrayField):
            found += map(files.find, position_refs(field, files))
        elif isinstance(field, MembersField):
            found += images_among(files, field).values()
        if mask := mask_of(field):
            found.append(files.find(mask))
    return found


class Samples:
    """The raw samples of a dataset. Creating it reads only headers, masks and positions."""

    def __init__(self, fields: Mapping[str, FieldSource], files: Files) -> None:
        self._where = f"datasets.{files.dataset}.fields"
        self._rasters = {n: f for n, f in fields.items() if isinstance(f, RasterField)}
        # The geometry that converted the positions to pixels, if they were lengths.
        self.geometry: Geometry | None = None
        stacks, self._masks = {}, {}
        for name, field in fields.items():
            if name != POSITIONS and isinstance(field, ArrayField | MembersField):
                where, rank = f"{self._where}.{name}", 3 if name in VOLUMES else 2
                is_plain = name in (LABEL, *VOLUMES) or (name == FRAMES and is_scan(fields))
                stacks[name] = open_stack(field, files, rank, where, may_have_channels=not is_plain)
                self._masks[name] = masks_of(field, stacks[name], files, where)
        if isinstance(source := fields.get(POSITIONS), ArrayField):
            found = read_positions(source, files, stacks.get(FRAMES), f"{self._where}.{POSITIONS}")
            values, self.geometry = found.values, found.geometry
            stacks[POSITIONS] = Stack(LoadedArray(values.shape, values.dtype, values), None)
        self._arrays = {name: stack.array for name, stack in stacks.items()}
        self._axes = {name: self._sample_axes(name, stack) for name, stack in stacks.items()}
        grids = {name: self._arrays[name].shape[:axes] for name, axes in self._axes.items()}
        self.grid = self._common_grid(grids)
        self.count = math.prod(self.grid)
        self.shapes: dict[str, tuple[int, ...]] = {
            name: self._arrays[name].shape[axes:] for name, axes in self._axes.items()
        } | dict.fromkeys(self._rasters, (2,))
        self._scan: ScreenedScan | None = None
        frames = stacks.get(FRAMES) if is_scan(fields) else None
        if frames and len(self.shapes[FRAMES]) == 2 and frames.array.dtype.kind in "iuf":
            self._scan = ScreenedScan(
                partial(self._stored, FRAMES),
                self._stored(POSITIONS, 0, self.count),
                self.shapes[FRAMES],
                math.prod(self.shapes[FRAMES]) * frames.array.dtype.itemsize,
                self._masks[FRAMES],
                frames.scan.saturation if frames.scan else None,
                f"{self._where}.{POSITIONS}",
            )

    @property
    def bytes_each(self) -> int:
        return sum(math.prod(self.shapes[n]) * a.dtype.itemsize for n, a in self._arrays.items())

    @property
    def read_together(self) -> int:
        """How many consecutive frames take about as long to read as one."""
        return -(-self._arrays[FRAMES].read_together // math.prod(self.shapes[FRAMES]))

    @property
    def detector(self) -> Detector | None:
        """A scan's detector defects. Finding them reads some of the frames."""
        return self._scan.detector if self._scan else None

    def masked_pixels(self) -> dict[str, int]:
        """Counts the masked pixels in the first image of each field that has a mask."""
        bad = {name: combined_mask(masks, 0, 1) for name, masks in self._masks.items()}
        return {name: int(each.sum()) for name, each in bad.items() if each is not None}

    def read(self, start: int, stop: int) -> Batch:
        names = sorted(self.shapes.keys() - ({FRAMES, POSITIONS} if self._scan else set()))
        batch = {name: self._read_field(name, start, stop) for name in names}
        if self._scan:
            frames, valid = self._scan.frames(start, stop)
            batch |= {FRAMES: frames, POSITIONS: self._scan.positions[start:stop]}
            batch |= validity_fields(valid)
        return batch

    def positions(self) -> NDArray[np.float64] | None:
        """All positions, as (samples, 2), if the dataset has them."""
        if POSITIONS not in self.shapes:
            return None
        scan = self._scan
        positions = scan.positions if scan else self._read_field(POSITIONS, 0, self.count)
        require_scan_extent(positions, f"{self._where}.{POSITIONS}")
        return positions

    def _stored(self, name: str, start: int, stop: int) -> NDArray[Any]:
        if name in self._rasters:
            places = np.stack(np.unravel_index(np.arange(start, stop), self.grid), axis=1)
            return places * float(self._rasters[name].raster_step_px)
        return self._arrays[name].read(self._axes[name], start, stop)

    def _read_field(self, name: str, start: int, stop: int) -> NDArray[Any]:
        values = self._stored(name, start, stop)
        if name == INTENSITY:
            # In a measured volume, NaN is missing data.
            good = apply_masks(np.ones(values.shape, bool), self._masks[name], start)
            return values if good.all() else np.where(good, values, np.float32(np.nan))
        if self._masks.get(name):
            values = apply_masks(values, self._masks[name], start)
        if values.dtype.kind in "fc" and not np.isfinite(values).all():
            first = start + int(np.argwhere(~np.isfinite(values))[0, 0])
            raise LonghaulError(
                f"{self._where}.{name}: sample {first} holds NaN or infinity. Replace those "
                "values in the file, or cover them with a `mask`."
            )
        return values

    def _sample_axes(self, name: str, stack: Stack) -> int:
        shape, axes = stack.array.shape, stack.sample_axes
        if axes is None and name in VOLUMES:
            axes = max(len(shape) - 3, 0)
        elif axes is None and self._holds_images(name, stack):
            axes = max(len(shape) - 2, 0)
        elif axes is None:
            axes = max(len(shape) - (1 if name == POSITIONS else 2), 1)
        if axes > len(shape) or 0 in shape:
            raise LonghaulError(
                f"{self._where}.{name} has the shape {shape}, which holds no samples on its "
                f"first {axes} axes. Check the member, and `sample_axes`."
            )
        return axes

    def _holds_images(self, name: str, stack: Stack) -> bool:
        """Returns whether a 2D array is one image, and not a table with a row for each sample."""
        if name in (IMAGE, LABEL) or (name in (FRAMES, LABELS) and stack.array.holds_images):
            return True
        return name == FRAMES and self._arrays.keys() <= {FRAMES, POSITIONS}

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


def require_scan_extent(positions: NDArray[np.float64], where: str) -> None:
    rows, columns = np.ptp(positions, axis=0)
    if (len(positions) > 1 and max(rows, columns) < 1) or rows * columns > MAX_SCAN_PIXELS:
        raise LonghaulError(
            f"{where} span {rows:g} × {columns:g}, which cannot be a scan in pixels. Check the "
            "field's `unit`, and the dataset's geometry."
        )


def validity_fields(valid: NDArray[np.bool_]) -> Batch:
    """Returns the validity fields of raw frames, from their mask (n, rows, columns)."""
    missing = np.array([each.size - np.count_nonzero(each) for each in valid], np.int32)
    return {VALID: valid, MISSING_COUNT: missing, BLANK: missing == valid[0].size}


def fractions(positions: NDArray[np.float64]) -> NDArray[np.float64]:
    """Returns positions (n, 2) as fractions of the scan's extent, in [0, 1)."""
    low, extent = positions.min(axis=0), np.ptp(positions, axis=0)
    # Rounded, so that a scan line on a boundary falls on the same side on every machine.
    share = np.round((positions - low) / np.where(extent > 0, extent, 1), 9)
    return np.asarray(np.minimum(share, 1 - 1e-9))
