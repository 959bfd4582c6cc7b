"""Planning the report: its outline, and whether the one in results/ still holds."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from longhaul.plan.experiments import OWN, ExperimentTasks
from longhaul.plan.jobs import Jobs
from longhaul.plan.task import LocalFile, Task
from longhaul.report.ledger import PAGE, Ledger, edition
from longhaul.report.outline import LOCAL, Experiment, Outline, Planned
from longhaul.report.privacy import shown_address
from longhaul.schema import checksum, decisive
from longhaul.store.folders import Store


def plan_report(
    outline: Outline, folder: Path, store: Store, jobs: Jobs, after: Sequence[str]
) -> str:
    """The file to ask Snakemake for. `after` are those that the experiments' results come by."""
    is_settled = not any(file.endswith(".done") for file in after)
    if is_settled and Ledger(folder).holds(edition(outline, store)):
        return str(folder / PAGE)
    options = {"folder": str(folder), "outline": asdict(outline)}
    return jobs.errand("report", "page", f"write {folder / PAGE}", options, after)


def outline_of(experiments: Mapping[str, ExperimentTasks]) -> Outline:
    tasks: dict[str, Planned] = {}
    listed = {}
    for name, each in experiments.items():
        results = {place: [each.infer(place)] for place in each.places}
        results[OWN].insert(0, each.train)
        settings = decisive(each.settings)
        if start := each.settings.train.init_from:
            settings["train"]["init_from"] = Path(start).name
        listed[name] = Experiment(
            settings,
            decisive(each.datasets[each.settings.dataset].settings),
            {place: [_entered(task, tasks) for task in own] for place, own in results.items()},
        )
    return Outline(tasks, listed)


def _entered(source: Task | LocalFile, tasks: dict[str, Planned]) -> str:
    """Enter it, and all before it. Returns its key. No password, query or folder is named."""
    if isinstance(source, LocalFile):
        files = {"files": len(source.listing.files)} if source.listing else {}
        known = ({"sha256": source.sha256} if source.sha256 else {}) | files
        name = source.path.name.encode(errors="replace").decode()
        tasks[key := checksum([name, source.identity])] = Planned(LOCAL, name, known)
        return key
    if source.key not in tasks:
        given = source.options.get("source", {}) if source.stage == "download" else {}
        tasks[source.key] = Planned(
            source.stage,
            source.name,
            source.settings | source.layout,
            {role: _entered(earlier, tasks) for role, earlier in source.inputs.items()},
            [shown_address(url) for url in given.get("url") or ()],
            given.get("token_env"),
            source.shown_in and list(map(str, source.shown_in)),
        )
    return source.key
