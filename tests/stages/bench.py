"""Plans run by the real runner, in this process or as a job's own, with no Snakemake."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

import longhaul
from longhaul.cluster.clock import Clock
from longhaul.errors import LonghaulError
from longhaul.stages.launch import Launch
from longhaul.stages.runner import run_task
from tests.planned import Planned, run_jobs
from tests.project import REPOSITORY


def stage(name, command, **rest):
    return {"name": name, "command": command, **rest}


def until(condition, timeout_s=60):
    give_up_at_s = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < give_up_at_s
        time.sleep(0.02)


class Bench(Planned):
    """Commands may append words to $TRACE, which lies outside the store."""

    def __init__(self, folder):
        super().__init__(folder, {})
        self.clock, self.container = Clock(), ()

    def stages(self, *stages, **rest):
        """Make these the experiment `e`."""
        self.config["experiments"] = {"e": {"run": list(stages), **rest}}
        return self

    def run(self, target="run", name="e", over=None):
        """The tasks that were run, as "stage name"."""
        return super().run(target, name, over)

    def error(self, *arguments, **options):
        with pytest.raises(LonghaulError) as caught:
            self.run(*arguments, **options)
        return str(caught.value)

    def start(self):
        """The job of the one stage that is to be run."""
        plan = self.plan()
        (output,) = [plan.jobs.need(task) for task in plan.runs["e"].tasks.values()]
        path = plan.jobs.invocation.description_path(output)
        job = [REPOSITORY / "scripts" / "job.py", Path(longhaul.__file__).parent, path]
        return subprocess.Popen([sys.executable, *job, "--log", "log"], start_new_session=True)

    @property
    def trace(self):
        path = self.folder / "trace"
        return path.read_text().split() if path.exists() else []

    def result(self, name):
        return (self.folder / "results" / "e" / name).read_text()

    def task(self, stage, name="*"):
        (folder,) = self.store.glob(f"{stage}/{name}-*")
        return folder

    def _run(self, plan, needs):
        def run(task, path):
            self.ran.append(f"{task.stage} {task.name}")
            run_task(task, Launch(path, container=self.container), self.clock, lambda log: None)

        run_jobs(plan, needs, run)
