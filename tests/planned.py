"""Running what a config plans in this process, where Snakemake would add only its seconds."""

from dataclasses import replace
from importlib import import_module
from pathlib import Path

import yaml

from longhaul import durable
from longhaul.config.load import load_config
from longhaul.pacing import Pace
from longhaul.plan.targets import Plan
from longhaul.stages.job import Job, open_inputs
from longhaul.stages.report import write_report
from longhaul.stages.runner import _input_record
from longhaul.stages.samples import open_samples
from longhaul.stages.show import show
from longhaul.store.description import thaw
from longhaul.store.folders import Store
from longhaul.store.lease import Lease
from longhaul.store.receipt import Receipt, write_receipt
from tests.project import nested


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
        return Plan(load_config(files), self.folder / "state", dry_run=False)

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
        reader = plan.jobs._description("train", experiment, options=tasks.train.options)
        inputs = {"samples": {"stage": task.stage, "name": task.name, "key": task.key}}
        job = self._job(replace(reader, inputs=inputs), threads)
        whole = open_samples(job)
        return whole if place else {split: open_samples(job, split) for split in whole.splits}

    def _run(self, plan, needs, threads=1, pace=None):
        for ticket in map(Path, needs):
            if ticket.exists():
                continue
            self._run(plan, plan.jobs.planned("", ticket.stem).needs, threads, pace)
            description = thaw(ticket.with_suffix(".json"))
            if description.stage == "show":
                show(description)
            elif description.stage == "report":
                write_report(description)
            else:
                self._do(self._job(description, threads, pace))
            ticket.touch()

    def _job(self, description, threads, pace=None):
        store = Store(self.store)
        folder = store.folder(description.stage, description.name, description.key)
        inputs, lease = open_inputs(description, store), Lease(self.folder / "no lease", 0)
        return Job(description, store, folder, inputs, lease, threads, pace or Pace())

    def _do(self, job):
        job.folder.work.mkdir(parents=True, exist_ok=True)
        outcome = import_module(f"longhaul.stages.{job.description.stage}").run(job)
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
