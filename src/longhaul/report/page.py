"""Renders the report: one self-contained HTML page with every experiment's results."""

import base64
import hashlib
import math
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup

from longhaul import __version__
from longhaul.report import charts, graph, wording
from longhaul.report.charts import Chart, Series, line_chart
from longhaul.report.comparison import (
    flat_settings,
)
from longhaul.report.findings import Findings
from longhaul.report.frc import RingCorrelation
from longhaul.report.lineage import Entry
from longhaul.report.study import Result, Study
from longhaul.report.table import Column, Table, averaged, metric_text, table_of
from longhaul.report.timings import allocation_starts, attempts_of, totals_by_stage

TEMPLATES = Path(__file__).with_name("templates")
COLOURS = 6
# In each section of the table.
MAX_COLUMNS = 24


def render(study: Study, timings_csv: str) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
    )
    helpers = (attempts_of, loss_chart, metric_text, ring_chart, sections, task_values)
    environment.globals |= {helper.__name__: helper for helper in helpers}
    environment.globals |= {"say": wording, "frame": charts, "grid": graph, "study": study}
    script, style = ((TEMPLATES / name).read_text("utf-8") for name in ("page.js", "page.css"))
    table = table_of(study)
    return environment.get_template("page.html").render(
        version=__version__,
        script=Markup(script),
        script_sha256=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        style=Markup(style),
        table=table,
        means=averaged(study, table),
        overviews=overviews(study.results),
        graph=graph.lay_out(study.entries),
        totals=totals_by_stage(study.distinct_timings),
        timings_base64=base64.b64encode(timings_csv.encode(errors="replace")).decode(),
    )


def sections(table: Table) -> dict[str, list[Column]]:
    """The columns that fit on the page, under their headings."""
    found = defaultdict(list)
    for column in table.columns:
        found[column.section].append(column)
    return {title: columns[:MAX_COLUMNS] for title, columns in found.items()}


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
    """Groups comparable loss curves. Returns a (title, number of curves, chart) for each group."""
    groups: dict[tuple[str, str], list[tuple[float, str, Findings]]] = defaultdict(list)
    for result in results:
        for each in (each for each in result.findings if each.losses):
            loss = "val_loss" if "val_loss" in each.losses else next(iter(each.losses))
            lowest = min(filter(math.isfinite, each.losses[loss]))
            model = result.settings.get("model.name") if each is result.training else None
            groups[model or each.entry.kind, loss] += [(lowest, result.title, each)]
    found = []
    for (model, loss), curves in groups.items():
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
            found.append((f"{model}: {loss}", len(series), line_chart(series, "epoch", loss)))
    return found


def task_values(entry: Entry) -> dict[str, dict[str, Any]]:
    shown_elsewhere = ("allocations", "epoch_times", "started", "finished", "seconds", "attempt")
    run = {name: value for name, value in entry.run.items() if name not in shown_elsewhere}
    facts = {name: value for name, value in entry.facts.items() if name != "provenance"}
    groups = {"Settings": entry.settings, "Found": facts, "Ran with": run}
    return {
        title: {name: value for name, value in flat_settings(values).items() if value is not None}
        for title, values in groups.items()
    }
