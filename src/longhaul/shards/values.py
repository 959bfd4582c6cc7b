"""Turning what a sample holds into NumPy's terms, and into a field's, with no loss."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from longhaul.shards.format import NUMBER_KINDS, SPARSE, TEXT, Array, Field, Indices


class Misfit(Exception):
    """A value that cannot be stored. Whoever catches it knows the sample and the field."""

    def __init__(self, fault: str, cure: str) -> None:
        self.fault, self.cure = fault, cure


class Entries(NamedTuple):
    """One sparse sample."""

    shape: tuple[int, ...]
    indices: Indices  # flat, in C order, ascending
    values: Array


Value = Array | Entries | str


def plain(value: Any) -> Value:
    """An array, number, string, torch tensor or SciPy matrix, which may share its memory."""
    if type(value) is np.ndarray and value.dtype.kind in NUMBER_KINDS:
        return value
    if isinstance(value, str | Entries):
        return value
    # Known by their methods, so that neither library is imported.
    if hasattr(value, "tocoo"):
        matrix = value.tocoo(copy=True)
        matrix.sum_duplicates()
        return _entries(matrix.shape, matrix.coords, matrix.data)
    if hasattr(value, "detach") and hasattr(value, "layout"):
        return _from_tensor(value.detach().cpu())
    return _from_python(value)


def fit(value: Value, field: Field) -> Value:
    """`value` in the field's own form and type."""
    if isinstance(value, str) != (field.kind == TEXT):
        found = "text" if isinstance(value, str) else "numbers"
        raise Misfit(f"holds {found}, but the field is {field}", "Give it one kind of value")
    if isinstance(value, str):
        return value
    shape = value.shape if value.shape == field.shape else _fitting_shape(value, field)
    if field.kind == SPARSE:
        if not isinstance(value, Entries):
            indices = np.flatnonzero(value)
            value = Entries(shape, indices, value.reshape(-1)[indices])
        return Entries(shape, value.indices, cast_exactly(value.values, field.dtype))
    if isinstance(value, Entries):
        dense = np.zeros(math.prod(shape), value.values.dtype)
        dense[value.indices] = value.values
        value = dense
    return cast_exactly(value, field.dtype).reshape(shape)


def cast_exactly(values: Array, dtype: np.dtype[Any]) -> Array:
    if values.dtype == dtype:
        return values
    source = values.real if values.dtype.kind == "c" and dtype.kind != "c" else values
    with np.errstate(all="ignore"):
        cast = source.astype(dtype)
        if holds_every_value(dtype, values.dtype):
            return cast
        forth = cast.real if source.dtype.kind != "c" else cast
        back = forth.astype(source.dtype)
        kept = _equal(back.real, values.real) & _equal(back.imag, values.imag)
        # A number that wraps or saturates on the way out can do so again on the way back.
        kept = kept & _in_range(source, dtype) & _in_range(forth, source.dtype)
    if not kept.all():
        raise Misfit(
            f"holds {values[~kept].flat[0]}, which {dtype} cannot hold exactly",
            "Cast it yourself, or declare a wider type in fields",
        )
    return cast


def common_type(arrays: Sequence[Array]) -> np.dtype[Any]:
    """As NumPy's, but for int64 with uint64, as Python's integers come: it would take float64."""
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
    own = np.iinfo(values.dtype)
    return (values >= max(limits.min, own.min)) & (values <= min(limits.max, own.max))


def _fitting_shape(value: Array | Entries, field: Field) -> tuple[int, ...]:
    shape = value.shape
    if isinstance(value, Entries) and len(shape) == 2 and shape[0] == len(field.shape) == 1:
        shape = shape[1:]  # a row of a SciPy matrix
    elif shape == (0,) and None in field.shape:
        return tuple(size or 0 for size in field.shape)  # an empty list
    pairs = zip(shape, field.shape, strict=False)
    if len(shape) != len(field.shape) or any(size not in (None, n) for n, size in pairs):
        raise Misfit(
            f"has the shape {value.shape}, but the field is {field}",
            "Correct the sample, or declare the field with None for each axis that varies",
        )
    return shape


def _entries(shape: tuple[int, ...], coordinates: Any, values: Array) -> Entries:
    if math.prod(shape) >= 2**63:
        raise Misfit(f"has the shape {tuple(shape)}", "Keep it under 2**63 places")
    indices = np.ravel_multi_index(tuple(coordinates), shape).astype(np.int64, copy=False)
    order = np.argsort(indices, kind="stable")
    return Entries(tuple(map(int, shape)), indices[order], values[order])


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
        raise Misfit(f"is a tensor with no NumPy form ({error})", "Convert it") from error


def _from_python(value: Any) -> Value:
    if _is_masked(value):
        raise Misfit("has masked values", "Fill them, or make the mask a field")
    if isinstance(value, bytes):
        raise Misfit("holds bytes", "Decode them, or give np.frombuffer(value, 'uint8')")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise Misfit("is not an array", "Give it one shape, or make it several fields") from error
    if array.dtype.kind in "UT" and not array.ndim:
        return str(array)
    if array.dtype.kind not in NUMBER_KINDS:
        found = f"{type(value).__name__} of {array.dtype}" if array.ndim else type(value).__name__
        raise Misfit(f"is of the type {found}", "Convert it to NumPy numbers, bool or one string")
    if array.dtype.kind in "fc" and not isinstance(value, np.ndarray | np.generic | float):
        # NumPy rounds the large integers of a list or a table, to join them with its floats.
        large = np.isfinite(array) & (np.abs(array) >= np.float64(2**53))
        exact = value.astype(object) if is_table(value) and large.any() else value
        for number in np.asarray(exact, object)[large] if large.any() else ():
            if isinstance(number, int | np.integer) and int(float(number)) != int(number):
                raise Misfit(f"holds {number}, which a float would round", "Give it as an array")
    return array


def is_table(value: object) -> bool:
    """A pandas DataFrame."""
    return hasattr(value, "iloc") and hasattr(value, "columns")


def _is_masked(value: object) -> bool:
    """Also within lists, where NumPy would drop the mask."""
    if isinstance(value, list | tuple):
        return not set(map(type, value)) <= {int, float} and any(map(_is_masked, value))
    return isinstance(value, np.ma.MaskedArray) and bool(value.mask.any())
