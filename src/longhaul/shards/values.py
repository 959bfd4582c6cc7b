"""Converts a sample's values to NumPy, and casts them to a field's dtype without loss."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from longhaul.shards.format import NUMBER_KINDS, SPARSE, TEXT, Array, Field, Indices


class ConversionError(Exception):
    """A value cannot be stored. The caller adds the sample and the field to the message."""

    def __init__(self, problem: str, hint: str) -> None:
        self.problem, self.hint = problem, hint


class SparseSample(NamedTuple):
    """One sparse sample, in COO form with flat indices."""

    shape: tuple[int, ...]
    indices: Indices  # flat, in C order, ascending
    values: Array


Value = Array | SparseSample | str


def to_value(value: Any) -> Value:
    """Convert a number, string, array, tensor or SciPy matrix. The result may share its memory."""
    if type(value) is np.ndarray and value.dtype.kind in NUMBER_KINDS:
        return value
    if isinstance(value, str | SparseSample):
        return value
    # Duck typing avoids importing SciPy or torch.
    if hasattr(value, "tocoo"):
        matrix = value.tocoo(copy=True)
        matrix.sum_duplicates()
        return _entries(matrix.shape, matrix.coords, matrix.data)
    if hasattr(value, "detach") and hasattr(value, "layout"):
        return _from_tensor(value.detach().cpu())
    return _from_python(value)


def fit_to_field(value: Value, field: Field) -> Value:
    """Convert `value` to the field's kind, shape and dtype, or raise `ConversionError`."""
    if isinstance(value, str) != (field.kind == TEXT):
        found = "text" if isinstance(value, str) else "numbers"
        raise ConversionError(
            f"holds {found}, but the field is {field}", "Give it one kind of value"
        )
    if isinstance(value, str):
        return value
    shape = value.shape if value.shape == field.shape else _fitting_shape(value, field)
    if field.kind == SPARSE:
        if not isinstance(value, SparseSample):
            indices = np.flatnonzero(value)
            value = SparseSample(shape, indices, value.reshape(-1)[indices])
        return SparseSample(shape, value.indices, cast_exactly(value.values, field.dtype))
    if isinstance(value, SparseSample):
        dense = np.zeros(math.prod(shape), value.values.dtype)
        dense[value.indices] = value.values
        value = dense
    return cast_exactly(value, field.dtype).reshape(shape)


def cast_exactly(values: Array, dtype: np.dtype[Any]) -> Array:
    """Cast `values` to `dtype`. Raise `ConversionError` if any value would change."""
    if values.dtype == dtype:
        return values
    source = values.real if values.dtype.kind == "c" and dtype.kind != "c" else values
    with np.errstate(all="ignore"):
        cast = source.astype(dtype)
        if holds_every_value(dtype, values.dtype):
            return cast
        forward = cast.real if source.dtype.kind != "c" else cast
        back = forward.astype(source.dtype)
        kept = _equal(back.real, values.real) & _equal(back.imag, values.imag)
        # A round trip can hide an overflow, by wrapping or saturating in both directions.
        kept = kept & _in_range(source, dtype) & _in_range(forward, source.dtype)
    if not kept.all():
        raise ConversionError(
            f"holds {values[~kept].flat[0]}, which {dtype} cannot hold exactly",
            "Cast it yourself, or declare a wider type in fields",
        )
    return cast


def common_type(arrays: Sequence[Array]) -> np.dtype[Any]:
    """Like `np.result_type`, but a mix of int64 and uint64 gives an integer type, not float64.

    NumPy converts large Python integers to uint64 and small ones to int64, so the mix is common.
    """
    types = {array.dtype for array in arrays}
    common = np.result_type(*types)
    if common.kind == "f" and all(each.kind in "biu" for each in types):
        return np.dtype(np.int64 if any((array < 0).any() for array in arrays) else np.uint64)
    return common


def holds_every_value(target: np.dtype[Any], source: np.dtype[Any]) -> bool:
    # NumPy calls int64 to float64 safe, though it rounds above 2**53.
    if source.kind in "iu" and target.kind in "fc":
        return np.finfo(target).nmant + 1 >= 8 * source.itemsize
    return bool(np.can_cast(source, target, "safe"))


def _equal(left: Array, right: Array) -> Any:
    return (left == right) | ((left != left) & (right != right))


def _in_range(values: Array, dtype: np.dtype[Any]) -> Any:
    if dtype.kind not in "iu" or values.dtype.kind == "b":
        return True
    limits = np.iinfo(dtype)
    if values.dtype.kind == "f":
        # Powers of two, which a float holds exactly.
        return (values >= np.float64(limits.min)) & (values < np.float64(limits.max + 1))
    source_limits = np.iinfo(values.dtype)
    return (values >= max(limits.min, source_limits.min)) & (
        values <= min(limits.max, source_limits.max)
    )


def _fitting_shape(value: Array | SparseSample, field: Field) -> tuple[int, ...]:
    shape = value.shape
    if isinstance(value, SparseSample) and len(shape) == 2 and shape[0] == len(field.shape) == 1:
        shape = shape[1:]  # a row of a SciPy matrix
    elif shape == (0,) and None in field.shape:
        return tuple(size or 0 for size in field.shape)  # an empty list
    pairs = zip(shape, field.shape, strict=False)
    if len(shape) != len(field.shape) or any(size not in (None, n) for n, size in pairs):
        raise ConversionError(
            f"has the shape {value.shape}, but the field is {field}",
            "Correct the sample, or declare the field with None for each axis that varies",
        )
    return shape


def _entries(shape: tuple[int, ...], coordinates: Any, values: Array) -> SparseSample:
    if math.prod(shape) >= 2**63:
        raise ConversionError(f"has the shape {tuple(shape)}", "Keep it under 2**63 elements")
    indices = np.ravel_multi_index(tuple(coordinates), shape).astype(np.int64, copy=False)
    order = np.argsort(indices, kind="stable")
    return SparseSample(tuple(map(int, shape)), indices[order], values[order])


def _from_tensor(tensor: Any) -> Value:
    if "sparse" not in str(tensor.layout):
        return _tensor_values(tensor)
    tensor = tensor.to_sparse_coo().coalesce()
    if tensor.dense_dim():
        tensor = tensor.to_dense().to_sparse_coo()
    return _entries(tensor.shape, tensor.indices().numpy(), _tensor_values(tensor.values()))


def _tensor_values(tensor: Any) -> Array:
    try:
        # NumPy lacks bfloat16 and the 8-bit floats. float32 holds all their values.
        exotic = "bfloat16" in str(tensor.dtype) or "float8" in str(tensor.dtype)
        return np.asarray((tensor.float() if exotic else tensor).numpy(force=True))
    except (TypeError, RuntimeError) as error:
        raise ConversionError(f"is a tensor with no NumPy form ({error})", "Convert it") from error


def _from_python(value: Any) -> Value:
    if _is_masked(value):
        raise ConversionError("has masked values", "Fill them, or make the mask a field")
    if isinstance(value, bytes):
        raise ConversionError("holds bytes", "Decode them, or give np.frombuffer(value, 'uint8')")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ConversionError(
            "is not an array", "Give it one shape, or make it several fields"
        ) from error
    if array.dtype.kind in "UT" and not array.ndim:
        return str(array)
    if array.dtype.kind not in NUMBER_KINDS:
        found = f"{type(value).__name__} of {array.dtype}" if array.ndim else type(value).__name__
        raise ConversionError(
            f"is of the type {found}", "Convert it to NumPy numbers, bool or one string"
        )
    if array.dtype.kind in "fc" and not isinstance(value, np.ndarray | np.generic | float):
        # NumPy rounds large integers when a list or a DataFrame mixes them with floats.
        large = np.isfinite(array) & (np.abs(array) >= np.float64(2**53))
        exact = value.astype(object) if is_dataframe(value) and large.any() else value
        for number in np.asarray(exact, object)[large] if large.any() else ():
            if isinstance(number, int | np.integer) and int(float(number)) != int(number):
                raise ConversionError(
                    f"holds {number}, which a float would round", "Give it as an array"
                )
    return array


def is_dataframe(value: object) -> bool:
    """Return whether `value` is a pandas DataFrame, without importing pandas."""
    return hasattr(value, "iloc") and hasattr(value, "columns")


def _is_masked(value: object) -> bool:
    """Return whether `value` has masked elements, also inside lists, where NumPy drops masks."""
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {int, float} and any(map(_is_masked, value))
    return isinstance(value, np.ma.MaskedArray) and bool(value.mask.any())
