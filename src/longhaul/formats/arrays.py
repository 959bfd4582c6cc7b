"""`Array`: a lazy array in a user's file of any format, read a range of samples at a time."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.limits import allocating

NAMES_LISTED = 10
# A last axis of at most this length is taken to be an image's channels, not its columns.
MAX_CHANNELS_LAST = 4
# A hyperslab: one slice per axis, with a start and a stop but no step.
Box = tuple[slice, ...]


@dataclass(frozen=True)
class Array:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    unit: str | None = field(default=None, kw_only=True)  # as the file states it
    # MATLAB files may have their sample axes last.
    is_matlab: bool = field(default=False, kw_only=True)
    label: str = field(default="An array", kw_only=True)  # the array's name in error messages
    # What the file declares: whether the last two axes are an image, and which axes are channels.
    holds_images: bool = field(default=False, kw_only=True)
    channel_axes: tuple[int, ...] = field(default=(), kw_only=True)

    @property
    def read_together(self) -> int:
        """How many consecutive elements take about as long to read as one, as in a chunk."""
        return 1

    def without_channels(self) -> "Array":
        """Return self, or raise if it has channels, which would be taken for frames or slices."""
        if self.channel_axes:
            count = math.prod(self.shape[axis] for axis in self.channel_axes)
            raise LonghaulError(
                f"{self.label} declares {count} channels or colours, where one number for each "
                "pixel is needed. Save one channel; or, if they are frames, a plain stack."
            )
        return self

    def read_all(self) -> NDArray[Any]:
        """Return the whole array, in C order and native byte order."""
        return self.read(0, 0, 1)[0]  # type: ignore[no-any-return]

    def read(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        """Read samples `start` to `stop`, counted in C order over the first `sample_axes` axes.

        Returns (stop - start, *shape[sample_axes:]), in C order and native byte order.
        """
        shape, native = (stop - start, *self.shape[sample_axes:]), self.dtype.newbyteorder("=")
        if 0 in shape:
            return np.empty(shape, native)
        with allocating(math.prod(shape) * native.itemsize, self.label):
            values = self._values(sample_axes, start, stop)
            return np.ascontiguousarray(values.reshape(shape), native)

    def flat(self, start: int, stop: int) -> NDArray[Any]:
        """Read elements `start` to `stop` of the flattened array, as (stop - start,)."""
        return self.read(len(self.shape), start, stop)

    def box(self, box: Box) -> NDArray[Any]:
        """Read a hyperslab. A subclass must override this, `_values`, or both."""
        if not box:
            return self.read_all()
        rows = range(box[0].start, box[0].stop)
        return np.stack([self.read(1, row, row + 1)[0][box[1:]].copy() for row in rows])

    def with_last_axes_first(self, count: int) -> "Array":
        axes = range(len(self.shape))
        return self.transposed((*axes[-count:], *axes[:-count]))

    def transposed(self, axes: Sequence[int]) -> "Array":
        shape = tuple(self.shape[axis] for axis in axes)
        return _Transposed(shape, self.dtype, self, tuple(axes), unit=self.unit, label=self.label)

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        size = self._sample_size(sample_axes)
        pieces = [self.box(box).ravel() for box in boxes(self.shape, start * size, stop * size)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    def _sample_size(self, sample_axes: int) -> int:
        return math.prod(self.shape[sample_axes:])


@dataclass(frozen=True)
class _Transposed(Array):
    stored: Array
    axes: tuple[int, ...]

    @property
    def read_together(self) -> int:
        return self.stored.read_together

    def box(self, box: Box) -> NDArray[Any]:
        stored = tuple(box[self.axes.index(axis)] for axis in range(len(box)))
        return self.stored.box(stored).transpose(self.axes)


@dataclass(frozen=True)
class _Joined(Array):
    pieces: tuple[Array, ...]
    starts: NDArray[np.int64]  # each piece's first flat index, then the total size

    @property
    def read_together(self) -> int:
        return self.pieces[0].read_together

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        size, found = self._sample_size(sample_axes), []
        start, stop = start * size, stop * size
        while start < stop:
            number = int(np.searchsorted(self.starts, start, "right")) - 1
            first, end = int(self.starts[number]), min(int(self.starts[number + 1]), stop)
            found.append(self.pieces[number].flat(start - first, end - first))
            start = end
        return np.concatenate(found)


def joined(pieces: Sequence[Array], names: Sequence[str]) -> Array:
    """Concatenate images or stacks lazily. Pieces of equal shape are stacked on a new axis."""
    kinds = [(piece.shape[-2:], piece.dtype.newbyteorder("=")) for piece in pieces]
    for name, (shape, dtype) in zip(names, kinds, strict=True):
        if (shape, dtype) != kinds[0] or 0 in shape:
            raise LonghaulError(
                f"{name} holds {dtype} of shape {shape}, but the first of the stack has "
                f"{kinds[0][1]} of shape {kinds[0][0]}. Save all with one type and shape, or "
                "leave it out."
            )
    starts, (image, dtype) = np.cumsum([0, *(math.prod(p.shape) for p in pieces)]), kinds[0]
    shape = (int(starts[-1]) // math.prod(image), *image)
    if len({piece.shape for piece in pieces}) == 1:
        shape = (len(pieces), *pieces[0].shape)
    return _Joined(shape, dtype, tuple(pieces), starts, label=names[0])


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """Yield the fewest hyperslabs that cover flat C-order indices `start` to `stop` of `shape`."""
    if not shape:
        yield ()
        return
    size = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, size)
        if within or stop - start < size:
            end = min(stop, (row + 1) * size)
            for rest in boxes(shape[1:], within, end - row * size):
                yield slice(row, row + 1), *rest
        else:
            end = stop // size * size
            yield slice(row, end // size), *(slice(0, side) for side in shape[1:])
        start = end


def require_numbers(dtype: np.dtype[Any], where: str) -> None:
    if dtype.kind not in "biufc":
        raise LonghaulError(f"{where} holds {dtype}, not numbers. Save a plain numeric array.")


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Natural sort key: 2 comes before 10, and letter case is ignored."""
    # int() refuses thousands of digits.
    pieces = re.split(r"([0-9]{1,255})", name.lower())
    return [int(piece) if place % 2 else piece for place, piece in enumerate(pieces)], name


def listing(names: list[str]) -> str:
    return ", ".join(names[:NAMES_LISTED]) + ", …" * (len(names) > NAMES_LISTED)


def choose_array(names: list[str], wanted: str | None, where: str) -> str:
    """Return the array name to use: `wanted`, or the only one. Raise if that is not possible."""
    if not names:
        raise LonghaulError(f"{where} holds no array. Check the file.")
    if wanted is None and len(names) > 1:
        raise LonghaulError(f"{where} holds {listing(names)}. Say which, with `array`.")
    if wanted is not None and wanted not in names:
        raise LonghaulError(f"{where} has no array {wanted}. Name one of: {listing(names)}.")
    return wanted or names[0]
