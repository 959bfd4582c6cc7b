"""Maps over and collates pytrees: values nested in dicts, tuples and lists."""

import sys
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.shards import Ragged, Sparse
from longhaul.shards.ragged import offsets_of
from longhaul.shards.values import ConversionError, cast_exactly, common_type


class TreeMismatchError(Exception):
    """Two samples differ in structure or shape."""


def tree_map(function: Callable[..., Any], first: Any, *others: Any) -> Any:
    """Apply `function` to the corresponding leaves of all trees, and return a tree of results."""
    kind = type(first)
    if kind in (dict, OrderedDict):
        if any(type(other) is not kind or other.keys() != first.keys() for other in others):
            raise TreeMismatchError("they do not have the same fields")
        return kind(
            (key, tree_map(function, first[key], *(o[key] for o in others))) for key in first
        )
    is_named = isinstance(first, tuple) and hasattr(first, "_make")
    if kind in (list, tuple) or is_named:
        if any(type(other) is not kind or len(other) != len(first) for other in others):
            raise TreeMismatchError("they do not have the same number of parts")
        parts = (tree_map(function, *each) for each in zip(first, *others, strict=True))
        return first._make(parts) if is_named else kind(parts)
    return function(first, *others)


def tree_leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    tree_map(found.append, tree)
    return found


def is_tensor(value: object) -> bool:
    # If torch has not been imported, nothing can be a tensor.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_numbers(value: Any) -> NDArray[Any] | None:
    """Return `value` as a numeric array, or None if that is impossible without loss."""
    if is_tensor(value):
        try:
            return np.asarray(value.detach().resolve_conj().numpy())
        except (TypeError, RuntimeError):  # sparse, on a GPU, or of a type that NumPy lacks
            return None
    if type(value) in (np.ndarray, np.memmap, bool, int, float, complex) or isinstance(
        value, np.generic
    ):
        array = np.asarray(value)
        return array if array.dtype.kind in "biufc" else None
    return None


def collate(samples: Sequence[Any], indices: NDArray[np.int64]) -> Any:
    """Stack one or more samples into a batch. Non-numeric leaves become object arrays.

    `indices` are the samples' indices in the dataset, for error messages.
    """
    try:
        return tree_map(_stack_leaves, *samples)
    except TreeMismatchError as error:
        pairs = zip(samples, indices, strict=True)
        mismatched = next(
            (index for each, index in pairs if not _can_collate(samples[0], each)), indices[-1]
        )
        raise LonghaulError(
            f"Samples {indices[0]} and {mismatched} cannot share a batch: {error}. Give them one "
            "structure, or write them to shards, which have ragged fields."
        ) from None


def take_rows(batch: Any, rows: NDArray[np.int64]) -> Any:
    """Return the given rows of one field's batch, as a new batch."""
    if not isinstance(batch, Ragged | Sparse):
        return batch[rows] if isinstance(batch, np.ndarray) else _tensor_rows(batch, rows)
    starts = batch.offsets[rows]
    counts = batch.offsets[rows + 1] - starts
    offsets = offsets_of(counts)
    places = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
    part = replace(batch, values=batch.values[places], offsets=offsets, shapes=batch.shapes[rows])
    return replace(part, indices=part.indices[places]) if isinstance(part, Sparse) else part


def concatenate_batches(batches: Sequence[Any]) -> Any:
    """Concatenate batches of one field."""
    if not isinstance(batches[0], Ragged | Sparse):
        return np.concatenate(batches)
    whole = replace(
        batches[0],
        values=np.concatenate([each.values for each in batches]),
        offsets=offsets_of(np.concatenate([np.diff(each.offsets) for each in batches])),
        shapes=np.concatenate([each.shapes for each in batches]),
    )
    if isinstance(whole, Ragged):
        return whole
    return replace(whole, indices=np.concatenate([each.indices for each in batches]))


def _tensor_rows(batch: Any, rows: NDArray[np.int64]) -> Any:
    return batch.index_select(0, sys.modules["torch"].as_tensor(rows, device=batch.device))


def _can_collate(first: Any, other: Any) -> bool:
    try:
        tree_map(_stack_leaves, first, other)
    except TreeMismatchError:
        return False
    return True


def _stack_leaves(*values: Any) -> Any:
    arrays = [array for array in map(as_numbers, values) if array is not None]
    if arrays and len(arrays) < len(values):
        raise TreeMismatchError("one has numbers where the other has none")
    if not arrays and not all(map(is_tensor, values)):
        return np.fromiter(values, object, len(values))
    shapes = list(dict.fromkeys(tuple(each.shape) for each in arrays or values))
    if len(shapes) > 1:
        raise TreeMismatchError(f"one has the shape {shapes[0]} where the other has {shapes[1]}")
    return _stack_exactly(arrays) if arrays else sys.modules["torch"].stack(values)


def _stack_exactly(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    common = common_type(arrays)
    try:
        return np.stack([cast_exactly(array, common) for array in arrays])
    except ConversionError as error:
        raise TreeMismatchError(f"one {error.problem}") from None
