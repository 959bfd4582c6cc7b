"""Deciding which tasks need a job.

The store decides, by keys and receipts, and never Snakemake by file times. A task's job is known
by its output: the project's copy of the receipt, in `.snakemake/longhaul/receipts/`. The receipt
itself cannot be the output, since projects share a store and Snakemake may delete outputs.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any

from longhaul.config.resources import Resources, SiteResources
from longhaul.plan.invocation import STOPPED, Invocation
from longhaul.plan.reasons import why
from longhaul.plan.success import SUBJECT, SUCCESS, success_checks_of
from longhaul.plan.task import ONE_THREAD, LocalFile, Task
from longhaul.store.description import Description, download_note, run_id
from longhaul.store.folders import Store, TaskFolder
from longhaul.store.receipt import Receipt
from longhaul.store.results import INDEX, Results
from longhaul.store.staleness import Ancestry, Sources, source_digest


class Jobs:
    def __init__(self, store: Store, site: SiteResources, invocation: Invocation) -> None:
        self.store, self._site, self.invocation = store, site, invocation
        # Whether --forcerun names the job with this output. None if nothing is forced.
        self.is_forced: Callable[[str], bool] | None = None
        self.tasks: dict[str, Task] = {}  # by output, finished or not
        self.labels: dict[str, str] = {}  # the outputs, by the wildcard {task}
        self._outputs: dict[str, str] = {}  # by key
        self._decided: set[str] = set()  # keys
        self._results: dict[Path, Results] = {}
        self._resources: dict[tuple[Any, ...], dict[str, Any]] = {}
        # By key, the receipts of the purged tasks that are to be restored from results/.
        self._restored: dict[str, Receipt] = {}
        # By key, the stage of each pending task that may give other bytes, and so outdate others.
        self._changing: dict[str, str] = {}
        # The tasks that are taken as finished, each with the sources that it was made from.
        self._relied_on: dict[Task, Sources] = {}
        self._indexes = cache(_indexes_in)

    def need(self, task: Task) -> str:
        """Plan a job unless the task is finished, and return its output.

        Upstream tasks are planned only if this one has to run, so their purge costs nothing.
        """
        output = self.output_of(task)
        if task.key not in self._decided:
            receipt, is_forced = self.folder(task).finished(), self._is_forced(task)
            if is_forced or not receipt or self._may_be_outdated(task, receipt):
                replaces = run_id(receipt) if receipt and is_forced else None
                self._plan(self.tasks[output], replaces)
                if not task.declared.deterministic:
                    self._changing[task.key] = task.stage
            self._decided.add(task.key)
        return output

    def ready(self, source: Task | LocalFile) -> list[str]:
        """The outputs to wait for before `source` may be used: its own, and its prerequisites'."""
        if isinstance(source, LocalFile):
            source.require()
            return self._prerequisites(source)
        return [self.need(source), *self._prerequisites(source)]

    def is_pending(self, task: Task) -> bool:
        return self.need(task) in self.invocation.pending

    def is_scheduled(self, source: Task | LocalFile) -> bool:
        """As `is_pending`, but it plans nothing."""
        return isinstance(source, Task) and self._outputs.get(source.key) in self.invocation.pending

    @property
    def scheduled(self) -> list[Task]:
        return [task for output, task in self.tasks.items() if output in self.invocation.pending]

    def reconsider(self) -> bool:
        """Whether to plan again: a task was taken as finished, and its source will be rerun."""
        if not any(map(self._may_change, self._relied_on.values())):
            return False
        self._decided, self._relied_on = set(), {}
        return True

    def outdated_meanwhile(self) -> list[Receipt]:
        """After the last job: the receipts that this command has used, and that are outdated."""
        store = Store(self.store.root)
        used = (t for t, sources in self._relied_on.items() if self._changing.keys() & sources)
        receipts = (
            store.folder(t.stage, t.name, t.key).receipt() for t in (*self.scheduled, *used)
        )
        return [receipt for receipt in receipts if receipt and store.outdates(receipt)]

    def failed_checks(self) -> set[str]:
        """The keys of the success checks that this command has run, and that failed."""
        success_checks = (
            task for task in self.scheduled if task.stage == SUCCESS or task.blocks_downstream
        )
        errors = {
            task.key: self.invocation.error_of(self.output_of(task)) for task in success_checks
        }
        return {key for key, error in errors.items() if error and not error.endswith(STOPPED)}

    def output_of(self, task: Task) -> str:
        """Tasks with one key share a job, under the first one's name."""
        if task.key not in self._outputs:
            output = f"{self.invocation.receipts}/{task.stage}/{task.label}.json"
            self._outputs[task.key], self.tasks[output] = output, task
            self.labels[task.label] = output
        return self._outputs[task.key]

    def upstream(self, output: str) -> dict[str, str]:
        """By role, the inputs of a task that has no job to run. Only --dag and its like show them.

        Snakemake would rerun a job whose input is about to be made, so those are left out.
        """
        sources = self.tasks[output].inputs
        success_checks = (each.success_check for each in sources.values() if each.success_check)
        tasks = {role: each for role, each in sources.items() if isinstance(each, Task)}
        return with_checks(
            {r: self.output_of(t) for r, t in tasks.items() if not self._is_awaited(t)},
            (
                self.output_of(success_check)
                for success_check in success_checks
                if not self._is_awaited(success_check)
            ),
        )

    def folder(self, task: Task) -> TaskFolder:
        return self.store.folder(task.stage, task.name, task.key)

    def results_in(self, folder: Path) -> Results:
        if folder not in self._results:
            self._results[folder] = Results(folder)
        return self._results[folder]

    def describe(
        self, stage: str, name: str, resources: Resources = ONE_THREAD, **rest: Any
    ) -> Description:
        if (given := tuple(resources.given.items())) not in self._resources:
            self._resources[given] = resources.over(self._site).given
        schedule = {"resources": self._resources[given], "environment": "cpu"}
        store, state = str(self.store.root), str(self.invocation.state)
        return Description(store, state, stage, name, schedule=schedule, **rest)

    def _is_awaited(self, task: Task) -> bool:
        return self.is_scheduled(task) and not self.folder(task).finished()

    def _is_forced(self, task: Task) -> bool:
        return self.is_forced is not None and self.is_forced(self.output_of(task))

    def _may_be_outdated(self, task: Task, receipt: Receipt) -> bool:
        """Whether a source of it is rerun. If that gives the same bytes, its job does nothing."""
        if task.stage == SUCCESS:
            return self.is_scheduled(task.inputs[SUBJECT])
        sources = Ancestry(self.store.find).all_sources(receipt)
        if self._may_change(sources):
            return True
        self._relied_on[task] = sources
        return False

    def _may_change(self, sources: Sources) -> bool:
        # A download must nearly always repeat its first bytes, so nothing is queued on its account.
        rerun = (key for key in sources if self._changing.get(key, "download") != "download")
        return any(
            key not in self._restored or source_digest(self._restored[key]) != sources[key]
            for key in rerun
        )

    def _prerequisites(self, source: Task | LocalFile) -> list[str]:
        """The outputs of forced upstream tasks, and of success checks that are still to pass."""
        upstream = _with_upstream(source) if self.is_forced else ()
        outputs = [self.need(task) for task in upstream if self._is_forced(task)]
        for subject, success_check in success_checks_of(source):
            if isinstance(subject, LocalFile):
                is_there = not subject.absence
            elif subject is success_check:
                # Once it has been fetched, its note or its receipt outlasts a purge of its file.
                note = download_note(self.invocation.state, success_check.key)
                is_there = not (self.folder(success_check).receipt() or note.exists())
            else:
                is_there = self.is_scheduled(subject) or bool(self.folder(subject).finished())
            # A purged task that nothing needs is not rerun just to be checked.
            if is_there and (
                self.is_pending(success_check) or success_check is source.success_check
            ):
                outputs.append(self.need(success_check))
        return list(dict.fromkeys(outputs))

    def _plan(self, task: Task, replaces: str | None) -> None:
        title, is_forced = f"{task.stage} {task.name}", self._is_forced(task)
        self._restored.pop(task.key, None)
        if not is_forced and (found := self._published_copy(task)):
            folder, place, self._restored[task.key] = found
            lost = "found damaged" if self.folder(task).damage_path.exists() else "purged"
            message = f"{title}: {lost}, so it comes back from {folder}"
            return self._add(task, message=message, copies=(str(folder), place))
        message = f"{title}: {'forced' if replaces else self._reason(task)}"
        if (
            task.declared.copies_other_layout
            and not is_forced
            and (other := self._in_other_layout(task))
        ):
            message += " (the weights stay as they are)"
            return self._add(task, message=message, options={"twin": other})

        for source in task.inputs.values():
            if isinstance(source, LocalFile):
                source.require()
        task.check()
        needs = with_checks(
            {role: self.need(each) for role, each in task.inputs.items() if isinstance(each, Task)},
            (output for source in task.inputs.values() for output in self._prerequisites(source)),
        )
        for code in () if self.invocation.is_dry_run else task.code:
            code.freeze(self.store.root)
        return self._add(
            task,
            task.resources if task.declared.distributed else task.resources.for_one_process(),
            "cuda" if _may_use_gpu(task) else "cpu",
            message=message,
            needs=needs,
            inputs={role: reference(source) for role, source in task.inputs.items()},
            code=[code.digest for code in task.code],
            replaces=replaces,
        )

    def _add(
        self, task: Task, resources: Resources = ONE_THREAD, environment: str = "cpu", **rest: Any
    ) -> None:
        description = self.describe(
            task.stage,
            task.name,
            resources,
            stage_version=task.version,
            scope=task.scope,
            key=task.key,
            identity=task.identity,
            settings=task.settings | task.layout,
            output=self.output_of(task),
            **{"options": task.options} | rest,
        )
        schedule = description.schedule | {"environment": environment}
        self.invocation.add(replace(description, schedule=schedule), task.label)

    def _reason(self, task: Task) -> str:
        if task.stage == SUCCESS:
            return f"{task.options['label']} is to be checked"
        return why(
            task, self.store, self.results_in(task.publish_to[0]).keys if task.publish_to else ()
        )

    def _published_copy(self, task: Task) -> tuple[Path, str, Receipt] | None:
        """A copy in results/ that can restore a purged task: its folder, subfolder and receipt."""
        if not task.publish_to:
            return None
        # Experiments may share a task. Their indexes are read only if its own folder has no copy.
        own = task.publish_to[0]
        others = (f for root in [own.parent] for f, text in self._indexes(root) if task.key in text)
        for folder in chain([own], others):
            for place, copy in self.results_in(folder).with_key(task.key):
                if not (self.store.outdates(copy) or self._may_be_outdated(task, copy)):
                    return folder, place, copy
        return None

    def _in_other_layout(self, task: Task) -> dict[str, Any] | None:
        """A finished task that differs only in layout, in the store or in results/."""
        same_name = self.store.folders_named(task.stage, task.name)
        found = [(f.path, f.finished()) for f in same_name if f.receipt_contains(task.identity)]
        if task.publish_to:
            folder, place = task.publish_to
            found += [(folder / place, r) for r in self.results_in(folder).receipts_in(place)]
        for path, receipt in found:
            if receipt and receipt.identity == task.identity and not self.store.outdates(receipt):
                return {"folder": str(path), "receipt": asdict(receipt)}
        return None


def with_checks(inputs: dict[str, str], prerequisites: Iterable[str]) -> dict[str, str]:
    """A job's `needs`: its inputs by role, and the outputs that it only waits for."""
    known = set(inputs.values())
    others = dict.fromkeys(each for each in prerequisites if each not in known)
    return inputs | {f"check {number}": output for number, output in enumerate(others, 1)}


def reference(source: Task | LocalFile) -> dict[str, Any]:
    """How a description names an input."""
    if isinstance(source, LocalFile):
        kind = "folder" if source.listing else "npz" if source.is_plain_npz else "path"
        found = {"identity": source.identity, kind: str(source.path), "sha256": source.sha256}
        return found | ({"linked": dict(source.linked)} if source.linked else {})
    return {
        "identity": source.identity,
        "stage": source.stage,
        "name": source.name,
        "key": source.key,
    }


def _with_upstream(source: Task | LocalFile) -> Iterator[Task]:
    left, seen = [source], set()
    while left:
        if isinstance(task := left.pop(), Task) and task.key not in seen:
            seen.add(task.key)
            left += task.inputs.values()
            yield task


def _indexes_in(results: Path) -> list[tuple[Path, str]]:
    """Each results folder's index as text, which is far quicker to search than to parse."""
    found = []
    for index in results.glob(f"*/{INDEX}"):
        with suppress(OSError):
            found.append((index.parent, index.read_text("utf-8", "replace")))
    return found


def _may_use_gpu(task: Task) -> bool:
    device = task.options.get("device", "cpu")
    return bool(task.resources.gpus) or device == "cuda" or (device == "auto" and has_gpu_driver())


@cache
def has_gpu_driver() -> bool:
    return shutil.which("nvidia-smi") is not None
