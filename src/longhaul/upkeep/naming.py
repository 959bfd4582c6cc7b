"""A command records in the store what it names, before it looks which of that is done."""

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
from longhaul.plan.asking import Asked, Source, with_earlier
from longhaul.plan.jobs import is_ticket
from longhaul.plan.targets import Plan
from longhaul.plan.task import Task
from longhaul.schema import checksum
from longhaul.store import names
from longhaul.store.folders import NAMES, Store
from longhaul.store.lease import leased, living_owner
from longhaul.store.names import Names

USUAL_SNAKEFILE = "Snakefile"


@dataclass(frozen=True)
class Variant:
    """One way of giving a project its config. Each has a record of its own."""

    files: Sequence[str | Path] = ()
    overrides: Mapping[str, Any] = field(default_factory=dict)
    module: str | None = None
    snakefile: str | Path = USUAL_SNAKEFILE

    def blank_record(self, store: Path) -> Names:
        place, files = names.project_place(store), list(map(_from_the_project, self.files))
        # Two containers may each see a project of their own at one path.
        inode = os.stat(".").st_ino if os.path.isabs(place) else None
        snakefile = _from_the_project(self.snakefile)
        others = [snakefile] * (snakefile != _from_the_project(USUAL_SNAKEFILE))
        tag = checksum([place, inode, files, dict(self.overrides), self.module, *others])[:8]
        blank = Names.from_here(f"{names.CONFIG}-{tag}", store)
        keys = sorted(self.overrides)
        blank = replace(blank, snakefile=snakefile if others else None)
        return replace(blank, config_files=files, config_keys=keys, module=self.module)


def all_the_way_up(sources: Iterable[Source]) -> dict[str, list[str]]:
    """As a config's record has them. A later version of a task takes the earlier one's place."""
    asked: dict[str, list[str]] = {}
    # Of a user's own file, the store holds only its gate.
    tasks = (each if isinstance(each, Task) else each.gate for each in sources)
    for task in {(task.name, task.key): task for task in tasks if task}.values():
        labels = asked.setdefault(f"{task.stage} {task.name}", [])
        labels += [label for each in with_earlier([task]) for label in _labels(each)]
    return {title: sorted(set(labels)) for title, labels in asked.items()}


class Naming:
    """For one real command. A dry run records nothing."""

    def __init__(self, plan: Plan, store: str, variant: Variant) -> None:
        self._plan, self._root, self._variant = plan, Path(store).expanduser(), variant
        self._id = f"{names.COMMAND}-{uuid.uuid4().hex[:8]}"
        self._asked: dict[str, list[str]] = {}
        self._held: ExitStack | None = None
        self._has_warned = False

    def files_for(self, target: Callable[[Plan], list[str]]) -> list[str]:
        """The files to ask Snakemake for, with all that the target stands on recorded."""
        try:
            return self._recorded_files_for(target)
        except LonghaulError:
            with suppress(LonghaulError, OSError):
                self._plan.withdraw()
            raise

    def _recorded_files_for(self, target: Callable[[Plan], list[str]]) -> list[str]:
        asked = Asked(Store(self._root)).by(self._plan, [target])
        named = all_the_way_up([*asked.needed, *asked.shown])
        # A config that turns out to be at fault must not cost what the last sound one named.
        if self._root.exists():
            self._trying(lambda: self._record_config(named, keep_earlier=True))
        files = self._plan.files_for(target)
        self._trying(lambda: self._record_config(named, keep_earlier=False))
        if any(map(is_ticket, files)):
            self._trying(lambda: self._record_command(asked.needed))
        return files

    def _record_config(self, named: dict[str, list[str]], *, keep_earlier: bool) -> None:
        if submitted.VARIABLE in os.environ and self._is_a_later_start():
            return
        blank = self._variant.blank_record(self._root)

        def changed() -> Names | None:
            known = (names.read_names(self._root, blank.id) or blank).asked
            earlier = known if keep_earlier else {}
            new = {title: sorted({*earlier.get(title, ()), *named[title]}) for title in named}
            return None if known | new == known else replace(blank, asked=known | new)

        # A command that finds everything recorded and done writes nothing.
        if changed():
            if owner := living_owner(Store(self._root).lock(NAMES)):
                print(f"Waiting for {owner}, which is changing {self._root}.", file=sys.stderr)
            with names.naming(self._root):
                if record := changed():
                    record.write(self._root)

    def _is_a_later_start(self) -> bool:
        """Then the config files are copies, and their originals have had their record."""
        folder = os.environ[submitted.VARIABLE]
        return any(os.path.abspath(file).startswith(folder) for file in self._variant.files)

    def _record_command(self, tasks: list[Source]) -> None:
        """The config may be edited, and its record replaced, while this command's jobs wait."""
        before = len(self._asked)
        for task in with_earlier(tasks):
            inputs = [_labels(earlier)[0] for earlier in task.earlier_tasks]
            self._asked[f"{task.stage} {task.label}"] = [*_labels(task), *inputs]
        if len(self._asked) == before:
            return
        with names.naming(self._root):
            if self._held is None:
                self._held = ExitStack()
                self._held.enter_context(leased(Store(self._root).lock(self._id)))
                atexit.register(self.end)
            replace(Names.from_here(self._id, self._root), asked=self._asked).write(self._root)
            if folder := os.environ.get(submitted.VARIABLE):
                # It will start again in a job that is now queued, or about to be.
                id, job_name = f"{names.JOB}-{Path(folder).name}", f"longhaul.{Path(folder).name}"
                names.record_job(self._root, id, job_name, self._asked)

    def end(self) -> None:
        if self._held:
            self._held.close()
            with suppress(OSError):
                names.names_path(self._root, self._id).unlink()
            shutil.rmtree(Store(self._root).lock(self._id), ignore_errors=True)

    def _trying(self, record: Callable[[], None]) -> None:
        """A store that cannot be written to still serves what is done."""
        try:
            record()
        except OSError as error:
            if not self._has_warned:
                print(
                    f"Warning: {self._root} cannot record what this project names "
                    f"({error.strerror}), so a `longhaul gc` elsewhere may remove that.",
                    file=sys.stderr,
                )
            self._has_warned = True


def _labels(task: Task) -> list[str]:
    own = names.task_label(task.stage, task.name, task.key)
    return [own, *(names.code_label(code.digest) for code in task.code)]


def _from_the_project(file: str | Path) -> str:
    path = Path(os.path.realpath(file))
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
