"""MATLAB's files. An array has the shape that `size` gives it, whichever version saved it."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import scipy.io

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, choose_array
from longhaul.formats.hdf5 import array_at
from longhaul.formats.hdf5_tree import Node, opened
from longhaul.formats.links import may_link
from longhaul.formats.npy import LoadedArray
from longhaul.formats.spans import Span

NUMBERS = {"double", "single", "logical"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
MOST_DEPTH = 16


def open_matlab(span: Span, wanted: str | None, where: str) -> Array:
    """A struct's field is named as in MATLAB: `p.probe`."""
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
    """Each variable, and each field of a struct: its array, or else what it is."""
    if not may_link(span):
        return dict(_loaded(span, span.path.stat().st_ctime_ns, where, only))
    with opened(span, where) as root:
        tops = (node for node in root.children() if not node.path.startswith("/#"))
        return dict(each for n in tops if only in (None, n.path[1:]) for each in _in_hdf5(n))


def _in_hdf5(node: Node) -> Iterator[tuple[str, Array | str]]:
    name, kind = node.path[1:].replace("/", "."), node.text("MATLAB_class")
    if "MATLAB_sparse" in node.item.attrs:
        yield name, "sparse"
    elif not node.is_array and name.count(".") < MOST_DEPTH:
        for child in node.children():
            yield from _in_hdf5(child)
    elif node.item.attrs.get("MATLAB_empty"):
        yield name, "empty"
    elif kind not in NUMBERS:
        yield name, f"of class {kind}" if kind else "a field of an array of structs"
    else:
        stored = array_at(node)
        # MATLAB counts its first axis fastest, and HDF5 its last.
        array = stored.transposed(range(len(stored.shape))[::-1])
        dtype = np.dtype(bool) if kind == "logical" else array.dtype
        yield name, replace(array, dtype=dtype, is_matlab=True)


# Before version 7.3, a variable can only be read whole. A job opens each several times.
@lru_cache(maxsize=4)
def _loaded(
    span: Span, changed_ns: int, where: str, only: str | None
) -> tuple[tuple[str, Array | str], ...]:
    def load(*, as_declared: bool) -> Iterator[tuple[str, Any]]:
        with span.open() as stream, warnings.catch_warnings(action="ignore"):
            names = [only] if only else None
            found = scipy.io.loadmat(stream, variable_names=names, mat_dtype=as_declared)
        for name, value in found.items():
            yield from () if name.startswith("__") else _fields(name, value)

    try:
        values = dict(load(as_declared=False))
        # MATLAB saves whole numbers in the smallest type that holds them. SciPy can give them
        # their own type back, but then drops the imaginary parts of others.
        narrowed = {n for n, v in values.items() if not isinstance(v, str) and v.dtype.kind in "iu"}
        if narrowed:
            values |= {name: v for name, v in load(as_declared=True) if name in narrowed}
    except Exception as error:  # SciPy has one of each kind for a damaged file
        raise LonghaulError(
            f"{where} is a damaged or cut-off MATLAB file ({error}). Get a whole copy."
        ) from None
    return tuple(
        (name, v if isinstance(v, str) else LoadedArray(v.shape, v.dtype, v, is_matlab=True))
        for name, v in values.items()
    )


def _fields(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, np.ndarray):
        yield name, "sparse" if hasattr(value, "nnz") else "unreadable"
    elif not value.size:
        yield name, "empty"
    elif type(value) is not np.ndarray:
        yield name, "an object"
    elif value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            yield from _fields(f"{name}.{field}", value.flat[0][field])
    elif value.dtype.kind in "biufc":
        yield name, value
    else:
        kinds = {"U": "of class char", "O": "of class cell"}
        yield name, kinds.get(value.dtype.kind, "an array of structs")
