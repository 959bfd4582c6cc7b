"""What each of the workflow's targets needs. This is all that the rules see of a plan."""

import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from longhaul.config.settings import Config, ExperimentSettings
from longhaul.errors import LonghaulError
from longhaul.plan.datasets import LABELS_SUFFIX, DatasetTasks
from longhaul.plan.experiments import ExperimentTasks
from longhaul.plan.jobs import STOPPED, Jobs
from longhaul.plan.report import ReportPlan
from longhaul.plan.runs import RunList
from longhaul.plan.task import LocalFile, Task
from longhaul.plan.withdrawal import Withdrawal
from longhaul.store.digests import DIGESTS
from longhaul.store.folders import Store
from longhaul.store.outdating import changed_file

# No experiment's name has a dot.
EXPORT_SUFFIX = ".export"


class Plan:
    """A target's method returns the files to ask Snakemake for, and plans the jobs behind them.

    The names of `show` jobs have an @, so that none is a task's, an experiment's or the page's.
    """

    def __init__(self, config: Config, state: Path, *, dry_run: bool) -> None:
        store = Store(Path(config.store).expanduser())
        self._results = Path(config.results).expanduser()
        self.jobs = Jobs(store, state, config.resources, dry_run=dry_run)
        self._withdrawal = Withdrawal(store.root, state)
        self.datasets = {
            name: DatasetTasks(
                name, settings, store, state / DIGESTS, self._results, config.resources.setup
            )
            for name, settings in config.datasets.items()
        }
        self.experiments: dict[str, ExperimentTasks] = {}
        for name, settings in config.with_models.items():
            self.experiments[name] = ExperimentTasks(
                name, settings, self.datasets, self.experiments, self._results / name
            )
        self._config, self.sweeps = config, config.sweeps
        # Of each experiment that has stages of its own, with or without a model.
        self.runs = {name: self._runs(name) for name, e in config.experiments.items() if e.run}
        self._report = ReportPlan(config, store, state, self.datasets, self.experiments, self.runs)
        # The files that the report waits for, by experiment, once it has been asked for.
        self._reported: dict[str, list[str]] = {}

    @property
    def with_stages(self) -> list[str]:
        datasets = [name for name, tasks in self.datasets.items() if tasks.settings.run]
        sweeps = [name for name, points in self.sweeps.items() if self.runs.keys() & points]
        return list(dict.fromkeys([*datasets, *self.runs, *sweeps]))

    def files_for(self, target: Callable[["Plan"], list[str]]) -> list[str]:
        files = target(self)
        while self.jobs.reconsider():
            files = target(self)
        return files

    def withdraw(self) -> None:
        """Leave in results/, for the targets that were asked for, only what this config gives."""
        self._withdrawal.carry_out(self.jobs.to_be_made, self.jobs.failed_gates())
        self._report.withdraw()

    def finish(self) -> None:
        """Once all jobs have succeeded."""
        if outdated := self.jobs.outdated_meanwhile():
            self.withdraw()
            title = f"{outdated[0].stage} {outdated[0].name}"
            if file := changed_file(outdated[0]):
                raise LonghaulError(
                    f"{file} has changed since {title} read it. Run the same command again or, if "
                    "that file is not to count, list it in the stage's `untracked`."
                )
            raise LonghaulError(
                f"What {title} was made from has just been made again, with other bytes. Run the "
                "same command again, to renew it."
            )
        self.jobs.forget()

    def download(self, dataset: str) -> list[str]:
        return self._need(tasks.fetched for tasks in self.datasets[dataset].all_sources)

    def decompress(self, dataset: str) -> list[str]:
        return self._need(tasks.unpacked for tasks in self.datasets[dataset].all_sources)

    def prepare(self, dataset: str) -> list[str]:
        self._expect_labels(dataset)
        tasks = self._with_fields(dataset)
        return self._need([tasks.prepare]) + self._labels([tasks.labels_from])

    def labels(self, dataset: str) -> list[str]:
        self._expect_labels(dataset)
        task = self._with_fields(dataset).reconstruction
        return self._need([task] if task else []) + self._labels([task])

    def shard(self, dataset: str) -> list[str]:
        self._expect_labels(dataset)
        tasks = self._with_fields(dataset)
        return self._need([tasks.shard]) + self._labels([tasks.labels_from])

    def export(self, dataset: str) -> list[str]:
        folder = self._results / (dataset + EXPORT_SUFFIX)
        self._expect_labels(dataset)
        self._withdrawal.expect(
            folder, lambda: _plannable([lambda: self._with_fields(dataset).export(folder)])
        )
        tasks = self._with_fields(dataset)
        export = tasks.export(folder)
        shown = self.jobs.show(f"{dataset}@export", folder, [export], [export])
        return [shown, *self._labels([tasks.labels_from])]

    def train(self, experiment: str) -> list[str]:
        self._expect([experiment])
        tasks, shown = self.experiments[experiment], self._shown(experiment)
        model = self.jobs.show(f"{experiment}@model", tasks.results, [tasks.train], shown)
        return [model, *self._labels(tasks.labels)]

    def infer(self, experiment: str) -> list[str]:
        self._expect([experiment])
        tasks = self.experiments[experiment]
        inferences = [tasks.infer(place) for place in tasks.places]
        needed, shown = [tasks.train, *inferences], self._shown(experiment)
        # The model first: if it is trained again, its inferences may be outdated.
        self.jobs.need(tasks.train)
        pending = [task for task in inferences if self.jobs.is_pending(task)]
        # Each result is shown as soon as it is there, in case a later one fails.
        after = self.train(experiment) if pending else []
        if len(pending) > 1:
            after += [
                self.jobs.show(
                    f"{task.name}@infer", tasks.results, [tasks.train, task], shown, after[:1]
                )
                for task in pending
            ]
        results = self.jobs.show(f"{experiment}@all", tasks.results, needed, shown, after)
        return [results, *self._labels(tasks.labels)]

    def run(self, name: str) -> list[str]:
        """The own stages of the dataset and of the experiment or sweep that have this name."""
        points = self.sweeps.get(name, [name])
        self._expect(point for point in points if point in self.runs)
        files = self._need(self.datasets[name].runs.values()) if name in self.datasets else []
        return files + [file for point in points for file in self._run_stages(point)]

    def results(self, experiment: str) -> list[str]:
        """All that an experiment makes, whether or not it has a model."""
        self._expect([experiment])
        files = self.infer(experiment) if experiment in self.experiments else []
        files += self._need(self._report.stages_beside(experiment))
        return files + self._run_stages(experiment)

    def report(self) -> list[str]:
        """The page, and the experiments' own folders, so that they agree with it."""
        self._expect(self._config.experiments)
        self._report.expect()
        self._reported = {name: self.results(name) for name in self._config.experiments}
        files = [file for each in self._reported.values() for file in each]
        return [*files, self._report.page(self.jobs, files)]

    def report_on_the_rest(self) -> str | None:
        """After a failure: the ticket of a report on the experiments that are finished, if any."""
        if all(fault.endswith(STOPPED) for fault in self.jobs.faults()):
            return None
        left_out = [n for n, files in self._reported.items() if not all(map(os.path.exists, files))]
        is_partial = 0 < len(left_out) < len(self._reported)
        return self._report.page_without(self.jobs, left_out) if is_partial else None

    def _expect(self, experiments: Iterable[str]) -> None:
        """Before anything is planned, since planning may fail too."""
        for name in experiments:
            self._withdrawal.expect(self._results / name, partial(self._shown, name))
            if point := self._config.experiments[name].matrix:
                # From when the sweep was one experiment.
                self._withdrawal.expect(self._results / point.sweep, list)
            for dataset in (
                self._config.experiments[name].datasets if name in self.experiments else ()
            ):
                self._expect_labels(dataset)

    def _expect_labels(self, dataset: str) -> None:
        def tasks() -> list[Task]:
            return _plannable([lambda: self._with_fields(dataset).reconstruction])

        self._withdrawal.expect(self._results / (dataset + LABELS_SUFFIX), tasks)

    def _need(self, sources: Iterable[Task | LocalFile]) -> list[str]:
        return [file for source in sources for file in self.jobs.ready(source)]

    def _labels(self, tasks: Iterable[Task | None]) -> list[str]:
        """Each is shown as soon as it is made, to be looked at before the training."""
        return [
            f for task in tasks if task for f in self.jobs.show_if_made(f"{task.name}@labels", task)
        ]

    def _runs(self, name: str) -> RunList:
        settings = self._config.experiments[name]
        runs = RunList(name, f"experiments.{name}", settings.run, results=self._results / name)
        runs = replace(runs, site_setup=self._config.resources.setup)
        if isinstance(settings, ExperimentSettings):
            return replace(runs, named=self.experiments[name].named)
        runs = replace(runs, resources=settings.resources, success=settings.success)
        dataset = self.datasets.get(settings.dataset or "")
        return replace(runs, named=dataset.named) if dataset else runs

    def _run_stages(self, experiment: str) -> list[str]:
        if experiment not in self.runs:
            return []
        tasks, folder = list(self.runs[experiment].tasks.values()), self._results / experiment
        shown = self._shown(experiment)
        # Each result is shown as soon as it is there, in case a later one fails.
        after = [
            self.jobs.show(f"{task.name}@run", folder, [task], shown)
            for task in tasks[:-1]
            if self.jobs.is_pending(task)
        ]
        return [self.jobs.show(f"{experiment}@run", folder, tasks, shown, after)]

    def _shown(self, experiment: str) -> list[Task]:
        """Those of its results that can be planned: a scan that is still to come holds up none."""
        planners: list[Callable[[], Task]] = []
        if tasks := self.experiments.get(experiment):
            planners += [lambda: tasks.train, *(partial(tasks.infer, p) for p in tasks.places)]
        if runs := self.runs.get(experiment):
            planners += [partial(runs.task, name) for name in runs.names]
        return _plannable(planners)

    def _with_fields(self, name: str) -> DatasetTasks:
        """A scan that nothing trains on is read as the first experiment that infers on it does."""
        experiments = self.experiments.values()
        if all(name not in tasks.settings.datasets for tasks in experiments):
            for tasks in experiments:
                if name in tasks.settings.infer.datasets:
                    return tasks.completed(name)
        return self.datasets[name]


def _plannable(planners: Iterable[Callable[[], Task | None]]) -> list[Task]:
    tasks = []
    for planner in planners:
        with suppress(LonghaulError):
            tasks.append(planner())
    return [task for task in tasks if task]
