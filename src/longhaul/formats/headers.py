"""Detects the separator, column names and units from the first lines of a table of numbers."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from longhaul.errors import LonghaulError
from longhaul.formats.units import METRES, PIXELS, name_and_unit, parse_unit
from longhaul.tables import (
    LINES_BEFORE_HEADER,
    MAX_HEADER_CHARS,
    SEPARATORS,
    SPACES,
    Line,
    Table,
    as_number,
    normalise_name,
    split,
)

# The comma is tried last, since it may be part of a number.
_SEPARATORS = (*SEPARATORS[:-1], SPACES, SEPARATORS[-1])
_AXIS_AFFIX = (
    "(?:positions?|pos|sample|sam|motor|stage|piezo|encoder|scan|probe|translation|axis|"
    "coordinates?|coords?)*"
)
_AXES = [
    [re.compile(f"{_AXIS_AFFIX}(?:{names}){_AXIS_AFFIX}") for names in pair]
    for pair in (("rows?", "cols?|columns?"), ("y", "x"))
]
# A comment prefix, including "#L", which marks the column names in SPEC files.
_COMMENT = re.compile(r"^(?:#L\s|[#%!/ ]*)")
_NO_NUMBER = re.compile(r"(?i)|[-+]?(nan|inf|infinity)|#?n/?a|#[a-z/0]+[!?]")
_ALL_UNITS = re.compile(
    r"(?i)\b(?:units?\W{1,9}(?:are |in )*|(?:positions|coordinates|values)(?: are)? in )(?!a )(\w+)"
)


class NoTableError(LonghaulError):
    """The file is text, but not a table of numbers."""


class Heading(NamedTuple):
    table: Table
    names: list[str]  # without their units; empty where there is no header
    units: list[str | None]
    unread: str | None  # a line that mentions the axes but could not be parsed as a header


def axes_among(names: Sequence[str]) -> tuple[int, int] | None:
    """Return the indices of the columns named like y and x, or row and column, if any."""
    plain = [normalise_name(name_and_unit(name)[0]) for name in names]
    for pair in _AXES:
        row, column = ([n for n, name in enumerate(plain) if a.fullmatch(name)] for a in pair)
        if len(row) == len(column) == 1:
            return row[0], column[0]
    return None


def find_heading(text: str, where: str) -> Heading:
    head = text.split("\n", 2 * LINES_BEFORE_HEADER)[: 2 * LINES_BEFORE_HEADER]
    separator, first, rows = _rows(head, where)
    above = [line[:MAX_HEADER_CHARS] for line in head[:first]]
    header = _header(above, separator, rows)
    number, titles = header or Line(0, [""] * len(_typical_row(rows)))
    names, units = map(list, zip(*map(name_and_unit, titles), strict=True))
    comments = [line for n, line in enumerate(above, 1) if n != number]
    for below, line in enumerate(above[number:], number + 1):
        if stated := _units(split(_COMMENT.sub("", line), separator), len(titles)):
            number, units = below, [new or old for new, old in zip(stated, units, strict=True)]
    # A comment such as `units: um` applies to all columns.
    mentioned = {parse_unit(word) for line in comments for word in _ALL_UNITS.findall(line)}
    if len(lengths := mentioned & {*METRES, PIXELS}) == 1 and not any(units):
        units = [*lengths] * len(units)
    unread = None if header else next(filter(_mentions_x_first, above), None)
    table = Table(where, text, separator, Line(number if header else first, titles))
    return Heading(table, names, units, unread)


def _rows(head: list[str], where: str) -> tuple[str, int, list[list[str]]]:
    """Return the separator, the number of lines above the first row of numbers, and the rows."""

    def numbers(line: str, separator: str) -> int:
        is_row = not line.lstrip().startswith(("#", "%")) and len(line) <= MAX_HEADER_CHARS
        return sum(as_number(cell) is not None for cell in split(line, separator)) if is_row else 0

    counts = {each: [numbers(line, each) for line in head] for each in _SEPARATORS}
    wide = {each: sum(count > 1 for count in counts[each]) for each in counts}
    minimum = 2 if 2 * max(wide.values()) > sum(map(bool, counts[_SEPARATORS[0]])) else 1
    separator = max(counts, key=lambda each: sum(count >= minimum for count in counts[each]))
    rows = {n: split(head[n], separator) for n, c in enumerate(counts[separator]) if c >= minimum}
    if not rows or "".join(head).lstrip().startswith(("{", "<")):
        is_list = any(re.match(r"\s*(https?|file)://", line, re.IGNORECASE) for line in head)
        hint = "It lists addresses, so give it `list: true`." if is_list else "Check the file."
        raise NoTableError(
            f"{where} is not a NumPy array, nor a table of numbers, but other text. {hint}"
        )
    numeric = set(_numeric(_typical_row(list(rows.values()))))
    first = next(n for n, cells in rows.items() if numeric <= set(_numeric(cells)))
    # A leading row with a missing number is a bad data row, to be reported, and not a title.
    while first and _has_gap(split(head[first - 1], separator), numeric):
        first -= 1
    return separator, first, [cells for n, cells in rows.items() if n >= first]


def _has_gap(cells: list[str], numeric: set[int]) -> bool:
    missing = numeric - set(_numeric(cells))
    if missing == numeric or max(numeric) >= len(cells):
        return False
    return all(_NO_NUMBER.fullmatch(cells[place]) for place in missing)


def _typical_row(rows: list[list[str]]) -> list[str]:
    """Return a row from the middle, since a title near the top may contain numbers too."""
    cells = rows[len(rows) // 2]
    return cells[: max(n for n, cell in enumerate(cells, 1) if cell)]


def _numeric(cells: Sequence[str]) -> list[int]:
    return [n for n, cell in enumerate(cells) if as_number(cell) is not None]


def _header(above: list[str], separator: str, rows: list[list[str]]) -> Line | None:
    """Find the last line that names each numeric column. A comment wins if it names the axes."""
    width, numeric, comment = len(_typical_row(rows)), _numeric(_typical_row(rows)), None
    # R and pandas leave the index column unnamed.
    counts = [[str(n) for n in range(start, start + len(rows))] for start in (0, 1)]
    has_index_column = width > 2 and len(rows) > 1 and [cells[0] for cells in rows] in counts
    for number in range(len(above), 0, -1):
        line = _COMMENT.sub("", above[number - 1])
        candidates = list(_candidate_splits(line, separator, width))
        if has_index_column:
            candidates += [["", *cells] for cells in _candidate_splits(line, separator, width - 1)]
        if found := next((cells for cells in candidates if axes_among(cells)), None):
            return Line(number, found)
        plain = [split(line, separator)]
        if separator == SPACES:
            # Split at spaces, an ordinary sentence can have as many cells as a header.
            plain = [
                cells
                for cells in candidates
                if [*filter(None, cells)] in (*plain, _split_at_gaps(line))
            ]
        for cells in plain:
            named = [cells[n] for n in numeric if n < len(cells) and cells[n]]
            has_words = not _numeric(named) and any(map(normalise_name, named))
            if has_words and len(named) >= min(len(numeric), 2) and not _units(cells, len(cells)):
                if line.strip() == above[number - 1].strip():
                    return Line(number, cells)
                comment = comment or Line(number, cells)
    return comment


def _candidate_splits(line: str, separator: str, width: int) -> Iterator[list[str]]:
    """Yield each way to split a line into column names. Headers often use another separator."""
    for text in (line, line.rpartition(": ")[2]):
        own = split(text, separator)
        if len(own) == width or (separator != SPACES and len(own) > width):
            yield own
        candidates = [_split_at_gaps(text), *(split(text, other) for other in _SEPARATORS)]
        # Names that each end in a unit, as in `x (um) y (um)`.
        candidates += [re.findall(r"\S[^)\]]{0,99}[)\]]", text)] * text.rstrip().endswith(
            (")", "]")
        )
        # Names of several words that differ in one, as in `Sample X Sample Y` or `x um y um`.
        if (size := len(words := text.split()) // width) and len(words) == size * width:
            groups = [words[n : n + size] for n in range(0, len(words), size)]
            if sum(len(set(place)) > 1 for place in zip(*groups, strict=True)) == 1:
                candidates.append([" ".join(group) for group in groups])
        yield from (cells for cells in candidates if len(cells) == width)


def _split_at_gaps(line: str) -> list[str]:
    return re.split(r"\s{2,}|\t", line.strip())


def _mentions_x_first(line: str) -> bool:
    """Return whether a line mentions x before y. A table with no header is assumed to be (y, x)."""
    words = re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", line).lower())
    for row, column in _AXES:
        named = [bool(row.fullmatch(w)) for w in words if row.fullmatch(w) or column.fullmatch(w)]
        if any(named) and not named[0]:
            return True
    return "xy" in words


def _units(cells: Sequence[str], width: int) -> list[str | None] | None:
    """Return the columns' units if this row holds nothing but units, or else None."""
    units = [parse_unit(cell.strip("()[]")) or None for cell in cells]
    are_lengths = sum(unit in (*METRES, PIXELS) for unit in units) >= min(width, 2)
    is_short = all(len(unit) < 4 or unit in METRES for unit in units if unit)
    if not (are_lengths and is_short) or _numeric(cells):
        return None
    return (units + [None] * width)[:width]
