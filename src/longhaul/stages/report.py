"""Writes the report. This job is not a task: it reads the store and adds nothing to it."""

from pathlib import Path

from longhaul.report.events import event_log
from longhaul.report.manifest import EVENTS, PAGE, TIMINGS, ReportManifest, report_digest
from longhaul.report.outline import Outline
from longhaul.report.page import render
from longhaul.report.study import gather
from longhaul.report.timings import as_csv
from longhaul.store.description import Description
from longhaul.store.folders import Store
from longhaul.store.results import results_lease


def write_report(description: Description) -> None:
    folder, state = Path(description.options["folder"]), Path(description.state)
    outline = Outline.of(description.options["outline"])
    with results_lease(folder, state) as lease:
        store, manifest = Store(Path(description.store)), ReportManifest(folder)
        made_from = report_digest(outline, store)
        study = gather(outline, store, state, manifest.records)
        timings = as_csv(study.tasks, study.timings, study.users)
        files = {PAGE: render(study, timings), TIMINGS: timings}
        for name, results in study.experiments.items():
            findings = [each for result in results for each in result.findings]
            tasks = [task for task in study.tasks if name in study.users[task]]
            files[f"{EVENTS}/{name}.log"] = event_log(name, findings, tasks)
        manifest.publish(made_from, files, lease.check)
