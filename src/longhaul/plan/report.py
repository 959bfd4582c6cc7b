"""Plans the report: builds its outline, and checks whether the one in results/ is current."""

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
from longhaul.plan.jobs import Jobs, with_checks
from longhaul.plan.runs import GIT, RunList
from longhaul.plan.task import LocalFile, Task
from longhaul.report.manifest import PAGE, ReportManifest, report_digest
from longhaul.report.outline import LOCAL, Experiment, Outline, Planned
from longhaul.report.privacy import shown_address
from longhaul.schema import checksum, key_settings
from longhaul.store.description import REPORT, Description
from longhaul.store.folders import Store
from longhaul.store.redaction import redacted
from longhaul.store.results import results_lease

# An experiment's tasks, by the dataset that they are evaluated on.
Results = dict[str, list[Task]]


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
        """If the report was requested, remove an existing one that describes other results."""
        if not (self._is_expected and (self._folder / PAGE).exists()):
            return
        with results_lease(self._folder, self._state, print_waiting=True) as lease:
            manifest, current = ReportManifest(self._folder), None
            with suppress(LonghaulError):
                current = report_digest(self._outline(), Store(self._store.root))
            manifest.withdraw_unless(current, lease.check)

    def page(self, jobs: Jobs, after: Sequence[str]) -> str:
        """Plan the job that writes the report, to run after the jobs of the outputs in `after`."""
        invocation = jobs.invocation
        is_settled = invocation.pending.isdisjoint(after)
        outline = self._outline() if is_settled or not invocation.is_dry_run else Outline({}, {})
        is_current = is_settled and self._manifest.holds(report_digest(outline, self._store))
        return invocation.add(
            self._job(jobs, "page", outline, after), "page", pending=not is_current
        )

    def page_without(self, jobs: Jobs, left_out: Sequence[str]) -> str:
        """Plan a partial report, without the experiments in `left_out`. It waits for no job."""
        outline = asdict(self._outline(left_out)) | {"left_out": left_out}
        return jobs.invocation.add(self._job(jobs, "partial", outline, ()), "partial")

    def _job(self, jobs: Jobs, name: str, outline: object, after: Sequence[str]) -> Description:
        return jobs.describe(
            REPORT,
            name,
            options={"folder": str(self._folder), "outline": outline},
            message=f"{REPORT} {name}: write {self._folder / PAGE}",
            output=f"{jobs.invocation.receipts}/{REPORT}/{name}.done",
            needs=with_checks({}, after),
        )

    def dataset_stages_to_request(self, experiment: str) -> list[Task]:
        """The `run` stages of the experiment's datasets that must be requested for the report.

        A stage upstream of a result runs along with that result. A stage that an earlier report
        recorded is not rerun after a purge, since that might need a download too.
        """
        if not (stages := self._stages_of_the_dataset(experiment)):
            return []
        upstream: dict[str, Planned] = {}
        for task in (task for place in self._results(experiment).values() for task in place):
            _add_to_outline(task, upstream, {})
        return [
            task
            for task in stages
            if self._store.folder(task.stage, task.name, task.key).finished()
            or not (task.key in upstream or task.key in self._manifest.records)
        ]

    def results_among(self, needed: Collection[tuple[str, str]]) -> dict[str, Results]:
        """Each experiment's results, limited to the tasks whose (name, key) is in `needed`."""
        found, names = {}, {name.partition(".")[0] for name, _ in needed}
        for name in filter(names.__contains__, self._config.experiments):
            places = {
                place: [task for task in tasks if (task.name, task.key) in needed]
                for place, tasks in self._results(name).items()
            }
            if places[OWN]:
                found[name] = {place: tasks for place, tasks in places.items() if tasks}
        return found

    @property
    def earlier_records(self) -> dict[str, Any]:
        """What the last report kept of each task's receipt, by key."""
        return dict(self._manifest.records)

    @cached_property
    def _manifest(self) -> ReportManifest:
        return ReportManifest(self._folder)

    def _results(self, name: str) -> Results:
        results: Results = {OWN: []}
        if tasks := self._experiments.get(name):
            results |= {place: [tasks.infer(place)] for place in tasks.places}
            results[OWN].insert(0, tasks.train)
        results[OWN] += self._runs[name].tasks.values() if name in self._runs else ()
        return results

    def _stages_of_the_dataset(self, experiment: str) -> list[Task]:
        names = self._config.experiments[experiment].datasets
        return [task for name in names for task in self._datasets[name].runs.values()]

    def _outline(self, left_out: Collection[str] = ()) -> Outline:
        names = (name for name in self._config.experiments if name not in left_out)
        return self.outline_of({name: self._results(name) for name in names})

    def outline_of(self, results: Mapping[str, Results]) -> Outline:
        tasks, keys = dict[str, Planned](), dict[Task, str]()

        def add_all(several: Iterable[Task]) -> list[str]:
            return [_add_to_outline(task, tasks, keys) for task in several]

        @cache
        def dataset_settings(name: str) -> dict[str, Any]:
            return _settings_to_report(self._datasets[name].settings)

        experiments = {
            name: Experiment(
                _settings_to_report(settings),
                dataset_settings(settings.datasets[0]) if settings.datasets else {},
                {place: add_all(own) for place, own in results[name].items()},
                add_all(self._stages_of_the_dataset(name)),
                settings.matrix.group if settings.matrix else None,
            )
            for name, settings in self._config.experiments.items()
            if name in results
        }
        return Outline(tasks, experiments).with_settings(partial(redacted, public=self._public))

    @cached_property
    def _public(self) -> set[str]:
        """What not to redact. That includes a sweep's short values, which experiment names show."""
        points = (each.matrix for each in self._config.experiments.values() if each.matrix)
        swept = (pair for point in points for pair in point.values.items() if is_spelled_out(*pair))
        return {
            *self._config.public,
            *(f"{key.rpartition('.')[2]}={value}" for key, value in swept),
        }


def _settings_to_report(settings: AnyExperiment | DatasetSettings) -> dict[str, Any]:
    """The settings that enter keys, plus the names of files that are keyed by their content."""
    reported: dict[str, Any] = key_settings(settings)
    reported.pop("success", None)
    if isinstance(settings, ExperimentSettings):
        reported["dataset"] = ", ".join(settings.datasets)
    if isinstance(settings, ExperimentSettings) and settings.train.init_from:
        reported["train"]["init_from"] = Path(settings.train.init_from).name
    for stage, own in zip(settings.run, reported["run"], strict=True):
        own |= {"name": stage.name, "code": [Path(file).name for file in stage.code] or None}
        own |= {GIT: key_settings(stage.git) | {"url": _address(stage.git)}} if stage.git else {}
        own.pop("success", None)
    return dict(key_settings(reported))


def _add_to_outline(
    source: Task | LocalFile, tasks: dict[str, Planned], keys: dict[Task, str]
) -> str:
    """Add `source`, its success check and all upstream tasks to `tasks`, and return its key.

    `keys` holds the tasks visited so far. Two tasks with one key may still have different checks.
    """
    if isinstance(source, LocalFile):
        files = {"files": len(source.listing.files)} if source.listing else {}
        known = ({"sha256": source.sha256} if source.sha256 else {}) | files
        name = source.path.name.encode(errors="replace").decode()
        linked = {
            f"link {number}": _add_to_outline(LocalFile(sha256, Path(path), sha256), tasks, keys)
            for number, (path, sha256) in enumerate(source.linked.items(), 1)
        }
        key = checksum([name, source.identity])
        tasks.setdefault(key, Planned(LOCAL, name, known, linked))
    elif source in keys:
        return keys[source]
    else:
        inputs = {
            role: _add_to_outline(earlier, tasks, keys) for role, earlier in source.inputs.items()
        }
        keys[source] = key = source.key
        tasks.setdefault(key, _planned(source, inputs))
    if (success_check := source.success_check) and success_check.key not in tasks[key].checks:
        tasks[success_check.key] = _planned(success_check, {})
        tasks[key].checks.append(success_check.key)
    return key


def _planned(task: Task, inputs: dict[str, str]) -> Planned:
    """Describe a task for the report, without its URLs' passwords, queries or local folders."""
    options = task.options if task.stage == "download" else {}
    source = options.get("source", {})
    urls = [shown_address(url) for url in source.get("url") or ()]
    urls += [_address(Repository.model_validate(options[GIT]))] if GIT in options else []
    code = {name: sha256 for each in task.code for name, sha256 in each.sha256s.items()}
    settings = task.settings | task.layout
    return Planned(
        task.stage,
        task.name,
        settings,
        inputs,
        urls,
        source.get("token_env"),
        code,
        work=task.options.get("work"),
    )


def _address(repository: Repository) -> str:
    return shown_address(repository.folder.as_uri() if repository.folder else repository.url)
