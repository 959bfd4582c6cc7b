"""A copy of the workflow in a folder of its own, driven by real Snakemake as a user would."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import yaml

REPOSITORY = Path(__file__).parents[1]
REAL_DATA = Path(os.environ.get("LONGHAUL_TEST_DATA", REPOSITORY.parent / "shared" / "data"))
SNAKEMAKE = str(Path(sys.executable).with_name("snakemake"))

LONGHAUL = str(Path(sys.executable).with_name("longhaul"))


def nested(values):
    """{"a.b": 1} → {"a": {"b": 1}}"""
    tree = {}
    for name, value in values.items():
        *groups, key = name.split(".")
        reduce(lambda node, group: node.setdefault(group, {}), groups, tree)[key] = value
    return tree


@dataclass
class Run:
    code: int
    output: str

    @property
    def jobs(self):
        """{"train star": why} for each job that ran, or would run."""
        return dict(re.findall(r"^Job \d+: (\S+ \S+): (.*)$", self.output, re.MULTILINE))

    @property
    def stages(self):
        """The stages that did work: copying to results/ is none."""
        return sorted({job.split()[0] for job in self.jobs} - {"publish"})

    @property
    def did_nothing(self):
        return self.code == 0 and "Nothing to be done" in self.output and not self.jobs

    @property
    def error(self):
        """The one message of a failed run."""
        assert self.code != 0, self.output
        assert "Traceback" not in self.output, self.output
        messages = re.findall(r"^Error: (.*)$", self.output, re.MULTILINE)
        assert len(messages) == 1, self.output
        return messages[0]


class Project:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.store, self.results = self.folder / "store", self.folder / "results"

    @classmethod
    def create(cls, folder, config=None):
        """With the shipped config, or with this one in its place."""
        for name in ("config", "envs", "profiles", "rules", "scripts"):
            shutil.copytree(REPOSITORY / name, folder / name)
        for name in ("Snakefile", "local", "slurm"):
            shutil.copy(REPOSITORY / name, folder / name, follow_symlinks=False)
        if config is not None:
            (folder / "config" / "config.yaml").write_text(yaml.safe_dump(config))
        return cls(folder)

    def copy(self, folder):
        """With new inodes and times, as after a move to another file system."""
        shutil.copytree(self.folder, folder, symlinks=True, copy_function=shutil.copyfile)
        return Project(folder)

    def start(self, *arguments, over=None, files=(), env=None, program=SNAKEMAKE):
        """`over` maps dotted keys to values, which are laid over the config and `files`."""
        if over:
            (self.folder / "over.yaml").write_text(yaml.safe_dump(nested(over)))
            files = [*files, "over.yaml"]
        return subprocess.Popen(
            [program, *arguments, *(["--configfile", *files] if files else [])],
            cwd=self.folder,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def attempt(self, *arguments, **options):
        return finish(self.start(*arguments, **options))

    def run(self, *arguments, **options):
        run = self.attempt(*arguments, **options)
        assert run.code == 0, run.output
        return run

    def task(self, stage, name="*"):
        """Of the samples, and not of the frames that a picture is checked with."""
        (folder,) = (f for f in self.store.glob(f"{stage}/{name}-*") if ".frames-" not in f.name)
        return folder

    def receipts(self, stage="*"):
        paths = sorted(self.store.glob(f"{stage}/*/receipt.json"))
        return [json.loads(path.read_text()) for path in paths]

    def result(self, name):
        return (self.results / name).read_bytes()

    def metrics(self, place):
        return json.loads(self.result(f"{place}/metrics.json"))


def finish(process, timeout_s=600):
    try:
        output, _ = process.communicate(timeout=timeout_s)
    except BaseException:
        kill(process)
        raise
    return Run(process.returncode, output)


def kill(process):
    """Snakemake and all its jobs, as when a node dies."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
