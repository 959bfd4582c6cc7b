"""A project whose commands and jobs run in this process, where Snakemake would add only seconds."""

import io
import json
import subprocess
import sys
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from unittest import mock

import yaml

from longhaul import cli
from longhaul.cluster.clock import Clock
from longhaul.config.load import load_config
from longhaul.errors import LonghaulError
from longhaul.maintenance.gc_roots import ConfigSource, RootRecorder
from longhaul.maintenance.project import CONFIG, STATE
from longhaul.plan.selection import select_targets
from longhaul.stages.launch import Launch
from longhaul.stages.runner import run_task
from longhaul.store import digests
from longhaul.store.description import ERROR_SUFFIX
from longhaul.store.folders import Store
from longhaul.store.lease import leased
from tests.planned import plan_of, run_jobs
from tests.project import Project, Run, nested

LR = "experiments.star.train.lr"


def snapshot(folder):
    return {path: path.lstat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def flip_a_bit(path):
    """In place, so that all its names share the damage."""
    with path.open("r+b") as stream:
        stream.seek(path.stat().st_size // 2)
        byte = stream.read(1)
        stream.seek(-1, 1)
        stream.write(bytes([byte[0] ^ 1]))


class Site(Project):
    def linked_copy(self, folder):
        """With the hard links that the store has."""
        subprocess.run(["cp", "-a", self.folder, folder], check=True)
        return Site(folder)

    def edit(self, values, file=CONFIG):
        path = self.folder / file
        config = yaml.safe_load(path.read_text()) if path.exists() else {}
        path.write_text(yaml.safe_dump(_merged(config, nested(values))))

    @contextmanager
    def planned(self, target, *files):
        """A command that has planned its jobs. It gives a function that runs them."""
        with chdir(self.folder):
            config = load_config([CONFIG, *files])
            plan = plan_of(config, STATE)
            naming = RootRecorder(plan, config.store, ConfigSource(files))
            needs = naming.files_for(*select_targets(plan, [target]))

        def run():
            with chdir(self.folder):
                plan.withdraw()
                try:
                    stages = self._run(plan, needs)
                except LonghaulError:
                    plan.withdraw()
                    raise
                plan.finish()
                return stages

        try:
            yield run
        finally:
            with chdir(self.folder):
                naming.end()

    def make(self, target, *files):
        """Returns the stages that had a job."""
        with self.planned(target, *files) as run:
            return sorted(set(run()))

    def _run(self, plan, needs):
        stages = []

        def run(task, path):
            try:
                run_task(task, Launch(path), Clock(), lambda _: None)
            except LonghaulError as error:
                path.with_suffix(ERROR_SUFFIX).write_text(str(error))
                raise
            stages.append(task.stage)

        run_jobs(plan, needs, run)
        return stages

    def longhaul(self, *arguments):
        output = io.StringIO()
        with (
            chdir(self.folder),
            redirect_stdout(output),
            redirect_stderr(output),
            mock.patch.object(sys, "argv", ["longhaul", *map(str, arguments)]),
            mock.patch.object(digests, "_in_memory", {}),
        ):
            return Run(cli.main(), output.getvalue())

    def says(self, *arguments, code=0):
        run = self.longhaul(*arguments)
        assert run.code == code, run.output
        return run.output

    def status(self, *arguments):
        tasks = json.loads(self.says("status", "--json", *arguments))["tasks"]
        return {f"{task['stage']} {task['name']}": task for task in tasks}

    def states(self, *arguments):
        """Of the tasks that are not done."""
        tasks = self.status(*arguments)
        return {title: task["state"] for title, task in tasks.items() if task["state"] != "done"}

    def at_work_on(self, key):
        return leased(Store(self.store).lock(key))

    def count(self, stage):
        return len(list(self.store.glob(f"{stage}/*")))


def _merged(base, over):
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _merged(base.get(key), value) for key, value in over.items()}
