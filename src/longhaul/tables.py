"""Reads text and tables in the many forms that editors and spreadsheets save them in."""

import codecs
import csv
import io
import math
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, NamedTuple

from longhaul.errors import LonghaulError

if TYPE_CHECKING:
    from pandas import DataFrame

SPACES = " "
# A comma may also be part of a number, so it is tried last.
SEPARATORS = ("\t", ";", "|", ",")
LINES_BEFORE_HEADER, MAX_HEADER_CHARS = 100, 2**18
# In characters. A run-length-encoded mask of a whole slide takes a few million.
MAX_LINE_CHARS = 2**24
# Includes the cells that short rows lack.
MAX_CELLS = 50_000_000
UNICODE = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_INVISIBLE = re.compile("[\u200b\u200e\u200f\u2060\ufeff\x1a]")
# A unit in brackets stays with the name before it, as in "x (um)".
_WORD = re.compile(r'"[^"]*"|\S+(?:\s+[(\[][^)\]]{0,20}[)\]])?')
_LINE = re.compile(r"[^\n]+\n?|\n")
_PLAIN = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
# Ambiguous: 1,234 and 1.234 may each be a decimal fraction or over a thousand.
_UNCLEAR = re.compile(r"[-+]?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = re.compile(
    r"([-+]?[1-9][0-9]{0,2}([,.'’ \xa0\u202f])(?:[0-9]{3}\2){0,102}[0-9]{3})([.,]\d+)?"
)


def is_text(head: bytes) -> bool:
    """Return whether a file that starts with these bytes may be text."""
    has_bom = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE))
    return has_bom or not re.search(rb"[\x01-\x08]|\0\0", head)


def decoded(content: bytes, fallback: str = "cp1252") -> str:
    """Decode text, normalise its line endings, and remove invisible characters.

    `fallback` is the encoding to use if it is not Unicode. charset_normalizer does not get to
    choose that, because it reads a UTF-8 zero-width space as three Windows-1252 letters.
    """
    from charset_normalizer import from_bytes

    # Almost any bytes are valid Chinese in UTF-16. Real UTF-16 tables have zero bytes, in digits
    # and newlines.
    possible = UNICODE if 0 in content else ["utf_8"]
    found = from_bytes(content, threshold=0.5, cp_isolation=possible).best()
    text = content.decode(found.encoding if found else fallback, "replace")
    return _INVISIBLE.sub("", text).replace("\r\n", "\n").replace("\r", "\n")


def normalise_name(cell: str) -> str:
    """Normalise a column name: lower case, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", cell.casefold())


class Line(NamedTuple):
    number: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    where: str
    text: str
    separator: str
    header: Line  # its cells are empty if there is no header; rows start after its line

    @property
    def names(self) -> list[str]:
        return [normalise_name(cell) for cell in self.header.cells]

    def frame(self, hint: str = "Quote or remove them") -> "DataFrame":
        """Return the rows below the header as text, indexed by line number and column position."""
        import pandas as pd

        width, skip = len(self.header.cells), self.header.number
        _check_size(self.text, width * self.text.count("\n"), self.where)
        *above, body = f"{self.text}\n".split("\n", skip)
        mark = re.escape(self.separator)
        again = f"|{re.escape(above[-1])}" if any(self.names) else ""
        # A spreadsheet's errors, such as #DIV/0!, start as comments do.
        comment = r'[ \t"]*+(?!#N/A|#[A-Z/0]+[!?])[#%].*'
        # Drop comments, a pasted table's ruled lines, repeated headers and trailing empty cells.
        unwanted = rf"(?im)^(?:{comment}|[-=`+: {mark}]++{again})$|(?<!{mark}){mark}++$"
        # A dummy first row sets the number of columns, and takes the header's line.
        rows = f"{self.separator.join('0' * width)}\n{re.sub(unwanted, '', body)}"
        try:
            cells = pd.read_csv(
                io.BytesIO(rows.replace("\0", "\ufffd").encode(errors="replace")),
                sep=r"\s+" if self.separator == SPACES else self.separator,
                header=None,
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                low_memory=False,
            )
        except pd.errors.ParserError as error:
            if found := re.search(r"fields in line (\d+)", str(error)):
                at = self.at(skip + int(found[1]) - 1)
                raise LonghaulError(f"{at} has more cells than the header. {hint}.") from None
            at = self.at(skip + int(re.findall(r"\d+", f"1 {error}")[-1]))
            raise LonghaulError(f"{at} is not CSV (a quote is not closed). Correct it.") from None
        cells = cells.set_axis(cells.index + skip).map(str.strip).astype(object).iloc[1:]
        return cells[cells.to_numpy().astype(bool).any(axis=1)]

    def records(
        self, columns: Collection[str], hint: str = "Quote or remove them"
    ) -> Iterator[tuple[int, dict[str, str]]]:
        """Yield each row's line number, and its cells in those of `columns` that the table has.

        This is for tables that list files. Planning reads those, and must not import pandas.
        """
        names, width = self.names, len(self.header.cells)
        if duplicated := [name for name in columns if names.count(name) > 1]:
            raise LonghaulError(f"{self.where} has two columns {duplicated[0]}. Keep one.")
        positions = {name: names.index(name) for name in columns if name in names}
        _check_size("", width * self.text.count("\n"), self.where)
        for number, found in lines(self.text, self.separator, self.where, self.header.number):
            cells = found + [""] * (width - len(found))
            # A file name may also start with #.
            is_comment = "".join(cells).startswith("#") and (
                re.match(r"#(\s|#|$)", cells[0]) or sum(map(bool, cells)) < width
            )
            is_rule = re.fullmatch("[-=`]+", "".join(cells))
            if is_comment or is_rule or list(map(normalise_name, cells[:width])) == names:
                continue
            if any(cells[width:]):
                raise LonghaulError(f"{self.at(number)} has more cells than the header. {hint}.")
            yield number, {name: cells[position] for name, position in positions.items()}

    def at(self, line: int) -> str:
        return f"{self.where}, line {line},"


def find_table(
    text: str,
    where: str,
    is_header: Callable[[list[str]], bool],
    separators: Sequence[str] = SEPARATORS,
) -> Table | None:
    """Return the table below the first line that `is_header` accepts. A title may precede it."""
    for number, line in enumerate(islice(_LINE.finditer(text), LINES_BEFORE_HEADER), 1):
        if line.end() - line.start() > MAX_HEADER_CHARS:
            continue
        bare = line[0].lstrip("#% ")
        # Try separators that occur in the line first. A one-column table has none, but its cells
        # may.
        for separator in sorted(separators, key=lambda each: each not in bare):
            if is_header(cells := split(bare, separator)):
                return Table(where, text, separator, Line(number, cells))
    return None


def split(line: str, separator: str) -> list[str]:
    """Split one line into cells. Return no cells if it cannot be a table row."""
    if len(line) > MAX_LINE_CHARS:
        return []
    if separator == SPACES:
        return [word.strip('"') for word in _WORD.findall(line)]
    try:
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []
    return [cell.strip() for cell in cells]


def lines(text: str, separator: str, where: str, skip: int = 0) -> Iterator[Line]:
    """Yield the non-empty rows after the first `skip` lines."""
    _check_size(text, text.count(separator), where)
    text = f"{text}\n".split("\n", skip)[-1]
    if separator == SPACES:
        text = text.replace("\t", SPACES)
    elif '" ' in text:
        # csv rejects a space after a closing quote. Match whole cells, to keep the spaces inside
        # them.
        inner = f"[^{re.escape(separator)}\n]"
        text = re.sub(rf'(?<!{inner}) *+("(?:[^"]++|"")*+")(?: ++(?!{inner}))?', r"\1", text)
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
    # Line by line, since a StringIO would use four bytes per character.
    each = (line[0] for line in _LINE.finditer(text))
    reader = csv.reader(each, delimiter=separator, skipinitialspace=True, strict=True)
    # Number each row by its first line, which is where an unclosed quote would be.
    number = skip + 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield Line(number, cells)
            number = skip + reader.line_num + 1
    except csv.Error as error:
        raise LonghaulError(f"{where}, line {number}, is not CSV ({error}). Correct it.") from None


def _check_size(text: str, cells: int, where: str) -> None:
    if cells > MAX_CELLS:
        raise LonghaulError(
            f"{where} has more than {MAX_CELLS:,} cells. Remove the columns that are not needed, "
            "or split it."
        )
    if len(text) > MAX_LINE_CHARS and (long := re.search(f"(?m)^.{{{MAX_LINE_CHARS + 1}}}", text)):
        number = text.count("\n", 0, long.start()) + 1
        raise LonghaulError(
            f"{where}, line {number}, is longer than {MAX_LINE_CHARS:,} characters. Put each row "
            "on a line of its own."
        )


def has_decimal_commas(cells: Iterable[str]) -> bool:
    """Return whether some of these numbers clearly use a decimal comma, and none a point."""
    marks = {
        max(".,", key=cell.rfind)
        for cell in cells
        if ("," in cell or "." in cell) and not is_ambiguous(cell) and as_number(cell) is not None
    }
    return marks == {","}


def is_ambiguous(cell: str) -> bool:
    return bool(_UNCLEAR.fullmatch(cell.replace("−", "-")))


def as_number(cell: str) -> float | None:
    """Parse a finite number, or return None. A single point or comma is the decimal separator."""
    cell = cell.replace("−", "-")
    if cell.endswith(","):
        return None
    if not is_ambiguous(cell) and (grouped := _GROUPED.fullmatch(cell)):
        if (grouped[3] or "").startswith(grouped[2]):
            return None
        cell = grouped[1].replace(grouped[2], "") + (grouped[3] or "")
    # Fortran writes 1.5D-06.
    cell = cell.replace(",", ".").replace("D", "e")
    return float(cell) if _PLAIN.fullmatch(cell) and math.isfinite(float(cell)) else None


def read_number(cell: str, column: str, at: str, *, decimal_commas: bool) -> float:
    """Parse a number, or raise an error that starts with `at`, the file and line."""
    value = as_number(cell)
    if is_ambiguous(cell) and ("," in cell) != decimal_commas:
        raise LonghaulError(
            f"{at} has {cell!r} for {column}, which may be a fraction or over a thousand. Put a "
            "point before all decimals, and no separator of thousands."
        )
    if value is None:
        raise LonghaulError(
            f"{at} has {cell[:80]!r} for {column}. Give a number, or remove the line."
        )
    return value
