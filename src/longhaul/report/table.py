"""The table of experiments, which both the report and `longhaul table` show."""

import csv
import io
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from longhaul.report import wording
from longhaul.report.comparison import Compared, differing_settings, main_metrics
from longhaul.report.findings import Findings
from longhaul.report.study import Result, Study
from longhaul.report.timings import spreadsheet_text, step_rate

SETTINGS, METRICS, RUN = "What differs", "Results", "Run"
# What a training ran with. Each is shown among the settings if experiments differ in it.
ENVIRONMENT = ("device", "ranks", "threads", "torch", "numpy")


@dataclass(frozen=True)
class Cell:
    text: str
    value: Any  # None if the row has none
    std: float | None = None  # of a mean

    @property
    def order(self) -> str | None:
        """The number to sort by. A command's parameters are text, even where they spell one."""
        with suppress(ValueError):
            number = float(self.value) if isinstance(self.value, str) else self.value
            return repr(number) if wording.is_number(number) else None
        return None


@dataclass(frozen=True)
class Column:
    section: str
    name: str
    cells: list[Cell]
    format: Callable[[Any], str]

    @property
    def is_numeric(self) -> bool:
        return all(cell.value is None or cell.order for cell in self.cells)


@dataclass(frozen=True)
class Row:
    title: str
    results: list[Result]  # several, if it is a mean


@dataclass(frozen=True)
class Table:
    rows: list[Row]
    columns: list[Column]

    def as_values(self) -> dict[str, list[Any]]:
        """Unrounded, by column name. A column of means is followed by `NAME std`."""
        values: dict[str, list[Any]] = {"experiment": [row.title for row in self.rows]}

        def add(name: str, column: list[Any]) -> None:
            while name in values:  # A user's metric may be called `time`, say.
                name += "_"
            values[name] = [wording.stated(v) if isinstance(v, list) else v for v in column]

        for column in self.columns:
            add(column.name, [cell.value for cell in column.cells])
            if any(cell.std is not None for cell in column.cells):
                add(f"{column.name} std", [cell.std for cell in column.cells])
        return values

    def as_csv(self) -> str:
        values, stream = self.as_values(), io.StringIO()
        lines = [list(values), *zip(*values.values(), strict=True)]
        writer = csv.writer(stream, lineterminator="\n")
        writer.writerows(map(spreadsheet_text, line) for line in lines)
        return stream.getvalue()

    def as_text(self) -> str:
        columns = [_aligned(["experiment", *(row.title for row in self.rows)], str.ljust)]
        for column in self.columns:
            texts = [column.name, *(cell.text for cell in column.cells)]
            columns.append(_aligned(texts, str.rjust if column.is_numeric else str.ljust))
        return "".join("  ".join(line).rstrip() + "\n" for line in zip(*columns, strict=True))


def table_of(study: Study) -> Table:
    """A row for each experiment, and for each further dataset that it was evaluated on."""
    results = study.results
    trainings = [study.experiments[result.experiment][0].training for result in results]
    rows = [
        Compared(result.settings | _environment(training), result.metrics)
        for result, training in zip(results, trainings, strict=True)
    ]
    facts = [training.entry.facts if training else {} for training in trainings]
    seconds = [study.seconds([each.entry for each in result.findings]) for result in results]
    rates = [round(rate, 1) if t and (rate := step_rate(t)) else None for t in trainings]
    to_target = [t.entry.run.get("time_to_target_s") if t else None for t in trainings]
    # The loss, and any metric that a training monitors.
    bests = dict.fromkeys(name for each in facts for name in each if name.startswith("best_val_"))
    of_the_run = [
        *(_column(RUN, n.replace("_", " ", 1), [each.get(n) for each in facts]) for n in bests),
        _column(RUN, "best epoch", [each.get("best_epoch") for each in facts]),
        _column(RUN, "epochs to target", [each.get("epochs_to_target") for each in facts]),
        _column(RUN, "time to target", to_target, wording.duration),
        _column(RUN, "time", seconds, wording.duration),
        _column(RUN, "samples/s", rates),
    ]
    columns = [
        _column(SETTINGS, name, [row.settings.get(name) for row in rows], wording.stated)
        for name in differing_settings(rows)
    ]
    columns += [
        _column(METRICS, name, [row.metrics.get(name) for row in rows], partial(metric_text, name))
        for name in main_metrics(rows)
    ]
    columns += [each for each in of_the_run if any(cell.value is not None for cell in each.cells)]
    return Table([Row(result.title, [result]) for result in results], columns)


def averaged(study: Study, table: Table) -> Table | None:
    """With one row for the runs that differ only in seed or fold. None if there are no such."""
    groups = defaultdict(list)
    for number, result in enumerate(study.results):
        # By the dataset's position, since each fold has its own copy, under another name.
        position = study.experiments[result.experiment].index(result)
        groups[result.group or result.experiment, bool(result.group), position].append(number)
    if len(groups) == len(table.rows):
        return None
    rows = []
    for (name, _, _), numbers in groups.items():
        results = [study.results[number] for number in numbers]
        places = ", ".join(dict.fromkeys(each.place for each in results if not each.is_own))
        rows.append(Row(f"{name} on {places}" if places else name, results))
    columns = []
    for column in table.columns:
        merge = _listed if column.section == SETTINGS else partial(_mean, column.format)
        cells = [merge([column.cells[n] for n in numbers]) for numbers in groups.values()]
        if column.section != SETTINGS or len({cell.text for cell in cells}) > 1:
            columns.append(replace(column, cells=cells))
    counts = _column(SETTINGS, "runs", [len(row.results) for row in rows])
    return Table(rows, [counts, *columns])


def metric_text(name: str, value: Any) -> str:
    is_length = name.endswith(("_resolution_m", "pixel_size_m")) and type(value) is float
    if is_length and wording.is_number(value):
        return wording.with_prefix(value, "m")
    return wording.measured(value)


def _column(
    section: str, name: str, values: Sequence[Any], format: Callable[[Any], str] = wording.measured
) -> Column:
    return Column(section, name, [Cell(format(value), value) for value in values], format)


def _listed(cells: Sequence[Cell]) -> Cell:
    texts = dict.fromkeys(cell.text for cell in cells)
    return cells[0] if len(texts) == 1 else Cell(", ".join(texts), ", ".join(texts))


def _mean(format: Callable[[Any], str], cells: Sequence[Cell]) -> Cell:
    """Empty unless every run has a finite value: a mean of those that went well would mislead."""
    values = [cell.value for cell in cells]
    if len(cells) == 1:
        return cells[0]
    if all(map(wording.is_number, values)):
        with suppress(OverflowError):
            mean, std = float(statistics.mean(values)), statistics.stdev(values)
            return Cell(f"{format(mean)} ± {format(std)}", mean, std)
    return Cell(wording.ABSENT, None)


def _environment(training: Findings | None) -> dict[str, Any]:
    run = training.entry.run if training else {}
    return {f"ran with {name}": run[name] for name in ENVIRONMENT if name in run}


def _aligned(texts: Sequence[str], pad: Callable[[str, int], str]) -> list[str]:
    """Line ends and a terminal's control characters are shown as escapes."""
    shown = ["".join(c if c.isprintable() else ascii(c)[1:-1] for c in text) for text in texts]
    width = max(map(len, shown))
    return [pad(text, width) for text in shown]
