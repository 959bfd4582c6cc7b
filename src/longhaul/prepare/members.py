"""Datasets with one file per sample: the members of an archive, a URL list or a simulation."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.crops import Crop
from longhaul.formats.members import Files, Member
from longhaul.prepare.crops import CropIndex
from longhaul.prepare.samples import (
    IDENTITY,
    INTENSITY,
    POSITIONS,
    VOLUMES,
    Batch,
    FieldSource,
    MembersField,
)


@dataclass(frozen=True, slots=True)
class Row:
    """One sample's members, sorted by field name."""

    names: tuple[str, ...]
    members: tuple[Member, ...]
    crop: Crop | None = None

    @property
    def identity(self) -> int:
        """A hash of the sample's name.

        Its index or bytes could change with a longer list or a purge.
        """
        name = f"{self.names[0]} at {self.crop.x}, {self.crop.y}" if self.crop else self.names[0]
        digest = hashlib.sha256(name.encode(errors="surrogatepass")).digest()
        return int.from_bytes(digest[:8], "little")

    @property
    def content(self) -> list[str]:
        """Everything about the row that decides the prepared sample, for a part's key."""
        cut = [repr(self.crop._replace(image="", line=0)[:])] if self.crop else []
        return [self.names[0], *(member.digest for member in self.members), *cut]


class MemberSamples:
    """The raw samples of a dataset whose fields all have `members`. Arrays are opened lazily."""

    # The names of masks that have no image.
    unused: Sequence[str] = ()
    # The fields whose rows and columns may differ between samples.
    ragged: Sequence[str] = ()
    # The advice in the error for samples whose shapes or dtypes differ.
    hint = "Add a step that makes them alike, or leave that member out."

    def __init__(self, fields: Mapping[str, FieldSource], files: Files) -> None:
        self._files = files
        self._fields = {n: f for n, f in sorted(fields.items()) if isinstance(f, MembersField)}
        columns = {n: files.matching(f.file, f.members) for n, f in self._fields.items()}
        index = next(iter(self._fields.values())).crops
        self._index = CropIndex(files, index) if index else None
        if self._index:
            columns = {n: self._index.images_among(each, n) for n, each in columns.items()}
        if len({len(column) for column in columns.values()}) > 1:
            counts = ", ".join(f"{name} has {len(each):,}" for name, each in columns.items())
            raise LonghaulError(
                f"datasets.{files.dataset}.fields differ in their number of samples: {counts}. "
                "Check `members`."
            )
        crops = self._index.crops if self._index else repeat(None)
        self.rows = [
            Row(tuple(name for name, _ in row), tuple(member for _, member in row), crop)
            for crop, *row in zip(crops, *columns.values(), strict=False)
        ]

    @property
    def is_in_folder(self) -> bool:
        """Whether new members can appear anywhere in the order, and not only at its end."""
        return next(iter(self._fields.values())).file in self._files.folders

    def identities(self) -> NDArray[np.uint64]:
        return np.array([row.identity for row in self.rows], np.uint64)

    def shapes(self, allow_missing: int = 0) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the first readable sample.

        Others may differ, if a step resizes them.
        """
        if crop := self.rows[0].crop:
            return dict.fromkeys(self._fields, (crop.width, crop.height))
        for row in self.rows[: min(allow_missing, len(self.rows) - 1)]:
            try:
                return self._shapes(row)
            except LonghaulError:
                continue
        return self._shapes(self.rows[min(allow_missing, len(self.rows) - 1)])

    def read(self, row: Row) -> Batch:
        """Reads one sample, as a batch of one."""
        batch: Batch = {IDENTITY: np.array([row.identity], np.uint64)}
        for name, where, array in self._open(row):
            values = array.read_all().reshape(1, *_sample_shape(name, array))
            # In a measured volume, non-finite values are missing data.
            if name != INTENSITY and values.dtype.kind in "fc" and not np.isfinite(values).all():
                raise LonghaulError(f"{where} holds NaN or infinity. Replace those values.")
            batch[name] = values.astype(np.float64) if name == POSITIONS else values
        return batch

    def describe(self, row: Row) -> str:
        return self._files.where(next(iter(self._fields.values())).file, row.names[0])

    def _shapes(self, row: Row) -> dict[str, tuple[int, ...]]:
        return {name: _sample_shape(name, array) for name, _, array in self._open(row)}

    def _open(self, row: Row) -> list[tuple[str, str, Array]]:
        opened = []
        for (name, field), member_name, member in zip(
            self._fields.items(), row.names, row.members, strict=True
        ):
            where = self._files.where(field.file, member_name)
            if self._index and row.crop:
                array = self._index.cut(name, row.crop, member, where, field.array)
            else:
                array = member.open(field.array, where, planning=self._files.planning)
            if 0 in array.shape:
                raise LonghaulError(f"{where} is an empty array. Save it again.")
            opened.append((name, where, array.without_channels() if name in VOLUMES else array))
        return opened


def _sample_shape(field: str, array: Array) -> tuple[int, ...]:
    """A volume may have been saved as a stack of one."""
    is_stack_of_one = field in VOLUMES and set(array.shape[:-3]) == {1}
    return array.shape[-3:] if is_stack_of_one else array.shape
