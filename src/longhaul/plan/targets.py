"""Plans the jobs that each of the workflow's targets needs."""

import copy
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from longhaul.config.settings import Config, ExperimentSettings
from longhaul.errors import LonghaulError
from longhaul.plan.datasets import DatasetTasks
from longhaul.plan.experiments import OWN, ExperimentTasks
from longhaul.plan.invocation import STOPPED, Invocation
from longhaul.plan.jobs import Jobs
from longhaul.plan.publishing import Publisher
from longhaul.plan.report import ReportPlan
from longhaul.plan.runs import RunList
from longhaul.plan.task import LocalFile, Task
from longhaul.plan.withdrawal import Withdrawal
from longhaul.store.digests import DIGESTS
from longhaul.store.folders import Store
from longhaul.store.results import outdated_error

# No experiment's name has a dot.
EXPORT_SUFFIX = ".export"


class Plan:
    """Each target has a method, which plans its jobs and returns their outputs."""

    def __init__(self, config: Config, invocation: Invocation) -> None:
        store, state = Store(Path(config.store).expanduser()), invocation.state
        self.results_folder = Path(config.results).expanduser()
        self.jobs = Jobs(store, config.resources, invocation)
        self.publisher = Publisher(self.jobs)
        self._targets: dict[Callable[[Plan], list[str]], None] = {}  # those planned so far
        self.replans = 0  # how often a target has changed what earlier ones need
        self._withdrawal = Withdrawal(store.root, state)
        self.datasets = {
            name: DatasetTasks(
                name, settings, store, state / DIGESTS, self.results_folder, config.resources.setup
            )
            for name, settings in config.datasets.items()
        }
        self.experiments: dict[str, ExperimentTasks] = {}
        for name, settings in config.with_models.items():
            self.experiments[name] = ExperimentTasks(
                name, settings, self.datasets, self.experiments, self.results_folder / name
            )
        self._config, self.sweeps = config, config.sweeps
        # For each experiment that has a `run` list, with or without a model.
        self.runs = {name: self._runs(name) for name, e in config.experiments.items() if e.run}
        self.report_plan = ReportPlan(
            config, store, state, self.datasets, self.experiments, self.runs
        )
        self._is_report_requested = False

    @property
    def with_stages(self) -> list[str]:
        datasets = [name for name, tasks in self.datasets.items() if tasks.settings.run]
        sweeps = [name for name, points in self.sweeps.items() if self.runs.keys() & points]
        return list(dict.fromkeys([*datasets, *self.runs, *sweeps]))

    def files_for(self, target: Callable[["Plan"], list[str]]) -> list[str]:
        """Plan a target. If it reruns a task that others depend on, replan all targets so far."""
        self._targets[target] = None
        files = target(self)
        while self.jobs.reconsider():
            self.replans += len(self._targets) > 1
            files = {each: each(self) for each in self._targets}[target]
        return files

    def withdraw(self) -> None:
        """Remove from the requested targets' results folders what this config does not produce."""
        self._withdrawal.apply(self.jobs.scheduled, self.jobs.failed_checks())
        self.report_plan.withdraw()

    def finish(self) -> None:
        """Call once all jobs have succeeded. Raises if a task became outdated in the meantime."""
        if outdated := self.jobs.outdated_meanwhile():
            self.withdraw()
            raise outdated_error(outdated[0])
        self.jobs.invocation.clean_up()

    def download(self, dataset: str) -> list[str]:
        return self._need(tasks.fetched for tasks in self.datasets[dataset].all_sources)

    def decompress(self, dataset: str) -> list[str]:
        return self._need(tasks.unpacked for tasks in self.datasets[dataset].all_sources)

    def prepare(self, dataset: str) -> list[str]:
        self._expect_labels(dataset)
        tasks = self._with_fields(dataset)
        return self._need([tasks.prepare]) + self._labels(tasks.step_inputs.values())

    def labels(self, dataset: str) -> list[str]:
        self._expect_labels(dataset)
        tasks = self._with_fields(dataset).step_tasks.values()
        return self._need(tasks) + self._labels(tasks)

    def shard(self, dataset: str) -> list[str]:
        self._expect_labels(dataset)
        tasks = self._with_fields(dataset)
        return self._need([tasks.shard]) + self._labels(tasks.step_inputs.values())

    def export(self, dataset: str) -> list[str]:
        folder = self.results_folder / (dataset + EXPORT_SUFFIX)
        self._expect_labels(dataset)
        self._withdrawal.expect(
            folder, lambda: _plannable([lambda: self._with_fields(dataset).export(folder)])
        )
        tasks = self._with_fields(dataset)
        export = tasks.export(folder)
        published = self.publisher.publish(folder, [export], [export])
        return [*published, *self._labels(tasks.step_inputs.values())]

    def train(self, experiment: str) -> list[str]:
        return self.infer(experiment, places=())

    def infer(self, experiment: str, places: Iterable[str] | None = None) -> list[str]:
        """Plan training, and inference on all datasets or on those in `places`."""
        self._expect([experiment])
        tasks = self.experiments[experiment]
        needed = [tasks.train, *map(tasks.infer, tasks.places if places is None else places)]
        published = self.publisher.publish(tasks.results, needed, self._publishable(experiment))
        return [*published, *self._labels(tasks.step_inputs)]

    def inferences(self) -> list[str]:
        """Each inference's folder within results/: `experiment`, or `experiment/dataset`."""
        experiments = self.experiments.items()
        return [str(Path(name, place)) for name, tasks in experiments for place in tasks.places]

    def infer_in(self, folder: str) -> list[str]:
        experiment, _, dataset = folder.partition("/")
        return self.infer(experiment, [dataset or OWN])

    def run(self, name: str) -> list[str]:
        """Plan the `run` stages of the dataset, and the experiment or sweep, with this name."""
        points = self.sweeps.get(name, [name])
        self._expect(point for point in points if point in self.runs)
        files = self._need(self.datasets[name].runs.values()) if name in self.datasets else []
        return files + [file for point in points for file in self.run_stages(point)]

    def run_stages(self, experiment: str, names: Iterable[str] | None = None) -> list[str]:
        """Plan an experiment's shell stages: all of them, or those in `names`."""
        if experiment not in self.runs:
            return []
        self._expect([experiment])
        runs, folder = self.runs[experiment], self.results_folder / experiment
        tasks = list(map(runs.task, runs.names if names is None else names))
        return self.publisher.publish(folder, tasks, self._publishable(experiment))

    def results(self, experiment: str) -> list[str]:
        """Plan all of an experiment's results, whether or not it has a model."""
        self._expect([experiment])
        files = self.infer(experiment) if experiment in self.experiments else []
        files += self._need(self.report_plan.dataset_stages_to_request(experiment))
        return files + self.run_stages(experiment)

    def report(self) -> list[str]:
        """Plan the report, and every experiment's results folder, so that the two agree."""
        self._expect(self._config.experiments)
        self.report_plan.expect()
        self._is_report_requested = True
        files = [file for name in self._config.experiments for file in self.results(name)]
        return [*files, self.report_plan.page(self.jobs, files)]

    def partial_report(self) -> str | None:
        """After a failure: plan a report on the finished experiments, and return its output."""
        invocation, names = self.jobs.invocation, self._config.experiments
        if not self._is_report_requested or all(e.endswith(STOPPED) for e in invocation.errors()):
            return None
        # Plan again: an experiment is finished if it needs no job.
        now, dry_run = copy.copy(self), Invocation(invocation.state, dry_run=True)
        now.jobs = Jobs(Store(self.jobs.store.root), self._config.resources, dry_run)
        now.publisher = Publisher(now.jobs)
        left_out = list(names)
        for name in names:
            with suppress(LonghaulError):
                if dry_run.pending.isdisjoint(now.results(name)):
                    left_out.remove(name)
        if not 0 < len(left_out) < len(names):
            return None
        return self.report_plan.page_without(self.jobs, left_out)

    def _expect(self, experiments: Iterable[str]) -> None:
        """Register these results folders for withdrawal. Call it first, as planning may fail."""
        for name in experiments:
            self._withdrawal.expect(self.results_folder / name, partial(self._publishable, name))
            if point := self._config.experiments[name].matrix:
                # The folder from before `matrix` was added, when the sweep was one experiment.
                self._withdrawal.expect(self.results_folder / point.sweep, list)
            for dataset in (
                self._config.experiments[name].datasets if name in self.experiments else ()
            ):
                self._expect_labels(dataset)

    def _expect_labels(self, dataset: str) -> None:
        def tasks(folder: Path) -> list[Task]:
            return _plannable([lambda: self._with_fields(dataset).step_task_published_in(folder)])

        for folder in self.datasets[dataset].step_folders:
            self._withdrawal.expect(folder, partial(tasks, folder))

    def _need(self, sources: Iterable[Task | LocalFile]) -> list[str]:
        return [file for source in sources for file in self.jobs.ready(source)]

    def _labels(self, tasks: Iterable[Task]) -> list[str]:
        """Publish each task as soon as it is done, so that users can inspect it before training."""
        published = (task for task in tasks if task.publish_to)
        return [file for task in published for file in self.publisher.publish_if_made(task)]

    def _runs(self, name: str) -> RunList:
        settings = self._config.experiments[name]
        runs = RunList(
            name, f"experiments.{name}", settings.run, results=self.results_folder / name
        )
        runs = replace(runs, site_setup=self._config.resources.setup)
        if isinstance(settings, ExperimentSettings):
            return replace(runs, named=self.experiments[name].named)
        runs = replace(runs, resources=settings.resources, success=settings.success)
        dataset = self.datasets.get(settings.dataset or "")
        return replace(runs, named=dataset.named) if dataset else runs

    def _publishable(self, experiment: str) -> list[Task]:
        """The experiment's tasks that can be planned. A missing dataset does not block the rest."""
        planners: list[Callable[[], Task]] = []
        if tasks := self.experiments.get(experiment):
            planners += [lambda: tasks.train, *(partial(tasks.infer, p) for p in tasks.places)]
        if runs := self.runs.get(experiment):
            planners += [partial(runs.task, name) for name in runs.names]
        return _plannable(planners)

    def _with_fields(self, name: str) -> DatasetTasks:
        """A dataset used only for inference gets its fields from the first experiment to use it."""
        experiments = self.experiments.values()
        if all(name not in tasks.settings.datasets for tasks in experiments):
            for tasks in experiments:
                if name in tasks.settings.infer.datasets:
                    return tasks.inference_dataset(name)
        return self.datasets[name]


def _plannable(planners: Iterable[Callable[[], Task | None]]) -> list[Task]:
    tasks = []
    for planner in planners:
        with suppress(LonghaulError):
            tasks.append(planner())
    return [task for task in tasks if task]
