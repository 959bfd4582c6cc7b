"""Reads the metrics that a stage wrote, for its success conditions."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from longhaul import tables
from longhaul.config.placeholders import OF_INFERENCE, OF_TRAINING
from longhaul.errors import LonghaulError
from longhaul.report.reading import Unreadable as Unreadable
from longhaul.report.reading import check_value_count, read_json_object, read_limited

METRICS, HISTORY = OF_INFERENCE["metrics"], OF_TRAINING["history"]


def metrics_in(folder: Path, facts: dict[str, Any]) -> dict[str, Any]:
    """Merges the receipt's facts, the history's last row and metrics.json. Later ones win."""
    metrics = dict(facts)
    for name in (HISTORY, METRICS):
        if (folder / name).is_file():
            metrics |= read_metrics(folder / name)
    return metrics


def read_metrics(path: Path) -> dict[str, Any]:
    """Reads a JSON object, or the last row of a CSV or TSV file."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return {name: column[-1] for name, column in read_columns(path).items() if column}
    return read_json_object(path)


def read_columns(path: Path) -> dict[str, list[Any]]:
    """Reads a table by column.

    The header is the row above the first numbers, so a title or comments may precede it.
    """
    try:
        text = tables.decoded(read_limited(path))
        last = text.strip().rpartition("\n")[2]
        separator = next((each for each in tables.SEPARATORS if each in last), ",")
        check_value_count(path, text.count("\n") + text.count(separator))
        found = [line.cells for line in tables.lines(text, separator, path.name)]
    except LonghaulError as error:
        raise Unreadable(str(error).removesuffix(".")) from None
    table = [cells for cells in found if not cells[0].startswith("#")] or [[]]
    # Short rows are padded, which can multiply the size.
    check_value_count(path, len(table) * max(map(len, table)))
    rows = [[_cell(cell, separator) for cell in row] for row in table]
    numeric = (n for n, row in enumerate(rows) if n and not all(isinstance(c, str) for c in row))
    first = next(numeric, 1)
    return {
        name: [row[n] if n < len(row) else "" for row in rows[first:]]
        for n, name in enumerate(table[first - 1])
        if name
    }


def _cell(text: str, separator: str) -> Any:
    """Parses a number, with a decimal comma if the separator is a semicolon.

    A value such as 1,000.5 stays text, and so fails any bound.
    """
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text.replace(",", ".") if separator == ";" else text)
    return text
