"""Planning the report: its outline, and whether the one in results/ still holds."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

from longhaul.config.dataset import DatasetSettings
from longhaul.config.points import is_spelled_out
from longhaul.config.settings import AnyExperiment, Config, ExperimentSettings
from longhaul.errors import LonghaulError
from longhaul.fetch.git import Repository
from longhaul.plan.datasets import DatasetTasks
from longhaul.plan.experiments import OWN, ExperimentTasks
from longhaul.plan.jobs import Jobs, is_ticket
from longhaul.plan.runs import GIT, RunList
from longhaul.plan.task import LocalFile, Task
from longhaul.report.ledger import PAGE, Ledger, edition
from longhaul.report.outline import LOCAL, Experiment, Outline, Planned
from longhaul.report.privacy import shown_address
from longhaul.schema import checksum, decisive
from longhaul.store.folders import Store
from longhaul.store.redaction import redacted
from longhaul.store.results import changing


class ReportPlan:
    def __init__(
        self,
        config: Config,
        store: Store,
        state: Path,
        datasets: Mapping[str, DatasetTasks],
        experiments: Mapping[str, ExperimentTasks],
        runs: Mapping[str, RunList],
    ) -> None:
        self._config, self._store, self._folder = config, store, Path(config.results).expanduser()
        self._datasets, self._experiments, self._runs = datasets, experiments, runs
        self._state, self._is_expected = state, False

    def expect(self) -> None:
        self._is_expected = True

    def withdraw(self) -> None:
        """If the report was asked for, and the one that is there tells of other results."""
        if not (self._is_expected and (self._folder / PAGE).exists()):
            return
        with changing(self._folder, self._state, aloud=True) as lease:
            ledger, current = Ledger(self._folder), None
            with suppress(LonghaulError):
                current = edition(self._outline(), Store(self._store.root))
            ledger.withdraw_unless(current, lease.check)

    def page(self, jobs: Jobs, after: Sequence[str]) -> str:
        """The file to ask Snakemake for. `after` are those that the results come by."""
        path, is_settled = self._folder / PAGE, not any(map(is_ticket, after))
        outline = self._outline() if is_settled or not jobs.is_dry_run else Outline({}, {})
        if is_settled and self._ledger.holds(edition(outline, self._store)):
            return str(path)
        options = {"folder": str(self._folder), "outline": outline}
        return jobs.errand("report", "page", f"write {path}", options, after)

    def page_without(self, jobs: Jobs, left_out: Sequence[str]) -> str:
        """The ticket of a job that can run at once."""
        outline = asdict(self._outline(left_out)) | {"left_out": left_out}
        options = {"folder": str(self._folder), "outline": outline}
        return jobs.errand("report", "partial", f"write {self._folder / PAGE}", options, ())

    def stages_beside(self, experiment: str) -> list[Task]:
        """Those of its dataset's own stages that have to be asked for apart from its results.

        One that a result is made from comes with that. One that a report has told of is not made
        again after a purge, which might take a download too.
        """
        if not (stages := self._stages_of_the_dataset(experiment)):
            return []
        behind: dict[str, Planned] = {}
        for task in (task for place in self._results(experiment).values() for task in place):
            _enter(task, behind, {})
        return [
            task
            for task in stages
            if self._store.folder(task.stage, task.name, task.key).finished()
            or not (task.key in behind or task.key in self._ledger.records)
        ]

    @cached_property
    def _ledger(self) -> Ledger:
        return Ledger(self._folder)

    def _results(self, name: str) -> dict[str, list[Task]]:
        """By place."""
        results: dict[str, list[Task]] = {OWN: []}
        if tasks := self._experiments.get(name):
            results |= {place: [tasks.infer(place)] for place in tasks.places}
            results[OWN].insert(0, tasks.train)
        results[OWN] += self._runs[name].tasks.values() if name in self._runs else ()
        return results

    def _stages_of_the_dataset(self, experiment: str) -> list[Task]:
        names = self._config.experiments[experiment].datasets
        return [task for name in names for task in self._datasets[name].runs.values()]

    def _outline(self, left_out: Collection[str] = ()) -> Outline:
        tasks, keys = dict[str, Planned](), dict[Task, str]()

        def entered(several: Iterable[Task]) -> list[str]:
            return [_enter(task, tasks, keys) for task in several]

        @cache
        def of_dataset(name: str) -> dict[str, Any]:
            return _as_stated(self._datasets[name].settings)

        experiments = {
            name: Experiment(
                _as_stated(settings),
                of_dataset(settings.datasets[0]) if settings.datasets else {},
                {place: entered(own) for place, own in self._results(name).items()},
                entered(self._stages_of_the_dataset(name)),
            )
            for name, settings in self._config.experiments.items()
            if name not in left_out
        }
        return Outline(tasks, experiments).with_settings(partial(redacted, public=self._public))

    @cached_property
    def _public(self) -> set[str]:
        """A sweep's short values are in its points' names already."""
        points = (each.matrix for each in self._config.experiments.values() if each.matrix)
        swept = (pair for point in points for pair in point.values.items() if is_spelled_out(*pair))
        return {
            *self._config.public,
            *(f"{key.rpartition('.')[2]}={value}" for key, value in swept),
        }


def _as_stated(settings: AnyExperiment | DatasetSettings) -> dict[str, Any]:
    """What decides the result: with the names of what counts by its content."""
    stated: dict[str, Any] = decisive(settings)
    stated.pop("success", None)
    if isinstance(settings, ExperimentSettings):
        stated["dataset"] = ", ".join(settings.datasets)
    if isinstance(settings, ExperimentSettings) and settings.train.init_from:
        stated["train"]["init_from"] = Path(settings.train.init_from).name
    for stage, own in zip(settings.run, stated["run"], strict=True):
        own |= {"name": stage.name, "code": [Path(file).name for file in stage.code] or None}
        own |= {GIT: decisive(stage.git) | {"url": _address(stage.git)}} if stage.git else {}
        own.pop("success", None)
    return dict(decisive(stated))


def _enter(source: Task | LocalFile, tasks: dict[str, Planned], keys: dict[Task, str]) -> str:
    """Enter it in `tasks`, with its conditions and all before it, and return its key.

    `keys` are those done: tasks of one key may still differ in their conditions.
    """
    if isinstance(source, LocalFile):
        files = {"files": len(source.listing.files)} if source.listing else {}
        known = ({"sha256": source.sha256} if source.sha256 else {}) | files
        name = source.path.name.encode(errors="replace").decode()
        linked = {
            f"link {number}": _enter(LocalFile(sha256, Path(path), sha256), tasks, keys)
            for number, (path, sha256) in enumerate(source.linked.items(), 1)
        }
        key = checksum([name, source.identity])
        tasks.setdefault(key, Planned(LOCAL, name, known, linked))
    elif source in keys:
        return keys[source]
    else:
        inputs = {role: _enter(earlier, tasks, keys) for role, earlier in source.inputs.items()}
        keys[source] = key = source.key
        tasks.setdefault(key, _planned(source, inputs))
    if (gate := source.gate) and gate.key not in tasks[key].checks:
        tasks[gate.key] = _planned(gate, {})
        tasks[key].checks.append(gate.key)
    return key


def _planned(task: Task, inputs: dict[str, str]) -> Planned:
    """No password, query or folder is named."""
    options = task.options if task.stage == "download" else {}
    source = options.get("source", {})
    urls = [shown_address(url) for url in source.get("url") or ()]
    urls += [_address(Repository.model_validate(options[GIT]))] if GIT in options else []
    code = {name: sha256 for each in task.code for name, sha256 in each.sha256s.items()}
    settings = task.settings | task.layout
    return Planned(task.stage, task.name, settings, inputs, urls, source.get("token_env"), code)


def _address(repository: Repository) -> str:
    return shown_address(repository.folder.as_uri() if repository.folder else repository.url)
