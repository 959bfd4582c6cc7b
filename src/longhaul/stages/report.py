"""Writing the report. This job is no task: it tells of the store, and adds nothing to it."""

from pathlib import Path

from longhaul.report.events import event_log
from longhaul.report.ledger import EVENTS, PAGE, TIMINGS, Ledger, edition
from longhaul.report.outline import Outline
from longhaul.report.page import render
from longhaul.report.study import gather
from longhaul.report.timings import as_csv
from longhaul.store.description import Description
from longhaul.store.folders import Store
from longhaul.store.results import changing


def write_report(description: Description) -> None:
    folder, state = Path(description.options["folder"]), Path(description.state)
    outline = Outline.of(description.options["outline"])
    with changing(folder, state) as lease:
        store, ledger = Store(Path(description.store)), Ledger(folder)
        made_from = edition(outline, store)
        study = gather(outline, store, state, ledger.records)
        timings = as_csv(study.tasks, study.timings, study.users)
        files = {PAGE: render(study, timings), TIMINGS: timings}
        for name, results in study.experiments.items():
            findings = [each for result in results for each in result.findings]
            tasks = [task for task in study.tasks if name in study.users[task]]
            files[f"{EVENTS}/{name}.log"] = event_log(name, findings, tasks)
        ledger.publish(made_from, files, lease.check)
