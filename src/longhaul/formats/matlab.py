"""Reads MATLAB .mat files. An array has the shape that MATLAB's `size` gives, in any version."""

import math
import os
import pickle
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, choose_array
from longhaul.formats.limits import MAX_DEPTH, allocating, require_plausible
from longhaul.formats.npy import LoadedArray
from longhaul.formats.signatures import is_hdf5
from longhaul.formats.spans import Span

if TYPE_CHECKING:
    from longhaul.formats.hdf5_tree import Node

NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
OTHERS = {"sparse": "sparse", "struct": "an array of structs"}
# A variable's or field's name, with its array, or a description if it is not numeric.
Found = tuple[str, Array | str]


def open_matlab(span: Span, wanted: str | None, where: str) -> Array:
    """Open the array `wanted`. A struct's field is named as in MATLAB: `p.probe`."""
    name = wanted and wanted.strip("/").replace("/", ".")
    found = variables(span, where, name and name.partition(".")[0])
    if name not in found:
        found = variables(span, where)
        arrays = {n: each for n, each in found.items() if isinstance(each, Array)}
        images = [n for n, each in arrays.items() if sum(side > 1 for side in each.shape) > 1]
        name = choose_array(list(arrays) if name or not images else images, name, where)
    if isinstance(array := found[name], str):
        raise LonghaulError(
            f"{where}: {name} is {array}, not a full array of numbers. Save it as one, as with "
            "cat(3, c{:}) or full(a)."
        )
    return array


def variables(span: Span, where: str, only: str | None = None) -> dict[str, Array | str]:
    """Return each variable and struct field: its array, or a description if it is not numeric."""
    if not is_hdf5(span):
        return dict(_loaded(span, span.path.stat().st_ctime_ns, where, only))
    from longhaul.formats.hdf5_tree import opened

    with opened(span, where) as root:
        tops = (node for node in root.hard_children() if not node.path.startswith("/#"))
        wanted, seen = (node for node in tops if only in (None, node.path[1:])), {root.item}
        return dict(each for node in wanted for each in _in_hdf5(node, seen))


def _in_hdf5(node: "Node", seen: set[Any]) -> Iterator[Found]:
    from longhaul.formats.hdf5 import array_at

    name, kind = node.path[1:].replace("/", "."), node.text("MATLAB_class")
    if "MATLAB_sparse" in node.item.attrs:
        yield name, "sparse"
    elif not node.is_array and node.path.count("/") > MAX_DEPTH:
        yield name, f"a struct within {MAX_DEPTH} others"
    elif not node.is_array:
        # In a corrupt file, a group may contain itself.
        if node.item not in seen:
            seen.add(node.item)
            for child in node.hard_children():
                yield from _in_hdf5(child, seen)
    elif node.numbers("MATLAB_empty").any():
        yield name, "empty"
    elif kind not in NUMBERS:
        yield name, f"of class {kind}" if kind else "a field of an array of structs"
    else:
        stored = array_at(node)
        # MATLAB is column-major and HDF5 row-major, so the axes are stored in reverse.
        array = stored.transposed(range(len(stored.shape))[::-1])
        dtype = np.dtype(bool) if kind == "logical" else array.dtype
        yield name, replace(array, dtype=dtype, is_matlab=True)


# Cached: before version 7.3 a variable can only be read whole, and a job opens each several times.
@lru_cache(maxsize=4)
def _loaded(span: Span, changed_ns: int, where: str, only: str | None) -> tuple[Found, ...]:

    # SciPy trusts the sizes in a file, and one bad byte can crash it, so read in a child process.
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.close(reading)
            with open(writing, "wb") as pipe:
                pickle.dump(_read(span, where, only), pipe, protocol=5)
        finally:
            os._exit(0)
    os.close(writing)
    try:
        with open(reading, "rb") as pipe, allocating(0, where):
            found: tuple[Found, ...] | str = pickle.load(pipe)
    except (EOFError, pickle.UnpicklingError):
        found = f"{where} is a damaged MATLAB file, or too large for the memory. Check both."
    finally:
        os.waitpid(child, 0)
    if isinstance(found, str):
        raise LonghaulError(found)
    return found


def _read(span: Span, where: str, only: str | None) -> tuple[Found, ...] | str:
    """Return the variables, or an error message."""
    try:
        with span.open() as stream, warnings.catch_warnings(action="ignore"):
            return tuple(_by_scipy(stream, only, span.length(), where))
    except LonghaulError as error:
        return str(error)
    except Exception as error:  # SciPy raises many exception types for a corrupt file
        return f"{where} is a damaged or cut-off MATLAB file ({error}). Get a whole copy."


def _by_scipy(stream: BinaryIO, only: str | None, file_bytes: int, where: str) -> Iterator[Found]:
    from scipy.io import loadmat, whosmat

    for name, shape, kind in whosmat(stream):
        # Skip __function_workspace__, which is not a variable of the user's.
        if only not in (None, name) or name.startswith("__"):
            continue
        if kind not in NUMBERS and (kind, shape) != ("struct", (1, 1)):
            yield name, OTHERS.get(kind, f"of class {kind}")
            continue
        like = np.empty(0, bool if kind in ("logical", "struct") else kind)
        require_plausible(shape, like.itemsize, file_bytes, where)
        with allocating(math.prod(shape) * like.itemsize, where):
            stored = loadmat(stream, variable_names=[name])[name]
            # MATLAB stores integer values in the smallest type that fits. Only mat_dtype=True gives
            # a struct field's real class, but it drops imaginary parts, so load twice.
            if kind == "struct":
                like = loadmat(stream, variable_names=[name], mat_dtype=True)[name]
            yield from _fields(name, stored, like)


def _fields(name: str, value: Any, like: Any) -> Iterator[Found]:
    """Yield a value, or each field of a struct. `like` has the dtypes that MATLAB shows."""
    if type(value) is not np.ndarray:
        yield name, "sparse" if hasattr(value, "nnz") else "an object"
    elif not value.size:
        yield name, "empty"
    elif value.dtype.kind in "biufc":
        dtype = np.result_type(like.dtype, np.complex64 if value.dtype.kind == "c" else bool)
        yield name, LoadedArray(value.shape, dtype, value.astype(dtype, copy=False), is_matlab=True)
    elif not value.dtype.names:
        yield name, "of class cell" if value.dtype.kind == "O" else "of class char"
    elif value.size > 1:
        yield name, OTHERS["struct"]
    elif name.count(".") >= MAX_DEPTH:
        yield name, f"a struct within {MAX_DEPTH} others"
    else:
        # SciPy prefixes a duplicate field name with _. Use the first.
        for field in (field for field in value.dtype.names if field[0] != "_"):
            yield from _fields(f"{name}.{field}", value.flat[0][field], like.flat[0][field])
