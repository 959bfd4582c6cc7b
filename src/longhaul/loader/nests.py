"""Samples and batches as values nested in dicts, tuples and lists."""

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
from longhaul.shards.values import Misfit, cast_exactly, common_type


class UnlikeError(Exception):
    """Two samples do not have the same form."""


def mapped(change: Callable[..., Any], first: Any, *others: Any) -> Any:
    """A nest like the first, of `change` applied to what all hold at each of its leaves."""
    kind = type(first)
    if kind in (dict, OrderedDict):
        if any(type(other) is not kind or other.keys() != first.keys() for other in others):
            raise UnlikeError("they do not have the same fields")
        return kind((key, mapped(change, first[key], *(o[key] for o in others))) for key in first)
    is_named = isinstance(first, tuple) and hasattr(first, "_make")
    if kind in (list, tuple) or is_named:
        if any(type(other) is not kind or len(other) != len(first) for other in others):
            raise UnlikeError("they do not have the same number of parts")
        parts = (mapped(change, *each) for each in zip(first, *others, strict=True))
        return first._make(parts) if is_named else kind(parts)
    return change(first, *others)


def leaves(nest: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, nest)
    return found


def is_tensor(value: object) -> bool:
    # Nothing is a tensor until someone else has imported torch.
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def as_numbers(value: Any) -> NDArray[Any] | None:
    """The value as an array of numbers, if that loses nothing."""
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


def stacked(samples: Sequence[Any], indices: NDArray[np.int64]) -> Any:
    """A batch of one sample or more. Numbers become arrays, and all else arrays of objects."""
    try:
        return mapped(_stacked_leaves, *samples)
    except UnlikeError as error:
        pairs = zip(samples, indices, strict=True)
        odd = next((index for each, index in pairs if not _alike(samples[0], each)), indices[-1])
        raise LonghaulError(
            f"Samples {indices[0]} and {odd} cannot share a batch: {error}. Give them one form, "
            "or write them to shards, which have ragged fields."
        ) from None


def taken(batch: Any, rows: NDArray[np.int64]) -> Any:
    """Those samples of one field's batch, as a new batch."""
    if not isinstance(batch, Ragged | Sparse):
        return batch[rows] if isinstance(batch, np.ndarray) else _tensor_rows(batch, rows)
    starts = batch.offsets[rows]
    counts = batch.offsets[rows + 1] - starts
    offsets = offsets_of(counts)
    places = np.arange(offsets[-1]) + np.repeat(starts - offsets[:-1], counts)
    part = replace(batch, values=batch.values[places], offsets=offsets, shapes=batch.shapes[rows])
    return replace(part, indices=part.indices[places]) if isinstance(part, Sparse) else part


def joined(batches: Sequence[Any]) -> Any:
    """One field's batches, end to end."""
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


def _alike(first: Any, other: Any) -> bool:
    try:
        mapped(_stacked_leaves, first, other)
    except UnlikeError:
        return False
    return True


def _stacked_leaves(*values: Any) -> Any:
    arrays = [array for array in map(as_numbers, values) if array is not None]
    if arrays and len(arrays) < len(values):
        raise UnlikeError("one has numbers where the other has none")
    if not arrays and not all(map(is_tensor, values)):
        return np.fromiter(values, object, len(values))
    shapes = list(dict.fromkeys(tuple(each.shape) for each in arrays or values))
    if len(shapes) > 1:
        raise UnlikeError(f"one has the shape {shapes[0]} where the other has {shapes[1]}")
    return _stacked_exactly(arrays) if arrays else sys.modules["torch"].stack(values)


def _stacked_exactly(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    common = common_type(arrays)
    try:
        return np.stack([cast_exactly(array, common) for array in arrays])
    except Misfit as misfit:
        raise UnlikeError(f"one {misfit.fault}") from None
