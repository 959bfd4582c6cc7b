"""Reads arrays from HDF5 files."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  # registers bitshuffle, LZ4, Blosc, Zstandard and others
import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, Box, choose_array, joined, listing, require_numbers
from longhaul.formats.hdf5_tree import Node, links_in, local_datasets, opened
from longhaul.formats.limits import allocating, require_plausible
from longhaul.formats.spans import Span
from longhaul.formats.units import parse_unit
from longhaul.formats.virtual import open_virtual

MAX_VIRTUAL_LAYERS = 8
# A read costs HDF5 a few kilobytes per chunk, even for chunks that were never written.
ALWAYS_PLAUSIBLE_CHUNKS = 2**16
# Compound field names that mean a complex number. h5py itself only converts (r, i).
COMPLEX_FIELDS = (("real", "imag"), ("re", "im"), ("r", "i"), ("real", "imaginary"))
# An Eiger master file has no single array of frames, but a numbered link to each data file.
_NUMBERED = re.compile(r"data_[0-9]{6}")


@dataclass(frozen=True)
class Hdf5Array(Array):
    span: Span
    name: str
    where: str
    chunk_bytes: int
    chunks: tuple[int, ...] = ()

    @property
    def read_together(self) -> int:
        spans = (
            n * math.prod(self.shape[axis + 1 :]) for axis, n in enumerate(self.chunks) if n > 1
        )
        return next(spans, 1)

    def box(self, box: Box) -> NDArray[Any]:
        with opened(self.span, self.where) as root, allocating(self.chunk_bytes, self.label):
            stored = np.asarray(root.item[self.name][box])
        if not stored.dtype.names:
            return stored
        values = np.empty(stored.shape, self.dtype)
        values.real, values.imag = (stored[name] for name in stored.dtype.names)
        return values


def open_hdf5(span: Span, wanted: str | None, where: str) -> Array:
    """Open the array `wanted`, or else the file's only array with two or more axes."""
    with opened(span, where) as root:
        name = wanted and f"/{wanted.lstrip('/')}"
        node = root.get(name) if name else None
        if node is None or not (node.is_array or numbered_stacks(node)):
            names = _images(root)
            if name and not names:
                raise LonghaulError(f"{where} has no array {name}. See `longhaul inspect`.")
            node = root.get(choose_array(names, name, where))
        if node is None:
            raise KeyError("a group lists what it lacks")
        return array_at(node)


def array_at(node: Node) -> Array:
    """Return a lazy array for a dataset or an Eiger group. It outlives the open file."""
    known: dict[tuple[Span, str, int], Array] = {}

    # Memoised, since nested virtual datasets may share their sources.
    def at(node: Node, layers: int) -> Array:
        if (key := (node.span, node.item.name, layers)) not in known:
            array = _array_at(node, layers, lambda source: at(source, layers + 1))
            known[key] = replace(array, label=f"{node.file}: {node.path}")
        return known[key]

    return at(node, 0)


def _array_at(node: Node, layers: int, open_source: Callable[[Node], Array]) -> Array:
    where = f"{node.file}: {node.path}"
    if not layers and (names := numbered_stacks(node)):
        stacks = []
        for name in names:
            with node.scoped() as group:
                stacks.append(open_source(group.get(name) or group))
        whole = joined(stacks, [f"{where}/{name}" for name in names])
        return replace(whole, shape=(math.prod(whole.shape[:-2]), *whole.shape[-2:]))
    if layers > MAX_VIRTUAL_LAYERS:
        raise LonghaulError(
            f"{where} lies behind over {MAX_VIRTUAL_LAYERS} virtual datasets, or is its own "
            "source. Save it as a plain array."
        )
    if not node.is_array:
        raise LonghaulError(f"{where} leads to no array. Check the file.")
    dataset = node.item
    if dataset.external:
        files = listing([each[0] for each in dataset.external])
        raise LonghaulError(f"{where} lies in raw files ({files}). Copy it in, with h5repack.")
    dtype = _dtype(dataset.dtype)
    require_numbers(dtype, where)
    unit = parse_unit(node.unit) or None
    if dataset.is_virtual:
        return replace(open_virtual(node, dtype, open_source), unit=unit)
    if dataset.shape is None:
        raise LonghaulError(f"{where} is empty. Name another array.")
    _require_filters(dataset, where)
    _require_plausible(dataset, node.span.length(), where)
    chunks = dataset.chunks or ()
    size = math.prod(chunks or (0,)) * dataset.dtype.itemsize
    return Hdf5Array(
        dataset.shape, dtype, node.span, dataset.name, node.file, size, chunks, unit=unit
    )


def numbered_stacks(group: Node) -> list[str]:
    return sorted(name for name in group.names if _NUMBERED.fullmatch(name))


def _dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    is_pair = tuple(name.lower() for name in stored.names or ()) in COMPLEX_FIELDS
    if is_pair and {stored[0].kind, stored[1].kind} <= set("iuf"):
        return np.result_type(stored[0], np.complex64)
    return stored


def _images(root: Node) -> list[str]:
    """Return the paths of arrays with two or more axes, and of all external links."""
    links, names = links_in(root), dict[Any, str]()
    for path, item in local_datasets(root, links):
        if item.is_virtual or item.ndim > 1:
            names.setdefault(item, path)
    others = [path for path, link in links.items() if isinstance(link, h5py.ExternalLink)]
    return sorted([*names.values(), *others])


def _require_plausible(dataset: h5py.Dataset, file_bytes: int, where: str) -> None:
    """Reject sizes that the file cannot back. Unwritten chunks take no space, but can be read."""
    shape, chunk = dataset.shape, dataset.chunks
    for each in (shape, chunk or ()):
        require_plausible(each, dataset.dtype.itemsize, file_bytes, where)
    chunks = math.prod(-(-side // n) for side, n in zip(shape, chunk, strict=True)) if chunk else 0
    if chunks > max(ALWAYS_PLAUSIBLE_CHUNKS, file_bytes):
        raise LonghaulError(
            f"{where} announces {chunks:,} chunks, in a file of {file_bytes:,} bytes. It is "
            "damaged, or was never filled. Get a whole copy."
        )


def _require_filters(dataset: h5py.Dataset, where: str) -> None:
    creation = dataset.id.get_create_plist()
    for number in range(creation.get_nfilters()):
        code = creation.get_filter(number)[0]
        if not h5py.h5z.filter_avail(code):
            raise LonghaulError(
                f"{where} is compressed by the HDF5 filter {code}, which is not installed. Set "
                "HDF5_PLUGIN_PATH to a folder that has it, or save the array with gzip."
            )
