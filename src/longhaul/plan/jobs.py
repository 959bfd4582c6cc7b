"""Which tasks need a job, and what Snakemake is told of each.

Snakemake deletes a job's outputs before it starts and after it fails, and trusts any that exist.
Neither suits a store that projects share and that gets purged. So a job's declared output is a
ticket, in a folder of this one command. A target needs a finished task as its receipt, which no
rule makes, and any other as its ticket, which does not exist yet. A job waits for tickets alone. A
killed command leaves no lock or incomplete output that the next one would meet.
"""

import shutil
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path
from typing import Any

from longhaul.config.resources import SPREAD, Resources, SiteResources
from longhaul.errors import LonghaulError
from longhaul.plan.reasons import why
from longhaul.plan.success import SUBJECT, SUCCESS, with_gates
from longhaul.plan.task import ONE_THREAD, LocalFile, Task
from longhaul.schema import Settings
from longhaul.store.description import FAULT_SUFFIX, Description, download_note, freeze, thaw
from longhaul.store.folders import Store
from longhaul.store.outdating import SOURCE_STAGES, Ancestry, Sources, source_digest
from longhaul.store.receipt import Receipt
from longhaul.store.results import INDEX, Results, originals

# How a job's last words end when it was stopped, and has not failed.
STOPPED = "The same command carries on."
# A failed or killed command leaves its folder, which a queued job of its own may still need.
ABANDONED_AFTER_S = 30 * 24 * 3600.0


class PlannedJob(Settings):
    message: str
    needs: tuple[str, ...] = ()  # earlier jobs' tickets
    resources: Resources = ONE_THREAD
    environment: str = "cpu"  # the file in envs/


class Jobs:
    def __init__(self, store: Store, state: Path, site: SiteResources, *, dry_run: bool) -> None:
        self._store, self._state, self._site, self.is_dry_run = store, state, site, dry_run
        self._folder = state / "runs" / uuid.uuid4().hex[:8]
        self._planned: dict[str, PlannedJob] = {}
        self._needed: dict[str, str] = {}
        self._results: dict[Path, Results] = {}
        self._at_the_site: dict[tuple[Any, ...], Resources] = {}
        # By key, the receipts of the purged tasks that are to come back from results/.
        self._copies: dict[str, Receipt] = {}
        # By key, the stage of each task that is to be made, and may outdate others.
        self._remade: dict[str, str] = {}
        # The tasks that are taken as done, each with the sources that it was made from.
        self._relied_on: dict[Task, Sources] = {}
        self._relied_on_before: dict[Task, Sources] = {}  # by targets that were planned earlier
        self.to_be_made: list[Task] = []
        self._indexes = cache(_indexes_in)

    @property
    def run(self) -> str:
        """The name of this command's folder of tickets."""
        return self._folder.name

    def need(self, task: Task) -> str:
        """The file to ask Snakemake for. Earlier tasks are needed only if this one must run."""
        if task.key not in self._needed:
            folder = self._store.folder(task.stage, task.name, task.key)
            done = (receipt := folder.finished()) and not self._may_be_outdated(task, receipt)
            self._needed[task.key] = str(folder.receipt_path) if done else self._plan(task)
            self.to_be_made += [] if done else [task]
            if not done and task.stage in SOURCE_STAGES:
                self._remade[task.key] = task.stage
        return self._needed[task.key]

    def reconsider(self) -> bool:
        """Whether to plan again: a task was taken as done before a source was found to be due."""
        if not any(map(self._may_change, self._relied_on.values())):
            return False
        self._relied_on_before |= self._relied_on
        self._needed, self._relied_on = {}, {}
        return True

    def outdated_meanwhile(self) -> list[Receipt]:
        """Once the jobs are over: the tasks that this command has needed, and that are outdated."""
        store, relied_on = Store(self._store.root), self._relied_on_before | self._relied_on
        taken = (task for task, sources in relied_on.items() if self._remade.keys() & sources)
        receipts = (
            store.folder(t.stage, t.name, t.key).receipt() for t in (*self.to_be_made, *taken)
        )
        return [receipt for receipt in receipts if receipt and store.outdates(receipt)]

    def failed_gates(self) -> set[str]:
        """The keys of the checks that this command has run, and that did not hold."""
        gates = (task for task in self.to_be_made if task.stage == SUCCESS or task.is_own_gate)
        faults = {t.key: self._folder / t.stage / f"{t.label}{FAULT_SUFFIX}" for t in gates}
        return {
            key
            for key, fault in faults.items()
            if fault.exists() and not fault.read_text("utf-8").endswith(STOPPED)
        }

    def ready(self, source: Task | LocalFile) -> list[str]:
        """The files to ask for: its own, and those of its and earlier tasks' open conditions."""
        own = self.need(source) if isinstance(source, Task) else str(source.require())
        return [own, *self._open_gates(source)]

    def show(
        self,
        name: str,
        folder: Path,
        needed: Sequence[Task],
        shown: Sequence[Task],
        after: Sequence[str] = (),
    ) -> str:
        """Have `folder` show the `needed` tasks, and any others of `shown` that have succeeded."""
        needs = [file for task in needed for file in self.ready(task)]
        tasks = [
            {"place": task.shown_in[1], **_reference(task)}
            | {
                "gates": [
                    _reference(gate)
                    for subject, gate in with_gates(task)
                    if task not in needed and gate is not subject
                ]
            }
            for task in shown
            if task.shown_in
        ]
        is_settled = not any(map(is_ticket, needs))
        if is_settled and self._results_in(folder).shows(
            originals(self._store, tasks), self._store
        ):
            return str(folder / INDEX)
        options = {"folder": str(folder), "tasks": tasks}
        why = f"copy this config's results to {folder}"
        return self.errand("show", name, why, options, (*needs, *after))

    def show_if_made(self, name: str, task: Task) -> list[str]:
        """For a task that is worth showing, and not worth making for that alone."""
        assert task.shown_in
        folder, is_coming = task.shown_in[0], self._is_to_be_made(task)
        is_stored = self._store.folder(task.stage, task.name, task.key).finished()
        if not (is_coming or is_stored or (folder / INDEX).exists()):
            return []
        return [self.show(name, folder, [task] * is_coming, [task])]

    def errand(
        self, stage: str, name: str, why: str, options: dict[str, Any], needs: Sequence[str]
    ) -> str:
        """A job that is no task: it has no key, and leaves nothing in the store."""
        job = PlannedJob(message=f"{stage} {name}: {why}", needs=_tickets(needs))
        return self._add(name, self._description(stage, name, options=options), job)

    def planned(self, run: str, name: str) -> PlannedJob:
        """What the rules need to know of the job whose ticket has these wildcards."""
        if name in self._planned:
            return self._planned[name]
        # This process only runs a job that another planned, whose earlier jobs are over.
        for path in (self._folder.parent / run).glob(f"*/{name}.json"):
            return PlannedJob.model_validate(thaw(path).schedule)
        raise LonghaulError(f"No job {name} was planned. Ask for a target, such as `all`.")

    def faults(self) -> list[str]:
        """What this command's jobs have reported. Two jobs may have met the same fault."""
        paths = self._folder.glob(f"*/*{FAULT_SUFFIX}")
        texts = (path.read_text(encoding="utf-8") for path in paths)
        return sorted({text.partition("\n")[0]: text for text in texts}.values())

    def forget(self) -> None:
        """Delete this command's tickets and descriptions, and those of commands long gone."""
        shutil.rmtree(self._folder, ignore_errors=True)
        for folder in self._folder.parent.glob("*"):
            with suppress(OSError):
                # A running job's log is linked here.
                paths = (path for path in (folder, *folder.rglob("*")) if path.exists())
                if all(time.time() - p.stat().st_mtime > ABANDONED_AFTER_S for p in paths):
                    shutil.rmtree(folder)

    def is_pending(self, task: Task) -> bool:
        return is_ticket(self.need(task))

    def _is_to_be_made(self, source: Task | LocalFile) -> bool:
        return isinstance(source, Task) and is_ticket(self._needed.get(source.key, ""))

    def _may_be_outdated(self, task: Task, receipt: Receipt) -> bool:
        """By what this command makes again. Should that give the same bytes, no work follows."""
        if task.stage == SUCCESS:
            return self._is_to_be_made(task.inputs[SUBJECT])
        sources = Ancestry(self._store.find).all_sources(receipt)
        if self._may_change(sources):
            return True
        self._relied_on[task] = sources
        return False

    def _may_change(self, sources: Sources) -> bool:
        # A download is nearly always held to its first bytes, and is not worth a wait in the queue.
        remade = (key for key in sources if self._remade.get(key, "download") != "download")
        return any(
            key not in self._copies or source_digest(self._copies[key]) != sources[key]
            for key in remade
        )

    def _copy_of(self, task: Task) -> tuple[Path, str, Receipt] | None:
        """A copy in results/ that can take the place of a purged task: its folder and place too."""
        self._copies.pop(task.key, None)
        if not task.shown_in:
            return None
        # Experiments may share a task.
        others = (f for f, text in self._indexes(task.shown_in[0].parent) if task.key in text)
        for folder in (task.shown_in[0], *others):
            for place, copy in self._results_in(folder).with_key(task.key):
                if not (self._store.outdates(copy) or self._may_be_outdated(task, copy)):
                    return folder, place, copy
        return None

    def _open_gates(self, source: Task | LocalFile) -> list[str]:
        files = []
        for subject, gate in with_gates(source):
            if isinstance(subject, LocalFile):
                is_there = not subject.absence
            elif subject is gate:
                # Once it has been fetched, its note or its receipt outlasts a purge of its file.
                folder = self._store.folder(gate.stage, gate.name, gate.key)
                is_there = not (folder.receipt() or download_note(self._state, gate.key).exists())
            else:
                folder = self._store.folder(subject.stage, subject.name, subject.key)
                is_there = self._is_to_be_made(subject) or bool(folder.finished())
            # What has been purged, and nothing needs, is not made again just to be checked.
            if is_there and self.is_pending(gate):
                files.append(self.need(gate))
        return list(dict.fromkeys(files))

    def _plan(self, task: Task) -> str:
        results = self._results_in(task.shown_in[0]) if task.shown_in else None
        title = f"{task.stage} {task.name}"
        description = self._description(
            task.stage,
            task.name,
            stage_version=task.version,
            scope=task.scope,
            key=task.key,
            identity=task.identity,
            settings=task.settings | task.layout,
            options=task.options,
        )
        if found := self._copy_of(task):
            self._copies[task.key] = found[2]
            copies = (str(found[0]), found[1])
            folder = self._store.folder(task.stage, task.name, task.key)
            lost = "found damaged" if folder.damage_path.exists() else "purged"
            job = PlannedJob(message=f"{title}: {lost}, so it comes back from {copies[0]}")
            return self._add(task.label, replace(description, copies=copies), job)
        message = f"{title}: {why(task, self._store, results.keys if results else ())}"
        if task.stage == SUCCESS:
            message = f"{title}: {task.options['label']} is to be checked"
        if task.stage == "train" and (twin := self._twin(task)):
            job = PlannedJob(message=f"{message} (the weights stay as they are)")
            return self._add(task.label, replace(description, options={"twin": twin}), job)

        for source in task.inputs.values():
            if isinstance(source, LocalFile):
                source.require()
        task.check()
        needs = [self.need(earlier) for earlier in task.earlier_tasks]
        needs += [file for source in task.inputs.values() for file in self._open_gates(source)]
        job = PlannedJob(
            message=message,
            needs=_tickets(needs),
            resources=task.resources if task.stage in SPREAD else task.resources.for_one_process(),
            environment="cuda" if _may_use_gpu(task) else "cpu",
        )
        inputs = {role: _reference(source) for role, source in task.inputs.items()}
        for code in () if self.is_dry_run else task.code:
            code.freeze(self._store.root)
        digests = [code.digest for code in task.code]
        return self._add(task.label, replace(description, inputs=inputs, code=digests), job)

    def _twin(self, task: Task) -> dict[str, Any] | None:
        """A finished task that differs only in layout, in the store or in results/."""
        namesakes = self._store.namesakes(task.stage, task.name)
        found = [(f.path, f.finished()) for f in namesakes if f.mentions(task.identity)]
        if task.shown_in:
            folder, place = task.shown_in
            found += [(folder / place, r) for r in self._results_in(folder).receipts_in(place)]
        for path, receipt in found:
            if receipt and receipt.identity == task.identity and not self._store.outdates(receipt):
                return {"folder": str(path), "receipt": asdict(receipt)}
        return None

    def _add(self, name: str, description: Description, job: PlannedJob) -> str:
        if (given := tuple(job.resources.given.items())) not in self._at_the_site:
            self._at_the_site[given] = job.resources.over(self._site)
        self._planned[name] = job = job.model_copy(update={"resources": self._at_the_site[given]})
        if not self.is_dry_run:
            schedule = job.model_dump(exclude={"needs"}) | {"resources": job.resources.given}
            frozen = replace(description, schedule=schedule)
            freeze(self._folder / description.stage / f"{name}.json", frozen)
        return str(self._folder / description.stage / f"{name}.done")

    def _description(self, stage: str, name: str, **rest: Any) -> Description:
        return Description(str(self._store.root), str(self._state), stage, name, **rest)

    def _results_in(self, folder: Path) -> Results:
        if folder not in self._results:
            self._results[folder] = Results(folder)
        return self._results[folder]


def _indexes_in(results: Path) -> list[tuple[Path, str]]:
    """As text, which is far quicker to search than to parse."""
    found = []
    for index in results.glob(f"*/{INDEX}"):
        with suppress(OSError):
            found.append((index.parent, index.read_text("utf-8", "replace")))
    return found


def is_ticket(file: str) -> bool:
    return file.endswith(".done")


def _tickets(files: Sequence[str]) -> tuple[str, ...]:
    """Snakemake fails a job whose input is dated later than its end, as a store's clock may do."""
    return tuple(dict.fromkeys(filter(is_ticket, files)))


def _may_use_gpu(task: Task) -> bool:
    device = task.options.get("device", "cpu")
    return bool(task.resources.gpus) or device == "cuda" or (device == "auto" and _has_driver())


@cache
def _has_driver() -> bool:
    return shutil.which("nvidia-smi") is not None


def _reference(source: Task | LocalFile) -> dict[str, Any]:
    if isinstance(source, LocalFile):
        kind = "folder" if source.listing else "path"
        found = {"identity": source.identity, kind: str(source.path), "sha256": source.sha256}
        return found | ({"linked": dict(source.linked)} if source.linked else {})
    return {
        "identity": source.identity,
        "stage": source.stage,
        "name": source.name,
        "key": source.key,
    }
