"""Batches of variable-size samples, and their padded, concatenated and SciPy forms."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.shards.format import Array, Indices, is_count
from longhaul.shards.values import ConversionError, SparseSample, cast_exactly

Shape = Sequence[int | None] | None


def offsets_of(counts: Sequence[int] | Indices) -> Indices:
    """Return the cumulative sum with a leading 0, as int64 (n + 1,): [2, 3] gives [0, 2, 5]."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


@dataclass(frozen=True, eq=False)
class _VariableSizeBatch:
    values: Array  # (total,)
    offsets: Indices  # (n + 1,): sample i has values[offsets[i] : offsets[i + 1]]
    shapes: Indices  # (n, axes)
    # The field's shape, for its fixed sizes when the batch is empty, as a rank's last one can be.
    field_shape: Shape = field(default=None, kw_only=True, repr=False)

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
                f"{shape!r} is not a valid shape for samples of up to {tuple(largest)}. "
                "Give a size or None for each axis."
            )
        target = [
            size_limit if n is None else int(n)
            for n, size_limit in zip(wanted, largest, strict=True)
        ]
        for sample in np.flatnonzero((self.shapes > target).any(axis=1))[:1]:
            raise LonghaulError(
                f"Sample {sample} of the batch has the shape {self._locate(sample)[1]}, which "
                f"does not fit in {tuple(wanted)}. Pad to a larger shape."
            )
        return target

    def _filled_with_mask(self, shape: Shape, fill: complex) -> tuple[Array, Array]:
        """Return an array (n, *shape) of `fill`, and a bool mask that is True where samples go."""
        target = self._padded_shape(shape)
        try:
            filler = cast_exactly(np.asarray(fill), self.values.dtype)
        except ConversionError as error:
            raise LonghaulError(f"fill {error.problem}. Give a value of that type.") from None
        mask = np.ones(len(self), bool)
        for axis, size in enumerate(target):
            inside = np.arange(size) < self.shapes[:, axis, np.newaxis]
            mask = mask[..., np.newaxis] & inside.reshape(len(self), *[1] * axis, size)
        return np.full(mask.shape, filler), mask


@dataclass(frozen=True, eq=False)
class Ragged(_VariableSizeBatch):
    """A batch of arrays of different shapes. Each is flattened into `values` in C order."""

    def __getitem__(self, sample: int) -> Array:
        span, shape = self._locate(sample)
        return self.values[span].reshape(shape)

    def padded(self, shape: Shape = None, fill: complex = 0) -> tuple[Array, Array]:
        """Return the samples as one array (n, *shape), and a bool mask that is False on padding.

        If `shape` or one of its axes is None, the largest size in the batch is used.
        """
        padded, mask = self._filled_with_mask(shape, fill)
        padded[mask] = self.values
        return padded, mask

    def concatenated(self, axis: int = 0) -> tuple[Array, Indices]:
        """Concatenate the samples along `axis`. Also return each slice's sample index, as int64."""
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
class Sparse(_VariableSizeBatch):
    """A batch of sparse arrays."""

    indices: Indices  # (total,): each value's flat C-order index in its sample, ascending

    def __getitem__(self, sample: int) -> Any:
        """Return one sample as a SciPy `coo_array`."""
        from scipy.sparse import coo_array

        shape, indices, values = self._entries(sample)
        places = np.unravel_index(indices, shape)
        return coo_array((_for_scipy(values), places), shape=shape)

    def coordinates(self) -> Indices:
        """Return COO coordinates, int64 (1 + axes, total). Row 0 is each value's sample index."""
        counts, axes = np.diff(self.offsets), self.shapes.shape[1]
        found, rest = np.empty((1 + axes, len(self.values)), np.int64), self.indices
        for axis in range(axes - 1, 0, -1):
            rest, found[1 + axis] = np.divmod(rest, np.repeat(self.shapes[:, axis], counts))
        found[0], found[1] = np.repeat(np.arange(len(self)), counts), rest
        return found

    def padded(self, shape: Shape = None, fill: complex = 0) -> tuple[Array, Array]:
        """Like `Ragged.padded`, with the samples made dense."""
        padded, mask = self._filled_with_mask(shape, fill)
        padded[mask] = 0
        padded[tuple(self.coordinates())] = self.values
        return padded, mask

    def tocsr(self, shape: Shape = None) -> Any:
        """Return a SciPy `csr_array` with each sample, padded to `shape` and flat, as a row."""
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
        """Return a SciPy `csr_array` with the samples on its diagonal, as for batching graphs."""
        from scipy.sparse import csr_array

        if self.shapes.shape[1] != 2:
            raise LonghaulError("Only samples with two axes make a block diagonal. Use tocsr().")
        samples, rows, columns = self.coordinates()
        tops, lefts = offsets_of(self.shapes[:, 0]), offsets_of(self.shapes[:, 1])
        places = (rows + tops[samples], columns + lefts[samples])
        return csr_array((_for_scipy(self.values), places), shape=(tops[-1], lefts[-1]))

    def _entries(self, sample: int) -> SparseSample:
        span, shape = self._locate(sample)
        return SparseSample(shape, self.indices[span], self.values[span])


def largest_shape(batch: _VariableSizeBatch) -> list[int]:
    if not len(batch) and batch.field_shape:
        return [size or 0 for size in batch.field_shape]
    return list(batch.shapes.max(axis=0, initial=0).tolist())


def _for_scipy(values: Array) -> Array:
    """SciPy's sparse arrays have no half precision."""
    return values.astype(np.float32) if values.dtype == np.float16 else values
