"""What each of the workflow's targets needs. This is all that the rules see of a plan."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from longhaul.config.settings import Config
from longhaul.errors import LonghaulError
from longhaul.plan.datasets import DatasetTasks
from longhaul.plan.experiments import ExperimentTasks
from longhaul.plan.jobs import Jobs
from longhaul.plan.report import outline_of, plan_report
from longhaul.plan.task import LocalFile, Task
from longhaul.store.digests import DIGESTS
from longhaul.store.folders import Store


class Plan:
    """A target's method returns the files to ask Snakemake for, and plans the jobs behind them."""

    def __init__(self, config: Config, state: Path, *, dry_run: bool) -> None:
        self._store = store = Store(Path(config.store).expanduser())
        self._results = Path(config.results).expanduser()
        self.jobs = Jobs(store, state, config.resources, dry_run=dry_run)
        self.datasets = {
            name: DatasetTasks(name, settings, store, state / DIGESTS)
            for name, settings in config.datasets.items()
        }
        self.experiments: dict[str, ExperimentTasks] = {}
        for name, settings in config.experiments.items():
            self.experiments[name] = ExperimentTasks(
                name, settings, self.datasets, self.experiments, self._results / name
            )

    def download(self, dataset: str) -> list[str]:
        return self._need(tasks.fetched for tasks in self.datasets[dataset].all_sources)

    def decompress(self, dataset: str) -> list[str]:
        return self._need(tasks.unpacked for tasks in self.datasets[dataset].all_sources)

    def prepare(self, dataset: str) -> list[str]:
        return self._need([self._with_fields(dataset).prepare])

    def shard(self, dataset: str) -> list[str]:
        return self._need([self._with_fields(dataset).shard])

    def export(self, dataset: str) -> list[str]:
        # No experiment's name has a dot.
        folder = self._results / f"{dataset}.export"
        export = self._with_fields(dataset).export(folder)
        return [self.jobs.show(f"{dataset}@export", folder, [export], [export])]

    def train(self, experiment: str) -> list[str]:
        tasks = self.experiments[experiment]
        shown = [tasks.train]
        for place in tasks.places:
            # A scan that has not arrived yet must not hold up the training.
            with suppress(LonghaulError):
                shown.append(tasks.infer(place))
        return [self.jobs.show(f"{experiment}@model", tasks.results, [tasks.train], shown)]

    def infer(self, experiment: str) -> list[str]:
        tasks = self.experiments[experiment]
        inferences = [tasks.infer(place) for place in tasks.places]
        shown = [tasks.train, *inferences]
        pending = [task for task in inferences if self.jobs.is_pending(task)]
        # Each result is shown as soon as it is there, in case a later one fails.
        after = self.train(experiment) if pending else []
        if len(pending) > 1:
            after += [
                self.jobs.show(task.name, tasks.results, [tasks.train, task], shown, after[:1])
                for task in pending
            ]
        return [self.jobs.show(f"{experiment}@all", tasks.results, shown, shown, after)]

    def report(self) -> list[str]:
        """The page, and the experiments' own folders, so that they agree with it."""
        files = [file for name in self.experiments for file in self.infer(name)]
        outline = outline_of(self.experiments)
        return [*files, plan_report(outline, self._results, self._store, self.jobs, files)]

    def _need(self, sources: Iterable[Task | LocalFile]) -> list[str]:
        return [self.jobs.need(s) if isinstance(s, Task) else str(s.require()) for s in sources]

    def _with_fields(self, name: str) -> DatasetTasks:
        """A scan that nothing trains on is read as the first experiment that infers on it does."""
        experiments = self.experiments.values()
        if all(tasks.settings.dataset != name for tasks in experiments):
            for tasks in experiments:
                if name in tasks.settings.infer.datasets:
                    return tasks.completed(name)
        return self.datasets[name]
