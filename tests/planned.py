"""Running what a config plans in this process, where Snakemake would add only its seconds."""

from dataclasses import replace
from pathlib import Path

import yaml

from longhaul import durable, registry
from longhaul.config.load import load_config
from longhaul.importing import import_object
from longhaul.job import Job, open_inputs
from longhaul.plan.invocation import Invocation
from longhaul.plan.targets import Plan
from longhaul.preemption import Preemption
from longhaul.stages.publish import publish
from longhaul.stages.report import write_report
from longhaul.stages.runner import _input_record
from longhaul.stages.samples import open_samples
from longhaul.store.description import PUBLISH, REPORT, read_description
from longhaul.store.folders import Store
from longhaul.store.lease import Lease
from longhaul.store.receipt import Receipt, write_receipt
from tests.project import nested


def plan_of(config, state, dry_run=False):
    return Plan(config, Invocation(state, dry_run=dry_run))


def in_order(plan, outputs, seen=None):
    """The pending jobs behind those outputs, in an order that they can run in."""
    invocation, seen = plan.jobs.invocation, set() if seen is None else seen
    for output in outputs:
        if output in invocation.pending and output not in seen:
            seen.add(output)
            yield from in_order(plan, invocation.jobs[output].needs.values(), seen)
            yield invocation.jobs[output]


def run_jobs(plan, outputs, run_task):
    """Stands in for Snakemake. `run_task` is given each task's description, and its file."""
    finished = vars(plan).setdefault("finished_jobs", set())
    for job in in_order(plan, outputs, set(finished)):
        description = read_description(path := plan.jobs.invocation.description_path(job.output))
        if description.stage == PUBLISH:
            publish(description)
        elif description.stage == REPORT:
            write_report(description)
        else:
            run_task(description, path)
        finished.add(job.output)


class Planned:
    def __init__(self, folder, config):
        self.folder, self.store = Path(folder), Path(folder, "store")
        self.config = {"store": str(self.store), "results": str(self.folder / "results")} | config
        self.folder.mkdir(exist_ok=True)
        self.ran = []  # the last command's receipts

    def plan(self, over=None):
        files = [self.folder / "config.yaml", self.folder / "over.yaml"]
        for path, values in zip(files, (self.config, nested(over or {})), strict=True):
            path.write_text(yaml.safe_dump(values, sort_keys=False))
        return plan_of(load_config(files), self.folder / "state")

    def run(self, target, name, over=None, **options):
        """`target` is a method of Plan."""
        plan, self.ran = self.plan(over), []
        self._run(plan, plan.files_for(lambda plan: getattr(plan, target)(name)), **options)
        return self.ran

    def samples(self, experiment, over=None, threads=1, place=None):
        """What the experiment trains on, by split; or all that it infers on in a further place."""
        plan, self.ran = self.plan(over), []
        tasks = plan.experiments[experiment]
        task = (tasks.infer(place) if place else tasks.train).inputs["samples"]
        self._run(plan, [plan.jobs.need(task)], threads=threads)
        reader = plan.jobs.describe("train", experiment, options=tasks.train.options)
        inputs = {"samples": {"stage": task.stage, "name": task.name, "key": task.key}}
        job = self._job(replace(reader, inputs=inputs), threads)
        whole = open_samples(job)
        return whole if place else {split: open_samples(job, split) for split in whole.splits}

    def _run(self, plan, needs, threads=1, preemption=None):
        run_jobs(plan, needs, lambda task, _: self._do(self._job(task, threads, preemption)))

    def _job(self, description, threads, preemption=None):
        store = Store(self.store)
        folder = store.folder(description.stage, description.name, description.key)
        inputs, lease = open_inputs(description, store), Lease(self.folder / "no lease", 0)
        return Job(description, store, folder, inputs, lease, threads, preemption or Preemption())

    def _do(self, job):
        job.folder.work.mkdir(parents=True, exist_ok=True)
        outcome = import_object(registry.stage(job.description.stage).run)(job)
        outputs = {
            path.relative_to(job.folder.path).as_posix(): {
                "size": path.stat().st_size,
                "sha256": sha256 or durable.file_digest(path),
            }
            for path, sha256 in sorted(outcome.outputs.items())
        }
        copied = ("stage", "stage_version", "name", "key", "identity", "settings")
        known = {name: getattr(job.description, name) for name in copied}
        known["inputs"] = {role: _input_record(job, role) for role in job.inputs}
        self.ran.append(
            Receipt(**known, outputs=outputs, facts=outcome.facts, run={"finished": ""})
        )
        write_receipt(job.folder.receipt_path, self.ran[-1], job.guard)
