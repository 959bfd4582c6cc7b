"""Removes from results/ what the current config does not produce, before any job starts.

So if the command fails or is killed, no earlier config's result can be mistaken for its own.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from longhaul.plan.success import success_checks_of
from longhaul.plan.task import LocalFile, Task
from longhaul.store.folders import Store
from longhaul.store.results import Results, results_lease


class Withdrawal:
    def __init__(self, store: Path, state: Path) -> None:
        self._store, self._state = store, state
        self._folders: dict[Path, Callable[[], Iterable[Task]]] = {}

    def expect(self, folder: Path, tasks: Callable[[], Iterable[Task]]) -> None:
        """Register a folder before its target is planned. `tasks` returns what it may hold."""
        self._folders[folder] = tasks

    def apply(self, planned: Iterable[Task], failed_checks: Collection[str] = ()) -> None:
        """Remove stale results, except from a folder with a file that a `planned` task reads."""
        store, read = Store(self._store), set(_users_files(planned))
        for folder, listed in self._folders.items():
            if not (results := Results(folder)).files:
                continue
            own = list(listed())
            tasks = {
                (task.publish_to[1], task.key): store.folder(task.stage, task.name, task.key)
                for task in own
                if task.publish_to
                and not any(g.key in failed_checks for _, g in success_checks_of(task))
            }
            if results.contains_only(tasks, store):
                continue
            real = os.path.realpath(folder)
            if not any(path.is_relative_to(real) for path in {*read, *_users_files(own)}):
                with results_lease(folder, self._state, print_waiting=True) as lease:
                    Results(folder).withdraw(tasks, store, lease.check)


def _users_files(tasks: Iterable[Task]) -> Iterator[Path]:
    for task in tasks:
        paths = [each.path for each in task.inputs.values() if isinstance(each, LocalFile)]
        paths += [path for code in task.code for path in code.paths.values()]
        yield from (Path(os.path.realpath(path)) for path in paths)
