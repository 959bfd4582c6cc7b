"""Planning the jobs that copy tasks' outputs from the store to results/.

Each task is published by a job of its own, as soon as it is finished. Every such job brings its
whole folder up to date, so that a folder never mixes the results of two configs.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from longhaul.plan.jobs import Jobs, reference, with_checks
from longhaul.plan.success import success_checks_of
from longhaul.plan.task import Task
from longhaul.store.description import PUBLISH
from longhaul.store.results import INDEX, originals

# In place of a stage's name, for the job that only brings a folder up to date.
FOLDER = "folder"


def flag_file(receipts: str, stage: str, place: str | Path) -> str:
    """The output of the job that publishes a stage's task in results/`place`."""
    return f"{receipts}/{PUBLISH}/{stage}/{place}.done"


class Publisher:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs, self._invocation = jobs, jobs.invocation

    def publish(self, folder: Path, needed: Sequence[Task], allowed: Sequence[Task]) -> list[str]:
        """Plan the `needed` tasks and their publishing, and return those jobs' outputs.

        Any other task of `allowed` is published too if it happens to be finished. Everything else
        that longhaul has put in `folder` is removed.
        """
        needs = {task: self._jobs.ready(task) for task in needed}
        waiting = {task for task in needed if self._invocation.pending.intersection(needs[task])}
        published, is_current = set[tuple[str, str]](), False
        if not needed or len(waiting) < len(needed):
            wanted = originals(self._jobs.store, _listed(allowed, needed))
            published, is_current = self._jobs.results_in(folder).state(wanted, self._jobs.store)
        outputs = []
        for task in needed:
            assert task.publish_to
            place = Path(folder.name, task.publish_to[1])
            outputs.append(
                self._add_job(
                    task.stage,
                    task.name,
                    place,
                    f"copy the outputs of {task.stage} to {folder.parent / place}",
                    {"folder": str(folder), "tasks": _listed(allowed, [task]), "key": task.key},
                    with_checks({"task": needs[task][0]}, needs[task]),
                    pending=task in waiting or (task.publish_to[1], task.key) not in published,
                )
            )
        if is_current or self._invocation.pending.intersection(outputs):
            return outputs
        options = {"folder": str(folder), "tasks": _listed(allowed, needed)}
        why = f"bring {folder} into line with this config"
        return [*outputs, self._add_job(FOLDER, folder.name, folder.name, why, options, {})]

    def publish_if_made(self, task: Task) -> list[str]:
        """For a task that is worth publishing, but not worth running for that alone."""
        assert task.publish_to
        folder = task.publish_to[0]
        if self._jobs.is_scheduled(task) or self._jobs.folder(task).finished():
            return self.publish(folder, [task], [task])
        return self.publish(folder, [], [task]) if (folder / INDEX).exists() else []

    def _add_job(
        self,
        stage: str,
        name: str,
        place: str | Path,
        why: str,
        options: dict[str, Any],
        needs: dict[str, str],
        *,
        pending: bool = True,
    ) -> str:
        description = self._jobs.describe(
            PUBLISH,
            name,
            options=options,
            message=f"{PUBLISH} {name}: {why}",
            output=flag_file(self._invocation.receipts, stage, place),
            needs=needs,
        )
        return self._invocation.add(description, f"{name}@{stage}", pending=pending)


def _listed(tasks: Sequence[Task], awaited: Sequence[Task]) -> list[dict[str, Any]]:
    """The tasks as a job is told of them. It does not wait for the others' checks, so it looks."""
    return [
        {
            "place": task.publish_to[1],
            **reference(task),
            "gates": [
                reference(success_check)
                for subject, success_check in (() if task in awaited else success_checks_of(task))
                if success_check is not subject
            ],
        }
        for task in tasks
        if task.publish_to
    ]
