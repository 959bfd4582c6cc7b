"""What Snakemake would run for some tasks, and why."""

from collections.abc import Sequence

from longhaul.config.resources import SiteResources
from longhaul.errors import LonghaulError
from longhaul.maintenance.project import STATE
from longhaul.plan.invocation import Invocation
from longhaul.plan.jobs import Jobs
from longhaul.plan.selection import Source
from longhaul.plan.task import Task
from longhaul.store.folders import Store

CANNOT_START = "it cannot start: "


class _DryRun(Jobs):
    """Unlike Snakemake, this continues past a task that is certain to fail."""

    def __init__(self, store: Store) -> None:
        super().__init__(store, SiteResources(), Invocation(STATE, dry_run=True))
        self.reasons: dict[str, str] = {}

    def _plan(self, task: Task, replaces: str | None) -> None:
        output = self.output_of(task)
        try:
            super()._plan(task, replaces)
            self.reasons[task.key] = self.invocation.jobs[output].message.partition(": ")[2]
        except LonghaulError as error:
            self.invocation.pending.add(output)
            self.reasons[task.key] = f"{CANNOT_START}{error}"
            for earlier in task.input_tasks:
                self.ready(earlier)


def reasons_to_run(sources: Sequence[Source], store: Store) -> dict[str, str]:
    """Why each of these tasks, or of those upstream, would run, by key."""
    jobs = _DryRun(store)
    while True:
        for source in sources:
            jobs.ready(source)
        if not jobs.reconsider():
            return jobs.reasons
