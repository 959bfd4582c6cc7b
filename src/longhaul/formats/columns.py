"""Reads tables of numbers, such as scan positions, from CSV or whitespace-separated text."""

import re
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from longhaul.errors import LonghaulError
from longhaul.formats.arrays import Array, listing, natural_order
from longhaul.formats.headers import axes_among, find_heading
from longhaul.formats.limits import table_bytes
from longhaul.formats.npy import LoadedArray
from longhaul.formats.spans import Span
from longhaul.formats.units import name_and_unit
from longhaul.tables import Table, decoded, has_decimal_commas, normalise_name, read_number

if TYPE_CHECKING:
    from pandas import DataFrame

# Columns that say which frame a row belongs to.
_FRAME = re.compile("(frame|point|image|file)(index|number|no|id|name)?|index|idx")


@dataclass(frozen=True)
class Columns:
    table: Table
    cells: "DataFrame"  # text, indexed by line number and column position
    names: list[str]  # without their units; empty where there is no header
    units: list[str | None]
    decimal_commas: bool
    unread: str | None  # a line that mentions the axes but could not be parsed as a header

    def place(self, wanted: str) -> int:
        """Return a column's 0-based position, given its name or its 1-based number."""
        key = normalise_name(name_and_unit(wanted)[0])
        places = [n for n, name in enumerate(self.names) if key and normalise_name(name) == key]
        if len(places) > 1:
            raise LonghaulError(f"{self.table.where} has two columns {wanted}. Name it by number.")
        if not places and not (wanted.isdecimal() and 0 < int(wanted) <= len(self.names)):
            known = listing([name or str(n) for n, name in enumerate(self.names, 1)])
            raise LonghaulError(f"{self.table.where} has no column {wanted}. Name one of: {known}.")
        return places[0] if places else int(wanted) - 1

    def column(self, place: int) -> Array:
        name, commas = self.names[place] or f"column {place + 1}", self.decimal_commas
        cells, values = self.cells[place], np.full(1, np.nan)
        with suppress(ValueError):
            values = values if commas or "_" in "".join(cells) else cells.to_numpy(np.float64)
        if not np.isfinite(values).all():
            rows = ((cell, self.table.at(line)) for line, cell in cells.items())
            values = np.array([read_number(c, name, at, decimal_commas=commas) for c, at in rows])
        return LoadedArray(values.shape, values.dtype, values, unit=self.units[place])

    def axes(self) -> tuple[int, int]:
        """Return the indices of the two columns that hold a position's row (y) and column (x)."""
        if places := axes_among(self.names):
            return places
        has = f"the columns {listing(self.names)}"
        if not any(self.names):
            if len(self.names) == 2 and not self.unread:
                return 0, 1
            has = f"{len(self.names)} columns"
            has += f", under the line {self.unread[:80]!r}" if self.unread else ""
        raise LonghaulError(
            f"{self.table.where} has {has}. Say which give a position's row and its column, as "
            "in `axes: [y, x]` or `axes: [3, 2]`."
        )

    def require_order_of_frames(self) -> None:
        for place, name in enumerate(self.names):
            if not _FRAME.fullmatch(normalise_name(name)):
                continue
            for (_, before), (line, cell) in pairwise(self.cells[place].items()):
                if cell and natural_order(cell)[0] < natural_order(before)[0]:
                    raise LonghaulError(
                        f"{self.table.at(line)} has the {name} {cell} after {before}, but "
                        "rows go with the frames in order. Sort them, or remove that column."
                    )


def read_columns(span: Span, where: str) -> Columns:
    # Strip comments that follow a row's numbers.
    text = re.sub(r"(?<=\d)[ \t]++# .*", "", decoded(table_bytes(span, where)))
    table, names, units, unread = find_heading(text, where)
    cells = table.frame("Save it with another separator, or with decimal points")
    every = cells.to_numpy().ravel().tolist()
    commas = "," in "".join(every) and has_decimal_commas(every)
    return Columns(table, cells, names, units, commas, unread)


def open_table(span: Span, wanted: str | None, where: str) -> Array:
    """Return the column `wanted` as float64 (n,), or all columns as (n, columns)."""
    columns = read_columns(span, where)
    if wanted is not None:
        return columns.column(columns.place(wanted))
    values = np.stack([columns.column(n).read_all() for n in range(len(columns.names))], axis=1)
    return LoadedArray(values.shape, values.dtype, values)
