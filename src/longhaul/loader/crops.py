"""A dataset of crops from large images, listed in a CSV index."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.crops import EXTENSIONS, Crop, Cropper, read_crops
from longhaul.formats.spans import Span
from longhaul.loader.reading import Batched, Indices, select_fields
from longhaul.shards import Field


class Crops(Batched):
    """One sample per row of `index`: the same float32 crop from each folder, minus `bkg`.

    `folders` is a list of folders beside the index, which also name the fields, or a dict from
    field name to path.
    """

    def __init__(
        self,
        index: str | Path,
        folders: Sequence[str] | Mapping[str, str | Path] = ("fake", "real"),
    ) -> None:
        if isinstance(folders, str) or not folders:
            raise LonghaulError("folders takes a list of names, such as ['fake', 'real'].")
        path = Path(index).absolute()
        self._crops, self._cropper = read_crops(Span(path), str(index)), Cropper(str(index))
        if not isinstance(folders, Mapping):
            folders = {name: path.parent / name for name in folders}
        first_rows: dict[str, Crop] = {}
        for crop in self._crops:
            first_rows.setdefault(crop.image, crop)
        # The mtimes go into `preload`'s fingerprint, so that it notices rewritten images.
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
        """Return float32 (n, width, height) for each field. Each image is opened at most once."""
        positions, batch = self._positions(indices), {}
        for name, field in select_fields(self.fields, fields).items():
            batch[name] = np.empty((len(positions), *field.shape), field.dtype)
            for row in np.argsort(self._image_of[positions], kind="stable"):
                crop = self._crops[positions[row]]
                path, _ = self._files[name][crop.image]
                batch[name][row] = self._cropper.cut(name, crop, Span(path), str(path))
        return batch

    def by_image(self) -> list[Indices]:
        """Return the sample indices, grouped by image."""
        order = np.argsort(self._image_of, kind="stable")
        return np.split(order, np.flatnonzero(np.diff(self._image_of[order])) + 1)


def _find(folder: Path, crop: Crop, index: str | Path) -> tuple[Path, int]:
    for path in (folder.absolute() / f"{crop.image}{ending}" for ending in EXTENSIONS):
        if os.path.isfile(path):
            return path, path.stat().st_mtime_ns
    raise LonghaulError(
        f"{index}, line {crop.line}, names {crop.image}, which is not in {folder}. Correct the "
        "line, or `folders`."
    )
