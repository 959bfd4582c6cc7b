"""Arrays in HDF5 files, NeXus and CXI included."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

import h5py
import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, choose_array, require_numbers
from longhaul.formats.spans import Span


@dataclass(frozen=True)
class _Hdf5Array(Array):
    span: Span
    name: str
    where: str

    def _values(self, sample_axes: int, start: int, stop: int) -> NDArray[Any]:
        with _opened(self.span, self.where) as file:
            dataset = file[self.name]
            if sample_axes < 2:
                return np.asarray(dataset[start:stop] if sample_axes else dataset[()])
            places = np.unravel_index(np.arange(start, stop), self.shape[:sample_axes])
            return np.stack([dataset[place] for place in zip(*places, strict=True)])


def open_hdf5(span: Span, wanted: str | None, where: str) -> Array:
    """With no array `wanted`, the file's only one that has two or more axes."""
    with _opened(span, where) as file:
        name = wanted and f"/{wanted.lstrip('/')}"
        # A task's key covers this file alone, so a change to any other would go unseen.
        if name and _is_linked_out(file, name):
            raise _elsewhere(name, where)
        if name is None or getattr(file.get(name), "shape", None) is None:
            name = choose_array(_images(file), name, where)
        dataset = file[name]
        if dataset.is_virtual or dataset.external:
            raise _elsewhere(name, where)
        require_numbers(dataset.dtype, where)
        _require_filters(dataset, where)
        return _Hdf5Array(dataset.shape, dataset.dtype, span, name, where)


def _is_linked_out(file: h5py.File, name: str) -> bool:
    path = PurePosixPath(name)
    for each in (*reversed(path.parents[:-1]), path):
        link = file.get(str(each), getlink=True)
        if not isinstance(link, h5py.HardLink | h5py.SoftLink):
            return link is not None
    return False


def _elsewhere(name: str, where: str) -> LonghaulError:
    return LonghaulError(f"{where}: {name} only points to other files. Name one of those files.")


def _images(file: h5py.File) -> list[str]:
    names: list[str] = []
    file.visit(names.append)
    return [f"/{name}" for name in names if len(getattr(file[name], "shape", None) or ()) > 1]


def _require_filters(dataset: h5py.Dataset, where: str) -> None:
    creation = dataset.id.get_create_plist()
    for number in range(creation.get_nfilters()):
        code = creation.get_filter(number)[0]
        if not h5py.h5z.filter_avail(code):
            raise LonghaulError(
                f"{where} is compressed by the HDF5 filter {code}, which is not installed. Set "
                "HDF5_PLUGIN_PATH to a folder that has it, or save the array with gzip."
            )


@contextmanager
def _opened(span: Span, where: str) -> Iterator[h5py.File]:
    # Through a stream, which takes no file lock and opens no other file.
    with span.open() as stream:
        try:
            with h5py.File(stream, "r") as file:
                yield file
        except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise LonghaulError(
                f"{where} is a damaged or cut-off HDF5 file ({error}). Get a whole copy."
            ) from None
