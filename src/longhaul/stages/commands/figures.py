"""The figures that a stage has left, for its conditions to test."""

import csv
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from longhaul.config.placeholders import OF_INFERENCE, OF_TRAINING

METRICS, HISTORY = OF_INFERENCE["metrics"], OF_TRAINING["history"]


class Unreadable(Exception):
    """Its message is what a condition has seen."""


def figures_in(folder: Path, facts: dict[str, Any]) -> dict[str, Any]:
    """The receipt's facts, under the history's last row, under metrics.json."""
    figures = dict(facts)
    for name in (HISTORY, METRICS):
        if (folder / name).is_file():
            figures |= read_figures(folder / name)
    return figures


def read_figures(path: Path) -> dict[str, Any]:
    """A JSON object, or the last row of a table."""
    if path.suffix.lower() in (".csv", ".tsv"):
        return {name: column[-1] for name, column in read_columns(path).items() if column}
    try:
        figures = json.loads(path.read_bytes())
    except OSError as error:
        raise Unreadable(f"{path.name} cannot be read ({error.strerror})") from None
    except ValueError as error:
        raise Unreadable(f"{path.name} is not JSON ({error})") from None
    if not isinstance(figures, dict):
        raise Unreadable(f"{path.name} holds no names and values")
    return figures


def read_columns(path: Path) -> dict[str, list[Any]]:
    try:
        lines = [line for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        separator = max(",;\t", key=lines[0].count) if lines else ","
        header, *rows = list(csv.reader(lines, delimiter=separator)) or [[]]
    except OSError as error:
        raise Unreadable(f"{path.name} cannot be read ({error.strerror})") from None
    except (ValueError, csv.Error) as error:
        raise Unreadable(f"{path.name} is not a table in UTF-8 ({error})") from None
    rows = [row + [""] * (len(header) - len(row)) for row in rows if any(map(str.strip, row))]
    return {name.strip(): [_cell(row[n]) for row in rows] for n, name in enumerate(header)}


def _cell(text: str) -> Any:
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text.strip()
