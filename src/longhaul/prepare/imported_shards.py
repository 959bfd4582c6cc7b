"""Samples from a folder that `longhaul.shards.write` made, for a dataset's `from_shards`."""

from collections.abc import Mapping
from pathlib import PurePosixPath

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.members import Member
from longhaul.prepare.samples import ADDED, IDENTITY, SYNTHETIC, Batch
from longhaul.shards import Dataset
from longhaul.shards.format import MANIFEST_NAME


class ImportedShards:
    def __init__(self, members: Mapping[str, Member], where: str) -> None:
        """`members` are the files of the folder, archive or stage that `where` names."""
        found = [name for name in members if PurePosixPath(name).name == MANIFEST_NAME]
        if len(found) != 1:
            raise LonghaulError(
                f"{where} names a file with {len(found) or 'no'} {MANIFEST_NAME} in it. Name a "
                "folder that longhaul.shards.write made, or an archive or stage that holds one."
            )
        self._folder = members[found[0]].path.parent
        self.dataset = Dataset(self._folder)
        if not len(self.dataset):
            raise LonghaulError(f"{where}: {self._folder} has no samples. Write some.")
        if taken := self.dataset.fields.keys() & ADDED:
            raise LonghaulError(
                f"{where}: {self._folder} has the field {min(taken)}, a name that longhaul uses. "
                "Rename it or, if this is a workflow's export, name it under `reference`."
            )

    def read(self, start: int, stop: int) -> Batch:
        return self.dataset.read(slice(start, stop)) | {
            IDENTITY: np.arange(start, stop, dtype=np.uint64),
            SYNTHETIC: np.zeros(stop - start, bool),
        }

    def splits(self) -> dict[str, NDArray[np.int64]]:
        """Those that hold any samples."""
        found = {name: Dataset(self._folder, name).indices for name in self.dataset.splits}
        return {name: indices for name, indices in found.items() if len(indices)}
