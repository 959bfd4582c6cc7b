"""Rocking curves that are saved as one image per angle, and stacked into volumes."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from statistics import median_low

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array
from longhaul.formats.limits import allocating
from longhaul.formats.members import Files
from longhaul.prepare.members import MemberSamples, Row
from longhaul.prepare.samples import IDENTITY, INTENSITY, Batch, FieldSource, MembersField
from longhaul.prepare.stacks import images_among

# The last number in a file name, before its extension. It may be a frame number or an angle.
_NUMBER = re.compile(
    r"((?:(?<=[_=])-)?[0-9]{1,30}(?:\.[0-9]{1,30})?)(?=[^0-9/]*(?:\.[A-Za-z]\w*)?$)"
)


@dataclass(frozen=True, slots=True)
class _Series(Row):
    """One rocking curve. Its names and members are those of its frames."""

    indices: tuple[int, ...] = ()  # each frame's index in the volume

    @property
    def content(self) -> list[str]:
        return [self.names[0], *(member.digest for member in self.members), repr(self.indices)]


def are_rocking_curves(fields: Mapping[str, FieldSource], files: Files) -> bool:
    """Returns whether the only field is an intensity whose members are single frames."""
    field = fields.get(INTENSITY)
    if len(fields) > 1 or not isinstance(field, MembersField) or field.crops:
        return False
    for name, member in images_among(files, field).items():
        try:
            array = member.open(field.array, name, planning=files.planning)
        except LonghaulError:
            continue  # It is reported when it is read.
        return _is_frame(array)
    return False


class RockingCurves(MemberSamples):
    """Groups frames whose names differ only in their last number into one sample.

    A skipped number gives a blank frame, so that later angles keep their index.
    """

    def __init__(self, fields: Mapping[str, FieldSource], files: Files) -> None:
        field = fields[INTENSITY]
        assert isinstance(field, MembersField)
        self._files, self._field, self._fields = files, field, {INTENSITY: field}
        members, self._index, self.rows = images_among(files, field), None, []
        for indices in _series(members):
            names, where = tuple(indices), files.where(field.file, next(iter(indices)))
            if len(names) == 1:
                raise LonghaulError(
                    f"{where} belongs to no series of numbered frames, so it is part of no volume. "
                    "Choose `members` so that it is left out."
                )
            if (count := max(indices.values()) + 1) > 2 * len(names):
                raise LonghaulError(
                    f"{where} starts a series whose numbers span {count:,} frames, of which only "
                    f"{len(names):,} are there. Add the others, or choose one run with `members`."
                )
            frames = tuple(members[name] for name in names)
            self.rows.append(_Series(names, frames, indices=tuple(indices.values())))

    def read(self, row: Row) -> Batch:
        assert isinstance(row, _Series)
        shape, dtype = self._shapes(row)[INTENSITY], self._frame(row, 0).dtype.newbyteorder("=")
        with allocating(int(np.prod(shape)) * dtype.itemsize, self.describe(row)):
            volume = np.zeros(shape, dtype)
        for number, index in enumerate(row.indices):
            frame = self._frame(row, number)
            is_alike = frame.shape[-2:] == shape[1:] and frame.dtype.newbyteorder("=") == dtype
            if not (is_alike and _is_frame(frame)):
                raise LonghaulError(
                    f"{self._files.where(self._field.file, row.names[number])} holds {frame.dtype} "
                    f"of shape {frame.shape}, but the first frame has {dtype} of shape "
                    f"{shape[1:]}. Save all alike, or leave it out."
                )
            volume[index] = frame.read_all()
        return {IDENTITY: np.array([row.identity], np.uint64), INTENSITY: volume[np.newaxis]}

    def _shapes(self, row: Row) -> dict[str, tuple[int, ...]]:
        assert isinstance(row, _Series)
        return {INTENSITY: (row.indices[-1] + 1, *self._frame(row, 0).shape[-2:])}

    def _frame(self, row: Row, number: int) -> Array:
        where = self._files.where(self._field.file, row.names[number])
        return row.members[number].open(self._field.array, where, planning=self._files.planning)


def _is_frame(array: Array) -> bool:
    return len(array.shape) >= 2 and set(array.shape[:-2]) <= {1}


def _series(names: Iterable[str]) -> list[dict[str, int]]:
    """Groups names into series. Each maps its names, in order, to their indices in the volume."""
    numbered: dict[str, dict[str, Fraction]] = {}
    for name in names:
        found = _NUMBER.search(name)
        stem = name[: found.start()] + "*" + name[found.end() :].lower() if found else name
        numbered.setdefault(stem, {})[name] = Fraction(found[0] if found else 0)
    if any(len(numbers) > 1 for numbers in numbered.values()):
        return [_indices(numbers) for numbers in numbered.values()]
    # Several numbers change, such as a counter and a timestamp, so only the order is known.
    alike: dict[tuple[str, str], dict[str, int]] = {}
    for (name,) in numbered.values():
        folder, _, file = name.rpartition("/")
        indices = alike.setdefault((folder, re.sub("[0-9]+", "*", file)), {})
        indices[name] = len(indices)
    return list(alike.values())


def _indices(numbers: Mapping[str, Fraction]) -> dict[str, int]:
    names = sorted(numbers, key=numbers.__getitem__)
    steps = [numbers[after] - numbers[before] for before, after in pairwise(names)]
    if not (steps and all(steps)) or any(each % median_low(steps) for each in steps):
        return {name: index for index, name in enumerate(names)}
    step = median_low(steps)
    return {name: int((numbers[name] - numbers[names[0]]) / step) for name in names}
