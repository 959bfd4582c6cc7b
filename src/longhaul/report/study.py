"""Gathers everything that a report shows from the store and the results."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from longhaul.report.comparison import named_settings
from longhaul.report.findings import FIGURES_A_TASK, Findings, figures_among, read_findings
from longhaul.report.lineage import Entry, Lineage, Source, behind
from longhaul.report.outline import LOCAL, Outline
from longhaul.report.privacy import Censor
from longhaul.report.timings import Timing, timing_of
from longhaul.store import libraries
from longhaul.store.folders import Store

OWN = "."
# The size budget for all the page's figures together.
FIGURE_BYTES = 16 * 2**20


@dataclass(frozen=True, eq=False)
class Result:
    """An experiment's results on its own dataset, or on an extra one."""

    experiment: str
    place: str
    settings: dict[str, Any]  # by dotted name
    findings: list[Findings]
    beside: list[Entry]  # its dataset's user-defined stages
    group: str | None  # as in `Experiment`

    @property
    def is_own(self) -> bool:
        return self.place == OWN

    @property
    def title(self) -> str:
        return self.experiment if self.is_own else f"{self.experiment} on {self.place}"

    @property
    def anchor(self) -> str:
        return f"result-{self.experiment}" + f".{self.place}" * (not self.is_own)

    @property
    def training(self) -> Findings | None:
        return next((each for each in self.findings if each.entry.stage == "train"), None)

    @cached_property
    def lineage(self) -> list[Entry]:
        return behind([*self.beside, *(each.entry for each in self.findings)])

    @property
    def sources(self) -> list[Source]:
        sources = (source for entry in self.lineage for source in entry.sources)
        return list({repr(source): source for source in sources}.values())

    @property
    def warnings(self) -> list[str]:
        return [warning for each in self.findings for warning in each.warnings]

    @property
    def other_libraries(self) -> list[str]:
        """Notes on ancestor tasks that ran with library versions other than the current ones."""
        tasks = defaultdict(list)
        for entry in self.lineage:
            for difference in libraries.differences(entry.run):
                tasks[difference].append(f"{entry.stage} {entry.name}")
        return [f"Made with {each}: {', '.join(names)}." for each, names in tasks.items()]

    @cached_property
    def metrics(self) -> dict[str, Any]:
        """All tasks' metrics. If two share a name, the later one gets its task's name appended."""
        found: dict[str, Any] = {}
        for each in self.findings:
            for name, value in (each.metrics | each.resolutions).items():
                task = each.entry.name.rpartition(".")[2]
                found[f"{name} ({task})" if name in found else name] = value
        return found


@dataclass(frozen=True)
class Study:
    results: list[Result]
    entries: list[Entry]  # each after its inputs
    timings: dict[Entry, Timing]
    left_out: list[str]

    @cached_property
    def everything(self) -> list[Entry]:
        return _with_checks(self.entries)

    @property
    def tasks(self) -> list[Entry]:
        return [entry for entry in self.everything if entry.stage != LOCAL]

    @property
    def finished(self) -> str:
        return max((str(entry.run.get("finished", "")) for entry in self.entries), default="")

    @cached_property
    def experiments(self) -> dict[str, list[Result]]:
        found = defaultdict(list)
        for result in self.results:
            found[result.experiment].append(result)
        return dict(found)

    @cached_property
    def users(self) -> dict[Entry, list[str]]:
        """The experiments that depend on each task."""
        found = defaultdict(list)
        for name, results in self.experiments.items():
            for entry in _with_checks(entry for result in results for entry in result.lineage):
                found[entry].append(name)
        return dict(found)

    @cached_property
    def distinct_timings(self) -> list[Timing]:
        """The timings, counting trainings that share their weights only once."""
        by_original = {(e.original or e).key: timing for e, timing in self.timings.items()}
        return list(by_original.values())

    def seconds(self, entries: list[Entry]) -> float | None:
        known = [self.timings[entry].seconds for entry in entries if entry in self.timings]
        return math.fsum(known) if known else None


def gather(
    outline: Outline, store: Store, state: Path, kept: dict[str, Any], *, with_figures: bool = True
) -> Study:
    """`kept` holds earlier reports' records by key. Records that are read now are added to it."""
    censor = Censor(task.token_env for task in outline.tasks.values() if task.token_env)
    outline = outline.censored(censor)
    lineage = Lineage(outline, store, state, kept, censor)
    ends = {key: lineage.entry(key) for key in outline.result_keys}
    outputs = {key: lineage.outputs(entry) for key, entry in ends.items()}
    for files in () if with_figures else outputs.values():
        for name in figures_among(files):
            del files[name]
    figures = {key: min(len(figures_among(each)), FIGURES_A_TASK) for key, each in outputs.items()}
    # Experiments may share a task, whose figures then appear once for each.
    shown = [
        key
        for each in outline.experiments.values()
        for keys in each.results.values()
        for key in keys
    ]
    allowance = FIGURE_BYTES // max(sum(figures[key] for key in shown), 1)
    findings = {key: read_findings(ends[key], outputs[key], allowance, censor) for key in ends}
    results = [
        Result(
            name,
            place,
            named_settings(experiment.settings, experiment.dataset_settings),
            [findings[key] for key in keys],
            [lineage.entry(key) for key in experiment.beside if place == OWN],
            experiment.group,
        )
        for name, experiment in outline.experiments.items()
        for place, keys in experiment.results.items()
    ]
    entries = behind(entry for result in results for entry in result.lineage)
    timings = {entry: timing_of(entry, findings.get(entry.key)) for entry in _with_checks(entries)}
    known = {entry: timing for entry, timing in timings.items() if timing}
    return Study(results, entries, known, outline.left_out)


def _with_checks(entries: Iterable[Entry]) -> list[Entry]:
    return list(dict.fromkeys(each for entry in entries for each in (entry, *entry.checks)))
