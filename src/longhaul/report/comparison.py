"""Chooses the columns for the table of experiments: settings that differ, and main metrics."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from longhaul.fetch.settings import ALGORITHMS
from longhaul.report.wording import is_number
from longhaul.schema import flattened

DATASET_PREFIX = "dataset."


@dataclass(frozen=True)
class Compared:
    """An experiment's settings, and its metrics on one dataset."""

    settings: dict[str, Any]  # by dotted name
    metrics: dict[str, Any]


def named_settings(own: dict[str, Any], of_the_dataset: dict[str, Any]) -> dict[str, Any]:
    """An experiment's and its dataset's settings, by their dotted names in the config."""
    theirs = {
        DATASET_PREFIX + name: value
        for name, value in flat_settings(of_the_dataset).items()
        if name.rpartition(".")[2] not in ALGORITHMS
    }
    return flat_settings(own) | theirs


def flat_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """By dotted name. A list of steps gives one entry for their names, and one per parameter."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        items = value if isinstance(value, list) else []
        if items and all(isinstance(item, dict) for item in items):
            kinds = [str(item.get("step", item.get("name", n))) for n, item in enumerate(items)]
            flat[name] = ", ".join(kinds)
            for n, (kind, item) in enumerate(zip(kinds, items, strict=True)):
                label = f"{kind}[{n}]" if kinds.count(kind) > 1 else kind
                naming = "step" if "step" in item else "name"
                rest = {key: each for key, each in item.items() if key != naming}
                flat |= {f"{name}.{label}.{k}": v for k, v in flat_settings(rest).items()}
        elif name == "command" and items:
            flat[name] = "\n".join(str(item).strip() for item in items)
        elif value != []:
            flat |= flattened(value, name)
    return flat


def differing_settings(rows: Sequence[Compared]) -> list[str]:
    """The settings that differ among rows with the same model or the same dataset.

    Rows that share neither would differ in nearly every setting.
    """
    by_model, by_dataset = _grouped(rows, "model.name", "run"), _grouped(rows, "dataset")
    first = ("model.name", "dataset", "run")

    def differs(name: str) -> bool:
        if any(_vary(row.settings.get(name) for row in group) for group in by_model):
            return True
        groups = [rows] if name in first else by_dataset
        return any(_vary(r.settings[name] for r in g if name in r.settings) for g in groups)

    names = dict.fromkeys(name for row in rows for name in row.settings)
    return sorted(
        filter(differs, names), key=lambda n: (n not in first, n.startswith(DATASET_PREFIX))
    )


def main_metrics(rows: Sequence[Compared]) -> list[str]:
    """Floats, then integers that differ. Nested ones count only if a row has no top-level float."""
    names: dict[str, None] = {}
    for row in rows:
        numbers = [name for name, value in row.metrics.items() if is_number(value)]
        plain = [name for name in numbers if "." not in name]
        scores = [name for name in plain if type(row.metrics[name]) is float]
        names |= dict.fromkeys(plain if scores else numbers)
    by_model = _grouped(rows, "model.name", "run")

    def differs(name: str) -> bool:
        return any(_vary(r.metrics[name] for r in g if name in r.metrics) for g in by_model)

    def is_score(name: str) -> bool:
        holders = [row.metrics for row in rows if name in row.metrics]
        has_no_other = any(float not in map(type, each.values()) for each in holders)
        return has_no_other or any(type(each[name]) is float for each in holders)

    kept = [name for name in names if is_score(name) or differs(name)]
    return sorted(kept, key=lambda name: (not is_score(name), not differs(name)))


def _grouped(rows: Sequence[Compared], *settings: str) -> list[Sequence[Compared]]:
    """Groups the rows by the value of the first of these settings that each has."""
    groups: dict[Any, list[Compared]] = defaultdict(list)
    for row in rows:
        groups[next(filter(None, map(row.settings.get, settings)), None)].append(row)
    return list(groups.values())


def _vary(values: Iterable[Any]) -> bool:
    return len({json.dumps(value, sort_keys=True) for value in values}) > 1
