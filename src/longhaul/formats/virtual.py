"""Reads HDF5 virtual datasets: arrays that are assembled from parts of other arrays.

h5py gives the mappings, but the reading is done here. HDF5 finds a source only by its local path,
so not in a list's pack or in a folder that was moved. It also silently returns fill values for a
source that is missing or too short.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
from h5py import h5s
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, boxes
from longhaul.formats.hdf5_tree import Node, source_file
from longhaul.formats.limits import ALWAYS_PLAUSIBLE_BYTES, MAX_EXPANSION

Indices = NDArray[np.int64]
# Bounds memory: each distinct run of indices on each axis is kept, and one flag per image.
MAX_INDICES = 2**26
# HDF5 leaves overlapping mappings undefined, and nested overlaps would multiply the reads.
MAX_OVERLAP = 2


@dataclass(frozen=True)
class _Selection:
    """The outer product of an index array for each axis. Its elements are numbered in C order."""

    array_shape: tuple[int, ...]  # the shape of the array that it selects from
    axes: tuple[Indices, ...]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def count_before(self, position: int) -> int:
        """Return how many selected elements come before the array's flat index `position`."""
        count = 0
        for number, axis in enumerate(self.axes):
            index, position = divmod(position, math.prod(self.array_shape[number + 1 :]))
            lower = int(np.searchsorted(axis, index))
            count += lower * math.prod(self.shape[number + 1 :])
            if lower == len(axis) or axis[lower] != index:
                return count
        return count if self.axes else min(position, 1)

    def flat_index(self, number: int) -> int:
        """Return the flat index in the array of the selection's element `number`."""
        indices = np.unravel_index(number, self.shape)
        at = tuple(axis[index] for axis, index in zip(self.axes, indices, strict=True))
        return int(np.ravel_multi_index(at, self.array_shape)) if at else 0

    def flat_indices(self, start: int, stop: int, offset: int) -> slice | Indices:
        """Return the flat indices of selected elements `start` to `stop`, minus `offset`."""
        first, last = self.flat_index(start), self.flat_index(stop - 1)
        if last - first == stop - 1 - start:
            return slice(first - offset, last + 1 - offset)
        grids = (
            np.ix_(*(axis[part] for axis, part in zip(self.axes, box, strict=True)))
            for box in boxes(self.shape, start, stop)
        )
        return (
            np.concatenate([np.ravel_multi_index(g, self.array_shape).ravel() for g in grids])
            - offset
        )


@dataclass(frozen=True)
class _Mapping:
    source: Array
    src: _Selection
    dst: _Selection

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Split elements `start` to `stop` into ranges that read little unselected source data."""
        spread = self.src.flat_index(stop - 1) - self.src.flat_index(start)
        if spread < 4 * (stop - start) or len(self.src.shape) < 3:
            yield start, stop
            return
        image = math.prod(self.src.shape[-2:])
        for first in range(start - start % image, stop, image):
            yield max(first, start), min(first + image, stop)


@dataclass(frozen=True)
class _VirtualArray(Array):
    mappings: tuple[_Mapping, ...]
    extents: Indices  # (mappings, 2): the first and last flat index that each one fills
    fill: Any  # for the gaps between a detector's modules

    @property
    def read_together(self) -> int:
        # Each of a detector's modules fills only a part of a frame.
        return max(
            (
                m.source.read_together
                * math.prod(self.shape[-2:])
                // math.prod(m.src.array_shape[-2:])
                for m in self.mappings
            ),
            default=1,
        )

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        size = self._sample_size(sample_axes)
        start, stop = start * size, stop * size
        values = np.full(stop - start, self.fill, self.dtype)
        for number in np.flatnonzero((self.extents[:, 0] < stop) & (self.extents[:, 1] >= start)):
            each = self.mappings[number]
            wanted = each.dst.count_before(start), each.dst.count_before(stop)
            for low, high in each.pieces(*wanted) if wanted[0] < wanted[1] else ():
                first = each.src.flat_index(low)
                found = each.source.flat(first, each.src.flat_index(high - 1) + 1)
                src = found[each.src.flat_indices(low, high, first)]
                values[each.dst.flat_indices(low, high, start)] = _clipped(src, self.dtype)
        return values


def _clipped(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Clip to the integer dtype's range as HDF5 does, where NumPy would wrap around."""
    if dtype.kind not in "iu" or np.can_cast(values.dtype, dtype):
        return values
    limits = np.iinfo(dtype)
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    cast[values <= limits.min], cast[values >= limits.max] = limits.min, limits.max
    return cast


def open_virtual(node: Node, dtype: np.dtype[Any], open_source: Callable[[Node], Array]) -> Array:
    """Open a virtual dataset and all its sources, so that a missing or short one fails early."""
    where = f"{node.file}: {node.path}"

    @cache
    def source_in(file: str, path: str) -> Array:
        if "%b" in f"{file} {path}".replace("%%", ""):
            raise _unsupported(where, "names its sources by a pattern")
        with node.scoped() as here:
            return open_source(here.in_file(source_file(file), source_file(path)))

    shape, found, selections = None, [], _Selections(where)
    for space, file, path, source_space in node.item.virtual_sources():
        if space.get_select_type() == h5s.SEL_NONE:
            continue
        source = source_in(file, path)
        if source.dtype.kind == "c" and dtype.kind != "c":
            raise _unsupported(where, "takes complex numbers for real ones")
        src = selections.axes(source_space, source.shape, None)
        size = math.prod(map(len, src))
        dst = selections.axes(space, space.shape, size)
        fits = len(src) == len(source.shape) and size == math.prod(map(len, dst))
        if not fits or any(len(a) and a[-1] >= n for a, n in zip(src, source.shape, strict=True)):
            raise LonghaulError(
                f"{where} takes more from {file}, or other values, than its array of shape "
                f"{source.shape} has. It may have been cut short. Get a whole copy."
            )
        # A dataset of unlimited size grows with its sources.
        ends = [int(axis[-1]) + 1 if size else 0 for axis in dst]
        shape = tuple(max(pair) for pair in zip(shape or space.shape, ends, strict=True))
        found += [(source, src, dst)] * bool(size)
    if shape is None or not found:
        raise LonghaulError(f"{where} is a virtual dataset with no data. Get a whole copy.")
    covered, whole = sum(math.prod(map(len, dst)) for *_, dst in found), math.prod(shape)
    if covered > MAX_OVERLAP * whole:
        raise _unsupported(where, "has several sources for the same values")
    if whole > max(ALWAYS_PLAUSIBLE_BYTES // dtype.itemsize, MAX_EXPANSION * covered):
        raise _unsupported(where, "consists almost entirely of gaps")
    _require_every_image(shape, [dst for *_, dst in found], where)
    mappings = [_Mapping(s, _Selection(s.shape, t), _Selection(shape, g)) for s, t, g in found]
    extents = np.array([(m.dst.flat_index(0), m.dst.flat_index(m.dst.size - 1)) for m in mappings])
    fill = node.item.fillvalue
    fill = complex(*fill.tolist()) if fill.dtype.names else fill
    return _VirtualArray(shape, dtype, tuple(mappings), extents, fill)


class _Selections:
    """Converts dataspaces to index arrays, sharing equal ones: each frame may have a mapping."""

    def __init__(self, where: str) -> None:
        self._where, self._count = where, 0
        self._slabs: dict[tuple[int, ...], Indices] = {}

    def axes(self, space: Any, shape: tuple[int, ...], size: int | None) -> tuple[Indices, ...]:
        """Return the indices that `space` selects on each axis.

        An unlimited selection is cut to `size` elements or, if that is None, to `shape`.
        """
        kind = space.get_select_type()
        if kind == h5s.SEL_ALL:
            return tuple(self._slab(0, 1, 1, side) for side in shape)
        if kind != h5s.SEL_HYPERSLABS:
            raise _unsupported(self._where, "is made of single points")
        if not space.is_regular_hyperslab():
            return self._of_blocks(space)
        slabs = list(zip(*space.get_regular_hyperslab(), strict=True))
        rest = math.prod(slab[2] * slab[3] for slab in slabs if h5s.UNLIMITED not in slab)
        axes = []
        for number, (start, stride, count, block) in enumerate(slabs):
            if h5s.UNLIMITED not in (count, block):
                axes.append(self._slab(start, stride, block, count * block))
                continue
            stride, block = (1, 1) if block == h5s.UNLIMITED else (stride, block)
            side = shape[number] if number < len(shape) else 0
            axis = self._slab(start, stride, block, side if size is None else size // rest)
            axes.append(axis[: axis.searchsorted(side)] if size is None else axis)
        return tuple(axes)

    def _of_blocks(self, space: Any) -> tuple[Indices, ...]:
        axes = []
        for ends in space.get_select_hyper_blocklist().astype(np.int64).transpose(2, 0, 1):
            runs = [self._slab(a, 1, 1, b + 1 - a) for a, b in np.unique(ends, axis=0).tolist()]
            self._charge(sum(map(len, runs)))
            axes.append(np.unique(np.concatenate(runs)))
        if math.prod(map(len, axes)) != space.get_select_npoints():
            raise _unsupported(self._where, "is made of irregular parts")
        return tuple(axes)

    def _slab(self, start: int, stride: int, block: int, length: int) -> Indices:
        if (key := (start, stride, block, length)) not in self._slabs:
            self._charge(length)
            if start + length * stride >= 2**63 or stride < block < length:
                raise ValueError("a selection is impossible")
            blocks, inside = np.divmod(np.arange(length), block)
            self._slabs[key] = start + blocks * stride + inside
        return self._slabs[key]

    def _charge(self, count: int) -> None:
        self._count += count
        if self._count > MAX_INDICES:
            raise _unsupported(self._where, f"picks over {MAX_INDICES:,} places along its axes")


def _require_every_image(
    shape: tuple[int, ...], dst: list[tuple[Indices, ...]], where: str
) -> None:
    if len(shape) < 3:
        return
    if math.prod(shape[:-2]) > MAX_INDICES:
        raise _unsupported(where, f"has over {MAX_INDICES:,} images")
    is_covered = np.zeros(shape[:-2], bool)
    for axes in dst:
        is_covered[np.ix_(*axes[:-2])] = True
    if not is_covered.all():
        raise LonghaulError(
            f"{where} has no source for {np.sum(~is_covered):,} of its {is_covered.size:,} images, "
            f"such as number {is_covered.argmin()}. Make the virtual dataset again, without them."
        )


def _unsupported(where: str, problem: str) -> LonghaulError:
    return LonghaulError(
        f"{where} is a virtual dataset that {problem}. Name its sources with `members`, or save it "
        "as a plain array."
    )
