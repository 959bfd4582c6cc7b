"""Crops of large images, named by a CSV index, as a dataset."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.crops import ENDINGS, Crop, Cutter, read_crops
from longhaul.formats.spans import Span
from longhaul.loader.reading import Batched, Indices, selected
from longhaul.shards import Field


class Crops(Batched):
    """A sample for each row of `index`: the same float32 crop from each folder, less `bkg`.

    `folders` are named after their fields and lie beside the index, or map fields to paths.
    """

    def __init__(
        self,
        index: str | Path,
        folders: Sequence[str] | Mapping[str, str | Path] = ("fake", "real"),
    ) -> None:
        if isinstance(folders, str) or not folders:
            raise LonghaulError("folders takes a list of names, such as ['fake', 'real'].")
        path = Path(index).absolute()
        self._crops, self._cutter = read_crops(Span(path), str(index)), Cutter(str(index))
        if not isinstance(folders, Mapping):
            folders = {name: path.parent / name for name in folders}
        first_rows: dict[str, Crop] = {}
        for crop in self._crops:
            first_rows.setdefault(crop.image, crop)
        # With their times, by which `preload` tells images that have been written again.
        self._files = {
            field: {name: _find(Path(folder), crop, index) for name, crop in first_rows.items()}
            for field, folder in folders.items()
        }
        self._image_of = np.array([first_rows[crop.image].line for crop in self._crops])
        shape = (self._crops[0].width, self._crops[0].height)
        self.fields = dict.fromkeys(folders, Field(np.dtype(np.float32), shape))

    def __len__(self) -> int:
        return len(self._crops)

    def __getitem__(self, index: int) -> dict[str, NDArray[Any]]:
        return {name: values[0] for name, values in self.read([index]).items()}

    def read(
        self, indices: ArrayLike | slice, fields: Sequence[str] | None = None
    ) -> dict[str, NDArray[Any]]:
        """New arrays of shape (n, width, height). Each image is opened at most once."""
        positions, batch = self._positions(indices), {}
        for name, field in selected(self.fields, fields).items():
            batch[name] = np.empty((len(positions), *field.shape), field.dtype)
            for row in np.argsort(self._image_of[positions], kind="stable"):
                crop = self._crops[positions[row]]
                path, _ = self._files[name][crop.image]
                batch[name][row] = self._cutter.cut(name, crop, Span(path), str(path))
        return batch

    def by_image(self) -> list[Indices]:
        """The indices of each image's crops."""
        order = np.argsort(self._image_of, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self._image_of[order])) + 1)


def _find(folder: Path, crop: Crop, index: str | Path) -> tuple[Path, int]:
    for path in (folder.absolute() / f"{crop.image}{ending}" for ending in ENDINGS):
        if os.path.isfile(path):
            return path, path.stat().st_mtime_ns
    raise LonghaulError(
        f"{index}, line {crop.line}, names {crop.image}, which is not in {folder}. Correct the "
        "line, or `folders`."
    )
