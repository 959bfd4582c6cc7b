"""A small training, watched step by step, on a cluster or without one."""

import csv
import json
import subprocess
import threading
from collections import namedtuple
from pathlib import Path

import torch

from tests import scans
from tests.cluster.slurm import wait_for
from tests.maintenance.site import Site
from tests.project import Project, Run, kill

PROBE = str(Path(__file__).with_name("probe"))
EPOCHS, STEPS = 12, 120
TRAIN, RESOURCES = "experiments.star.train", "experiments.star.resources"

Step = namedtuple("Step", "time pid parent_pid rank node")


def sharded(folder):
    """A project that has only its training left to do."""
    (folder / "scan.npz.bz2").write_bytes(scans.packed(scans.members()))
    config = scans.miniature({"path": "scan.npz.bz2"})
    config["experiments"]["star"]["train"]["epochs"] = EPOCHS
    project = Project.create(folder, config)
    Site(folder).make("shard_star")
    # A lease is released by its file's time, so a copy would pass for held by this living process.
    for claim in list(folder.rglob("*.claim")):
        claim.unlink()
    return project


class Command:
    """One typed command, whose output can be read while it runs."""

    def __init__(self, process):
        self.process, self.output = process, ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout:
            self.output += line

    def until(self, condition, timeout_s=240):
        """Fails at once if the command ends first."""

        def is_met():
            has_ended = self.process.poll() is not None
            value = condition()
            assert value or not has_ended, self.output
            return value

        return wait_for(is_met, timeout_s)

    def says(self, text):
        self.until(lambda: text in self.output)

    def end(self, timeout_s=400):
        try:
            self.process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            raise AssertionError(self.output) from None
        self._reader.join(10)
        return Run(self.process.returncode, self.output)


class Study:
    def __init__(self, project, cluster=None):
        self.project, self.cluster, self._commands = project, cluster, []
        self.folder = project.folder

    def type(self, *arguments, env=(), **options):
        env = {"PYTHONPATH": PROBE} | (self.cluster.env if self.cluster else {}) | dict(env)
        self._commands.append(Command(self.project.start(*arguments, env=env, **options)))
        return self._commands[-1]

    def train(self, over=None, **options):
        profile = "slurm" if self.cluster else "local"
        return self.type("--profile", profile, "train_star", over=over, **options)

    def close(self):
        for command in self._commands:
            if command.process.poll() is None:
                kill(command.process)

    def slow_down(self, seconds=1.0, after_steps=0):
        (self.folder / "slow").write_text(f"{seconds} {after_steps}")

    def speed_up(self):
        (self.folder / "slow").unlink()

    def steps(self, rank=0):
        path = self.folder / "steps.txt"
        rows = map(str.split, path.read_text().splitlines() if path.exists() else [])
        steps = [Step(float(row[0]), *map(int, row[1:4]), row[4]) for row in rows]
        return [step for step in steps if step.rank == rank]

    def new_steps(self, command, count=2, rank=0):
        """Wait until a process that had taken none has taken some. Returns its last."""
        known = {step.pid for step in self.steps(rank)}

        def taken():
            return [step for step in self.steps(rank) if step.pid not in known][count - 1 :]

        return (command.until(taken) if command else wait_for(taken))[-1]

    def jobs(self, states="all"):
        """{id: state} of this project's jobs."""
        lines = self.cluster.run("squeue", "-h", "-t", states, "-o", "%i %T %Z").splitlines()
        rows = [line.split(maxsplit=2) for line in lines]
        return {job: state for job, state, folder in rows if folder == str(self.folder)}

    def running_job(self):
        (job,) = self.jobs("RUNNING")
        return job

    @property
    def allocations(self):
        receipt = json.loads((self.project.task("train") / "receipt.json").read_text())
        return receipt["run"]["allocations"]

    @property
    def endings(self):
        return [row["why"] for row in self.allocations]

    def finishes(self, command, like):
        """Let it run to its end, which must be the unbroken run's, bit for bit."""
        self.speed_up()
        run = command.end()
        assert run.code == 0, run.output
        assert "Traceback" not in run.output, run.output
        self.equals(like)
        return run

    def equals(self, unbroken):
        for name in ("model.pt", "last.pt"):
            ours, theirs = (torch.load(s.project.results / "star" / name) for s in (self, unbroken))
            torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=0)
        assert self._losses() == unbroken._losses()
        assert len(self._losses()) == EPOCHS

    def _losses(self):
        rows = csv.DictReader(self.project.result("star/history.csv").decode().splitlines())
        return [row | {"seconds": None} for row in rows]
