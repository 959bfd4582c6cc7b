"""Taking out of results/ what the config at hand does not give, before any of its jobs start.

So a command that fails, or is killed, leaves nothing of an earlier config to pass for its own.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from longhaul.plan.success import with_gates
from longhaul.plan.task import LocalFile, Task
from longhaul.store.folders import Store
from longhaul.store.results import Results, changing


class Withdrawal:
    def __init__(self, store: Path, state: Path) -> None:
        self._store, self._state = store, state
        self._folders: dict[Path, Callable[[], Iterable[Task]]] = {}

    def expect(self, folder: Path, tasks: Callable[[], Iterable[Task]]) -> None:
        """A target is about to be planned. `tasks` gives those that its folder may show."""
        self._folders[folder] = tasks

    def carry_out(self, planned: Iterable[Task], failed_gates: Collection[str] = ()) -> None:
        """A folder stays as it is while one of the `planned` tasks reads a file in it."""
        store, read = Store(self._store), set(_users_files(planned))
        for folder, listed in self._folders.items():
            if not (results := Results(folder)).has_files:
                continue
            own = list(listed())
            tasks = {
                (task.shown_in[1], task.key): store.folder(task.stage, task.name, task.key)
                for task in own
                if task.shown_in and not any(g.key in failed_gates for _, g in with_gates(task))
            }
            if results.shows_only(tasks, store):
                continue
            real = os.path.realpath(folder)
            if not any(path.is_relative_to(real) for path in {*read, *_users_files(own)}):
                with changing(folder, self._state, aloud=True) as lease:
                    Results(folder).withdraw(tasks, store, lease.check)


def _users_files(tasks: Iterable[Task]) -> Iterator[Path]:
    for task in tasks:
        paths = [each.path for each in task.inputs.values() if isinstance(each, LocalFile)]
        paths += [path for code in task.code for path in code.paths.values()]
        yield from (Path(os.path.realpath(path)) for path in paths)
