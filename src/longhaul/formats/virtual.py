"""HDF5's virtual datasets: arrays that are pieced together from parts of others.

h5py gives the mappings, and the reading is done here. HDF5 finds a source only by its path on this
machine, and so not in a list's pack, nor where a copied folder has it; and it fills in for one that
is missing or too short.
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
from longhaul.formats.limits import ALWAYS_PLAUSIBLE_BYTES, MOST_EXPANSION

Indices = NDArray[np.int64]
# Each different run of indices is held in memory, for each axis; and so is a mark for each image.
MOST_INDICES = 2**26
# HDF5 does not say what overlapping mappings give. Layers of them would multiply the reading.
MOST_OVERLAP = 2


@dataclass(frozen=True)
class _Selection:
    """Every combination of some indices on each axis of an array. Its values count in C order."""

    within: tuple[int, ...]  # the array's shape
    axes: tuple[Indices, ...]

    @cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    def before(self, place: int) -> int:
        """How many of its values lie before that one of the array's."""
        count = 0
        for number, axis in enumerate(self.axes):
            index, place = divmod(place, math.prod(self.within[number + 1 :]))
            lower = int(np.searchsorted(axis, index))
            count += lower * math.prod(self.shape[number + 1 :])
            if lower == len(axis) or axis[lower] != index:
                return count
        return count if self.axes else min(place, 1)

    def place(self, number: int) -> int:
        """Where that one of its values lies in the array."""
        indices = np.unravel_index(number, self.shape)
        at = tuple(axis[index] for axis, index in zip(self.axes, indices, strict=True))
        return int(np.ravel_multi_index(at, self.within)) if at else 0

    def places(self, start: int, stop: int, offset: int) -> slice | Indices:
        """Where its values `start` to `stop` lie in the array, less `offset`."""
        first, last = self.place(start), self.place(stop - 1)
        if last - first == stop - 1 - start:
            return slice(first - offset, last + 1 - offset)
        grids = (
            np.ix_(*(axis[part] for axis, part in zip(self.axes, box, strict=True)))
            for box in boxes(self.shape, start, stop)
        )
        return (
            np.concatenate([np.ravel_multi_index(g, self.within).ravel() for g in grids]) - offset
        )


@dataclass(frozen=True)
class _Mapping:
    source: Array
    taken: _Selection
    given: _Selection

    def pieces(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Its values `start` to `stop`, in runs for which little else of the source is read."""
        spread = self.taken.place(stop - 1) - self.taken.place(start)
        if spread < 4 * (stop - start) or len(self.taken.shape) < 3:
            yield start, stop
            return
        image = math.prod(self.taken.shape[-2:])
        for first in range(start - start % image, stop, image):
            yield max(first, start), min(first + image, stop)


@dataclass(frozen=True)
class _VirtualArray(Array):
    mappings: tuple[_Mapping, ...]
    reaches: Indices  # (mappings, 2): the first and the last value that each gives
    fill: Any  # for the gaps between a detector's modules

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        size = self._sample_size(sample_axes)
        start, stop = start * size, stop * size
        values = np.full(stop - start, self.fill, self.dtype)
        for number in np.flatnonzero((self.reaches[:, 0] < stop) & (self.reaches[:, 1] >= start)):
            each = self.mappings[number]
            wanted = each.given.before(start), each.given.before(stop)
            for low, high in each.pieces(*wanted) if wanted[0] < wanted[1] else ():
                first = each.taken.place(low)
                found = each.source.flat(first, each.taken.place(high - 1) + 1)
                taken = found[each.taken.places(low, high, first)]
                values[each.given.places(low, high, start)] = _clipped(taken, self.dtype)
        return values


def _clipped(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """HDF5 gives the nearest whole number that a type has, where NumPy would wrap around."""
    if dtype.kind not in "iu" or np.can_cast(values.dtype, dtype):
        return values
    limits = np.iinfo(dtype)
    with np.errstate(invalid="ignore"):
        cast = values.astype(dtype)
    cast[values <= limits.min], cast[values >= limits.max] = limits.min, limits.max
    return cast


def open_virtual(node: Node, dtype: np.dtype[Any], open_source: Callable[[Node], Array]) -> Array:
    """Every source is opened now, so that a missing or short one is an error before any work."""
    where = f"{node.file}: {node.path}"

    @cache
    def source_in(file: str, path: str) -> Array:
        if "%b" in f"{file} {path}".replace("%%", ""):
            raise _unfit(where, "names its sources by a pattern")
        with node.briefly() as here:
            return open_source(here.in_file(source_file(file), source_file(path)))

    shape, found, selections = None, [], _Selections(where)
    for space, file, path, source_space in node.item.virtual_sources():
        if space.get_select_type() == h5s.SEL_NONE:
            continue
        source = source_in(file, path)
        if source.dtype.kind == "c" and dtype.kind != "c":
            raise _unfit(where, "takes complex numbers for real ones")
        taken = selections.axes(source_space, source.shape, None)
        size = math.prod(map(len, taken))
        given = selections.axes(space, space.shape, size)
        fits = len(taken) == len(source.shape) and size == math.prod(map(len, given))
        if not fits or any(len(a) and a[-1] >= n for a, n in zip(taken, source.shape, strict=True)):
            raise LonghaulError(
                f"{where} takes more from {file}, or other values, than its array of shape "
                f"{source.shape} has. It may have been cut short. Get a whole copy."
            )
        # One of unlimited size grows with its sources.
        ends = [int(axis[-1]) + 1 if size else 0 for axis in given]
        shape = tuple(max(pair) for pair in zip(shape or space.shape, ends, strict=True))
        found += [(source, taken, given)] * bool(size)
    if shape is None or not found:
        raise LonghaulError(f"{where} is a virtual dataset with no data. Get a whole copy.")
    covered, whole = sum(math.prod(map(len, given)) for *_, given in found), math.prod(shape)
    if covered > MOST_OVERLAP * whole:
        raise _unfit(where, "has several sources for the same values")
    if whole > max(ALWAYS_PLAUSIBLE_BYTES // dtype.itemsize, MOST_EXPANSION * covered):
        raise _unfit(where, "is next to nothing but gaps")
    _require_every_image(shape, [given for *_, given in found], where)
    mappings = [_Mapping(s, _Selection(s.shape, t), _Selection(shape, g)) for s, t, g in found]
    reaches = np.array([(m.given.place(0), m.given.place(m.given.size - 1)) for m in mappings])
    fill = node.item.fillvalue
    fill = complex(*fill.tolist()) if fill.dtype.names else fill
    return _VirtualArray(shape, dtype, tuple(mappings), reaches, fill)


class _Selections:
    """Turns dataspaces into indices. Equal runs are shared: each frame may have a mapping."""

    def __init__(self, where: str) -> None:
        self._where, self._held = where, 0
        self._slabs: dict[tuple[int, ...], Indices] = {}

    def axes(self, space: Any, shape: tuple[int, ...], size: int | None) -> tuple[Indices, ...]:
        """What `space` selects. With no limit, that is `size` values, or all that `shape` has."""
        kind = space.get_select_type()
        if kind == h5s.SEL_ALL:
            return tuple(self._slab(0, 1, 1, side) for side in shape)
        if kind != h5s.SEL_HYPERSLABS:
            raise _unfit(self._where, "is made of single points")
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
            self._hold(sum(map(len, runs)))
            axes.append(np.unique(np.concatenate(runs)))
        if math.prod(map(len, axes)) != space.get_select_npoints():
            raise _unfit(self._where, "is made of irregular parts")
        return tuple(axes)

    def _slab(self, start: int, stride: int, block: int, length: int) -> Indices:
        if (key := (start, stride, block, length)) not in self._slabs:
            self._hold(length)
            if start + length * stride >= 2**63 or stride < block < length:
                raise ValueError("a selection is impossible")
            blocks, within = np.divmod(np.arange(length), block)
            self._slabs[key] = start + blocks * stride + within
        return self._slabs[key]

    def _hold(self, count: int) -> None:
        self._held += count
        if self._held > MOST_INDICES:
            raise _unfit(self._where, f"picks over {MOST_INDICES:,} places along its axes")


def _require_every_image(
    shape: tuple[int, ...], given: list[tuple[Indices, ...]], where: str
) -> None:
    if len(shape) < 3:
        return
    if math.prod(shape[:-2]) > MOST_INDICES:
        raise _unfit(where, f"has over {MOST_INDICES:,} images")
    is_given = np.zeros(shape[:-2], bool)
    for axes in given:
        is_given[np.ix_(*axes[:-2])] = True
    if not is_given.all():
        raise LonghaulError(
            f"{where} has no source for {np.sum(~is_given):,} of its {is_given.size:,} images, "
            f"such as number {is_given.argmin()}. Make the virtual dataset again, without them."
        )


def _unfit(where: str, fault: str) -> LonghaulError:
    return LonghaulError(
        f"{where} is a virtual dataset that {fault}. Name its sources with `members`, or save it "
        "as a plain array."
    )
