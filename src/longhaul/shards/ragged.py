"""Batches whose samples differ in size, and the forms that models take them in."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards.format import Array, Indices, is_count
from longhaul.shards.values import Entries, Misfit, cast_exactly

Shape = Sequence[int | None] | None


def offsets_of(counts: Sequence[int] | Indices) -> Indices:
    """Where each of n runs starts when they lie end to end, and where the last stops: (n + 1,)."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class _Varied:
    values: Array  # (total,)
    offsets: Indices  # (n + 1,): sample i has values[offsets[i] : offsets[i + 1]]
    shapes: Indices  # (n, axes)
    # The field's shape. A rank's share of a last batch may have no sample to show the fixed sizes.
    _declared: Shape = field(default=None, kw_only=True, repr=False)

    def __len__(self) -> int:
        return len(self.shapes)

    def _locate(self, sample: int) -> tuple[slice, tuple[int, ...]]:
        sample = range(len(self))[sample]
        return slice(*self.offsets[sample : sample + 2]), tuple(self.shapes[sample].tolist())

    def _padded_shape(self, shape: Shape) -> list[int]:
        largest = largest_shape(self)
        wanted = [None] * len(largest) if shape is None else shape
        sizes = isinstance(wanted, Sequence) and all(n is None or is_count(n) for n in wanted)
        if not sizes or len(wanted) != len(largest):
            raise LonghaulError(
                f"{shape!r} is no shape for samples of up to {tuple(largest)}. "
                "Give a size or None for each axis."
            )
        target = [most if n is None else int(n) for n, most in zip(wanted, largest, strict=True)]
        for sample in np.flatnonzero((self.shapes > target).any(axis=1))[:1]:
            raise LonghaulError(
                f"Sample {sample} of the batch has the shape {self._locate(sample)[1]}, which "
                f"does not fit in {tuple(wanted)}. Pad to a larger shape."
            )
        return target

    def _blank(self, shape: Shape, fill: complex) -> tuple[Array, Array]:
        """An array of `fill`, and the mask of the places that samples cover."""
        target = self._padded_shape(shape)
        try:
            filler = cast_exactly(np.asarray(fill), self.values.dtype)
        except Misfit as misfit:
            raise LonghaulError(f"fill {misfit.fault}. Give a value of that type.") from None
        mask = np.ones(len(self), bool)
        for axis, size in enumerate(target):
            inside = np.arange(size) < self.shapes[:, axis, np.newaxis]
            mask = mask[..., np.newaxis] & inside.reshape(len(self), *[1] * axis, size)
        return np.full(mask.shape, filler), mask


@dataclass(frozen=True, eq=False)
class Ragged(_Varied):
    """A batch of arrays of different shapes. Each lies in `values` in C order."""

    def __getitem__(self, sample: int) -> Array:
        span, shape = self._locate(sample)
        return self.values[span].reshape(shape)

    def padded(self, shape: Shape = None, fill: complex = 0) -> tuple[Array, Array]:
        """The samples as one array (n, *shape), and a mask like it that is False on padding.

        No shape, or None for an axis, means the largest in the batch.
        """
        padded, mask = self._blank(shape, fill)
        padded[mask] = self.values
        return padded, mask

    def concatenated(self, axis: int = 0) -> tuple[Array, Indices]:
        """The samples joined along one of their axes, and the sample that each slice is from."""
        axis = range(self.shapes.shape[1])[axis]
        others = np.delete(self.shapes, axis, axis=1)
        if (others != others[:1]).any():
            raise LonghaulError(
                f"The samples differ on other axes than {axis}, so they cannot be joined along "
                "it. Choose the axis that varies, or pad them."
            )
        owners = np.repeat(np.arange(len(self)), self.shapes[:, axis])
        if not len(self):
            sizes = [0 if n == axis else size for n, size in enumerate(largest_shape(self))]
            return self.values.reshape(sizes), owners
        if axis == 0:
            return self.values.reshape(len(owners), *others[0]), owners
        return np.concatenate([self[n] for n in range(len(self))], axis), owners


@dataclass(frozen=True, eq=False)
class Sparse(_Varied):
    """A batch of sparse arrays."""

    indices: Indices  # (total,): each value's place in its own sample, in C order, ascending

    def __getitem__(self, sample: int) -> Any:
        """One sample, as a SciPy `coo_array`."""
        from scipy.sparse import coo_array

        shape, indices, values = self._entries(sample)
        places = np.unravel_index(indices, shape)
        return coo_array((_for_scipy(values), places), shape=shape)

    def coordinates(self) -> Indices:
        """For each value, its sample and then its index on each axis: (1 + axes, total)."""
        counts, axes = np.diff(self.offsets), self.shapes.shape[1]
        found, rest = np.empty((1 + axes, len(self.values)), np.int64), self.indices
        for axis in range(axes - 1, 0, -1):
            rest, found[1 + axis] = np.divmod(rest, np.repeat(self.shapes[:, axis], counts))
        found[0], found[1] = np.repeat(np.arange(len(self)), counts), rest
        return found

    def padded(self, shape: Shape = None, fill: complex = 0) -> tuple[Array, Array]:
        """As `Ragged.padded`, with the samples made dense."""
        padded, mask = self._blank(shape, fill)
        padded[mask] = 0
        padded[tuple(self.coordinates())] = self.values
        return padded, mask

    def tocsr(self, shape: Shape = None) -> Any:
        """A SciPy `csr_array` with a row for each sample, padded to `shape` and flattened."""
        from scipy.sparse import csr_array

        target, columns = self._padded_shape(shape), self.indices
        if (self.shapes[:, 1:] != target[1:]).any():
            columns = np.ravel_multi_index(tuple(self.coordinates()[1:]), target)
        size = (len(self), math.prod(target))
        # Most of scikit-learn refuses wider indices.
        index = np.int32 if max(*size, len(columns)) < 2**31 else np.int64
        parts = (_for_scipy(self.values), columns.astype(index), self.offsets.astype(index))
        return csr_array(parts, shape=size)

    def block_diagonal(self) -> Any:
        """A SciPy `csr_array` with the samples along its diagonal: many graphs as one."""
        from scipy.sparse import csr_array

        if self.shapes.shape[1] != 2:
            raise LonghaulError("Only samples with two axes make a block diagonal. Use tocsr().")
        samples, rows, columns = self.coordinates()
        tops, lefts = offsets_of(self.shapes[:, 0]), offsets_of(self.shapes[:, 1])
        places = (rows + tops[samples], columns + lefts[samples])
        return csr_array((_for_scipy(self.values), places), shape=(tops[-1], lefts[-1]))

    def _entries(self, sample: int) -> Entries:
        span, shape = self._locate(sample)
        return Entries(shape, self.indices[span], self.values[span])


def largest_shape(batch: _Varied) -> list[int]:
    if not len(batch) and batch._declared:
        return [size or 0 for size in batch._declared]
    return list(batch.shapes.max(axis=0, initial=0).tolist())


def _for_scipy(values: Array) -> Array:
    """SciPy's sparse arrays have no half precision."""
    return values.astype(np.float32) if values.dtype == np.float16 else values
