"""One self-contained page with every experiment's results."""

import base64
import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from longhaul import __version__
from longhaul.report import charts, graph, wording
from longhaul.report.charts import Chart, Series, line_chart
from longhaul.report.comparison import (
    MOST_COLUMNS,
    Candidate,
    differing_settings,
    flat_settings,
    leading_metrics,
)
from longhaul.report.findings import Findings
from longhaul.report.frc import RingCorrelation
from longhaul.report.lineage import Entry
from longhaul.report.study import Result, Study
from longhaul.report.timings import allocation_starts, attempts_of, step_rate, totals_by_stage

TEMPLATES = Path(__file__).with_name("templates")
COLOURS = 6
# Of a run, what is set beside the settings where experiments differ in it.
OF_THE_RUN = ("device", "ranks", "threads", "torch", "numpy")


@dataclass(frozen=True)
class Cell:
    text: str
    value: Any  # what it sorts by; None goes last

    @property
    def order(self) -> str | None:
        """The number that it is or spells: a command's parameters are all text."""
        with suppress(ValueError):
            number = float(self.value) if isinstance(self.value, str) else self.value
            return repr(number) if wording.is_number(number) else None
        return None


@dataclass(frozen=True)
class Column:
    name: str
    cells: list[Cell]

    @property
    def is_numeric(self) -> bool:
        return all(cell.value is None or cell.order for cell in self.cells)


def render(study: Study, timings_csv: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    helpers = (attempts_of, loss_chart, metric_text, ring_chart, task_values)
    environment.globals |= {helper.__name__: helper for helper in helpers}
    environment.globals |= {"say": wording, "frame": charts, "grid": graph, "study": study}
    script, style = ((TEMPLATES / name).read_text("utf-8") for name in ("page.js", "page.css"))
    groups = column_groups(study)
    return environment.get_template("page.html").render(
        version=__version__,
        script=Markup(script),
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup(style),
        groups={title: columns[:MOST_COLUMNS] for title, columns in groups.items() if columns},
        columns_left_out=sum(len(columns[MOST_COLUMNS:]) for columns in groups.values()),
        overviews=overviews(study.results),
        graph=graph.lay_out(study.entries),
        totals=totals_by_stage(study.distinct_timings),
        timings_base64=base64.b64encode(timings_csv.encode(errors="replace")).decode(),
    )


def column_groups(study: Study) -> dict[str, list[Column]]:
    results = study.results
    # A row for a further dataset has its experiment's training.
    trainings = [study.experiments[result.experiment][0].training for result in results]
    rows = [
        Candidate(result.settings | _of_the_run(training), result.metrics)
        for result, training in zip(results, trainings, strict=True)
    ]

    def column(name: str, values: Sequence[Any], text: Any) -> Column:
        return Column(name, [Cell(text(value), value) for value in values])

    facts = [training.entry.facts if training else {} for training in trainings]
    course = [
        column("best val_loss", [each.get("best_val_loss") for each in facts], wording.measured),
        column("best epoch", [each.get("best_epoch") for each in facts], wording.measured),
        column(
            "time",
            [study.seconds([each.entry for each in result.findings]) for result in results],
            wording.duration,
        ),
        column(
            "samples/s",
            [round(rate, 1) if t and (rate := step_rate(t)) else None for t in trainings],
            wording.measured,
        ),
    ]
    return {
        "What differs": [
            column(name, [row.settings.get(name) for row in rows], wording.stated)
            for name in differing_settings(rows)
        ],
        "Results": [
            column(
                name, [row.metrics.get(name) for row in rows], lambda v, n=name: metric_text(n, v)
            )
            for name in leading_metrics(rows)
        ],
        "Run": [each for each in course if any(cell.value is not None for cell in each.cells)],
    }


def metric_text(name: str, value: Any) -> str:
    is_length = name.endswith(("_resolution_m", "pixel_size_m")) and type(value) is float
    if is_length and wording.is_number(value):
        return wording.with_prefix(value, "m")
    return wording.measured(value)


def loss_chart(findings: Findings) -> Chart | None:
    series = [
        Series(name, findings.history["epoch"], values, f"c{number % COLOURS}")
        for number, (name, values) in enumerate(findings.losses.items())
    ]
    starts = allocation_starts(findings) if series else []
    return line_chart(series, "epoch", "loss", [(epoch, str(number)) for epoch, number in starts])


def ring_chart(rings: RingCorrelation) -> Chart | None:
    frequencies, period = rings.frequencies.tolist(), rings.resolution_px
    series = [
        Series("correlation", frequencies, rings.correlations.tolist(), "c0"),
        Series("half-bit threshold", frequencies, rings.thresholds.tolist(), "limit"),
    ]
    marks = [(1 / period, f"{period:.3g} px")] if period and period > 2 else []
    y_range = (min(math.floor(5 * rings.correlations.min()) / 5, 0), 1)
    return line_chart(series, "spatial frequency (cycles per pixel)", "FRC", marks, y_range)


def overviews(results: Sequence[Result]) -> list[tuple[str, int, Chart | None]]:
    """Losses that can be compared, in one chart: its title, their number and itself."""
    kin: dict[tuple[str, str], list[tuple[float, str, Findings]]] = defaultdict(list)
    for result in results:
        for each in (each for each in result.findings if each.losses):
            loss = "val_loss" if "val_loss" in each.losses else next(iter(each.losses))
            lowest = min(filter(math.isfinite, each.losses[loss]))
            maker = result.settings.get("model.name") if each is result.training else None
            kin[maker or each.entry.kind, loss] += [(lowest, result.title, each)]
    found = []
    for (maker, loss), curves in kin.items():
        series = [
            Series(
                f"{name} ({wording.measured(lowest)})" if n < COLOURS else "",
                each.history["epoch"],
                each.losses[loss],
                f"c{n}" if n < COLOURS else "faint",
            )
            for n, (lowest, name, each) in enumerate(sorted(curves, key=lambda each: each[0]))
        ]
        if len(series) > 1:
            found.append((f"{maker}: {loss}", len(series), line_chart(series, "epoch", loss)))
    return found


def task_values(entry: Entry) -> dict[str, dict[str, Any]]:
    told = ("allocations", "epoch_times", "started", "finished", "seconds", "attempt")
    run = {name: value for name, value in entry.run.items() if name not in told}
    facts = {name: value for name, value in entry.facts.items() if name != "provenance"}
    groups = {"Settings": entry.settings, "Found": facts, "Ran with": run}
    return {
        title: {name: value for name, value in flat_settings(values).items() if value is not None}
        for title, values in groups.items()
    }


def _of_the_run(training: Findings | None) -> dict[str, Any]:
    run = training.entry.run if training else {}
    return {f"ran with {name}": run[name] for name in OF_THE_RUN if name in run}
