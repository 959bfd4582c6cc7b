"""What Snakemake would run for some tasks, and why."""

from collections.abc import Sequence

from longhaul.config.resources import SiteResources
from longhaul.errors import LonghaulError
from longhaul.plan.asking import Source
from longhaul.plan.jobs import Jobs
from longhaul.plan.task import Task
from longhaul.store.folders import Store
from longhaul.upkeep.project import STATE

CANNOT_START = "it cannot start: "


class _Foresight(Jobs):
    """Unlike Snakemake, it goes on past a task that is sure to fail."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, STATE, SiteResources(), dry_run=True)
        self.reasons: dict[str, str] = {}

    def _plan(self, task: Task) -> str:
        try:
            ticket = super()._plan(task)
            self.reasons[task.key] = self.planned("", task.label).message.partition(": ")[2]
        except LonghaulError as error:
            ticket, self.reasons[task.key] = f"{task.label}.done", f"{CANNOT_START}{error}"
            for earlier in task.earlier_tasks:
                self.ready(earlier)
        return ticket


def reasons_to_run(sources: Sequence[Source], store: Store) -> dict[str, str]:
    """By key, for each of the tasks and of those before them that would get a job."""
    jobs = _Foresight(store)
    while True:
        for source in sources:
            jobs.ready(source)
        if not jobs.reconsider():
            return jobs.reasons
