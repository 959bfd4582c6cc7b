"""Records in the store which tasks a command needs, so that `longhaul gc` keeps them.

They are recorded before the command checks which of them are finished.
"""

import atexit
import os
import shutil
import sys
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from longhaul.cluster import submitted
from longhaul.errors import LonghaulError
from longhaul.plan.selection import Source, TaskCollector, with_upstream
from longhaul.plan.targets import Plan
from longhaul.plan.task import Task
from longhaul.schema import checksum
from longhaul.store import gc_roots
from longhaul.store.folders import NAMES, Store
from longhaul.store.gc_roots import GcRoots
from longhaul.store.lease import leased, living_owner

DEFAULT_SNAKEFILE = "Snakefile"


@dataclass(frozen=True)
class ConfigSource:
    """The config files, overrides and Snakefile of a run. Each combination has its own record."""

    files: Sequence[str | Path] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    module: str | None = None
    snakefile: str | Path = DEFAULT_SNAKEFILE

    def blank_record(self, store: Path) -> GcRoots:
        place, files = gc_roots.project_place(store), list(map(_relative_to_project, self.files))
        # Two containers may each see a project of their own at one path.
        inode = os.stat(".").st_ino if os.path.isabs(place) else None
        snakefile = _relative_to_project(self.snakefile)
        others = [snakefile] * (snakefile != _relative_to_project(DEFAULT_SNAKEFILE))
        tag = checksum([place, inode, files, dict(self.overrides), self.module, *others])[:8]
        blank = GcRoots.from_here(f"{gc_roots.CONFIG}-{tag}", store)
        keys = sorted(self.overrides)
        blank = replace(blank, snakefile=snakefile if others else None)
        return replace(blank, config_files=files, config_keys=keys, module=self.module)


def labels_with_upstream(sources: Iterable[Source]) -> dict[str, list[str]]:
    """For a config's record: each task's title, with the labels of it and all upstream tasks.

    The title has no key, so a later version of a task replaces the earlier one.
    """
    asked: dict[str, list[str]] = {}
    # For a user's local file, the store holds only its success check.
    tasks = (each if isinstance(each, Task) else each.success_check for each in sources)
    for task in {(task.name, task.key): task for task in tasks if task}.values():
        labels = asked.setdefault(f"{task.stage} {task.name}", [])
        labels += [label for each in with_upstream([task]) for label in _labels(each)]
    return {title: sorted(set(labels)) for title, labels in asked.items()}


class RootRecorder:
    """Records the GC roots of one command. A dry run records nothing."""

    def __init__(self, plan: Plan, store: str, config_source: ConfigSource) -> None:
        self._plan, self._root, self._config_source = plan, Path(store).expanduser(), config_source
        self._id = f"{gc_roots.COMMAND}-{uuid.uuid4().hex[:8]}"
        self._command_labels: dict[str, list[str]] = {}
        self._leases: ExitStack | None = None
        self._has_warned = False

    def files_for(self, target: Callable[[Plan], list[str]]) -> list[str]:
        """Record the tasks that the target depends on, and return its files for Snakemake."""
        try:
            return self._recorded_files_for(target)
        except LonghaulError:
            with suppress(LonghaulError, OSError):
                self._plan.withdraw()
            raise

    def _recorded_files_for(self, target: Callable[[Plan], list[str]]) -> list[str]:
        tasks = TaskCollector(Store(self._root)).by(self._plan, [target])
        labels = labels_with_upstream([*tasks.needed, *tasks.publishable])
        # Keep the earlier roots until planning succeeds, so an invalid config cannot drop them.
        if self._root.exists():
            self._try_to_record(lambda: self._record_config(labels, keep_earlier=True))
        files = self._plan.files_for(target)
        self._try_to_record(lambda: self._record_config(labels, keep_earlier=False))
        if self._plan.jobs.invocation.pending.intersection(files):
            self._try_to_record(lambda: self._record_command(tasks.needed))
        return files

    def _record_config(self, labels: dict[str, list[str]], *, keep_earlier: bool) -> None:
        if submitted.VARIABLE in os.environ and self._is_restart():
            return
        blank = self._config_source.blank_record(self._root)

        def changed() -> GcRoots | None:
            known = (gc_roots.read_roots(self._root, blank.id) or blank).asked
            earlier = known if keep_earlier else {}
            new = {title: sorted({*earlier.get(title, ()), *labels[title]}) for title in labels}
            return None if known | new == known else replace(blank, asked=known | new)

        # A command that finds everything recorded and done writes nothing.
        if changed():
            if owner := living_owner(Store(self._root).lock(NAMES)):
                print(f"Waiting for {owner}, which is changing {self._root}.", file=sys.stderr)
            with gc_roots.roots_lease(self._root):
                if record := changed():
                    record.write(self._root)

    def _is_restart(self) -> bool:
        """After a restart by `longhaul submit`, the config files are copies of recorded ones."""
        folder = os.environ[submitted.VARIABLE]
        return any(os.path.abspath(file).startswith(folder) for file in self._config_source.files)

    def _record_command(self, tasks: list[Source]) -> None:
        """The config may be edited, and its record replaced, while this command's jobs wait."""
        before = len(self._command_labels)
        for task in with_upstream(tasks):
            inputs = [_labels(earlier)[0] for earlier in task.input_tasks]
            self._command_labels[f"{task.stage} {task.label}"] = [*_labels(task), *inputs]
        if len(self._command_labels) == before:
            return
        with gc_roots.roots_lease(self._root):
            if self._leases is None:
                self._leases = ExitStack()
                self._leases.enter_context(leased(Store(self._root).lock(self._id)))
                atexit.register(self.end)
            replace(GcRoots.from_here(self._id, self._root), asked=self._command_labels).write(
                self._root
            )
            if folder := os.environ.get(submitted.VARIABLE):
                # Snakemake will restart in a SLURM job that is queued, or about to be.
                id, job_name = (
                    f"{gc_roots.JOB}-{Path(folder).name}",
                    f"longhaul.{Path(folder).name}",
                )
                gc_roots.record_job(self._root, id, job_name, self._command_labels)

    def end(self) -> None:
        if self._leases:
            self._leases.close()
            with suppress(OSError):
                gc_roots.roots_path(self._root, self._id).unlink()
            shutil.rmtree(Store(self._root).lock(self._id), ignore_errors=True)

    def _try_to_record(self, record: Callable[[], None]) -> None:
        """Only warn on failure, since a read-only store can still provide finished results."""
        try:
            record()
        except OSError as error:
            if not self._has_warned:
                print(
                    f"Warning: {self._root} cannot record which tasks this project uses "
                    f"({error.strerror}), so a `longhaul gc` elsewhere may remove them.",
                    file=sys.stderr,
                )
            self._has_warned = True


def _labels(task: Task) -> list[str]:
    own = gc_roots.task_label(task.stage, task.name, task.key)
    return [own, *(gc_roots.code_label(code.digest) for code in task.code)]


def _relative_to_project(file: str | Path) -> str:
    path = Path(os.path.realpath(file))
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
