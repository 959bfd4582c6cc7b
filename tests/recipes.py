"""The three checks of an example's recipe: against plain PyTorch, across a kill, and on two ranks.

A test module makes an `Example` in a module-scoped fixture, which trains it once, and then calls
one `assert_…` method in each test.
"""

import csv
import runpy
import shutil
import time
from contextlib import chdir
from functools import cached_property
from itertools import count
from unittest.mock import patch

import pytest
import torch
import yaml

from longhaul.loader.order import shuffled_order
from longhaul.training.checkpoint import Checkpoints
from tests.planned import Planned
from tests.project import REPOSITORY, Project, kill


class KilledError(Exception):
    pass


class Example:
    def __init__(self, name, folder, over):
        """`name` is that of config/examples/NAME.yaml. `over` makes it a miniature."""
        self.name, self.folder, self.file = name, folder, f"config/examples/{name}.yaml"
        self.over = {f"experiments.{name}.train.checkpoint_every_s": 0} | over
        self.unbroken = self._planned("unbroken")
        with chdir(self.unbroken.folder):
            self.unbroken.run("infer", name, self.over)
            self.samples = self.unbroken.samples(name, self.over)
        self.results = self.unbroken.folder / "results" / name

    def code(self, file):
        """What one of the example's Python files defines, by name."""
        return runpy.run_path(str(REPOSITORY / "config" / "examples" / file))

    def batch_indices(self, epoch, batch_size, seed=0):
        """The rows of `samples["train"]` in each step, so that a plain script takes the same."""
        order = shuffled_order(len(self.samples["train"]), seed, epoch)
        return [order[start : start + batch_size] for start in range(0, len(order), batch_size)]

    @cached_property
    def outcome(self):
        return outcome_in(self.results)

    def assert_matches(self, weights, history, tolerance=1e-3):
        """To rounding. `weights` is the last state dict, and `history` has some of the columns."""
        ours, rows = self.outcome
        for row, expected in zip(rows, history, strict=True):
            found = {name: row[name] for name in expected}
            assert found == pytest.approx(expected, rel=tolerance), (found, expected)
        torch.testing.assert_close(ours, dict(weights), rtol=tolerance, atol=tolerance)

    def assert_resumes_to_the_bit(self, saves):
        """In this process. Each attempt dies just before it would write that many checkpoints."""
        killed, save = self._planned("killed"), Checkpoints.save
        with chdir(killed.folder):
            for allowed in saves:
                calls = count(1)

                def dying(checkpoints, state, calls=calls, allowed=allowed):
                    if next(calls) == allowed:
                        raise KilledError
                    save(checkpoints, state)

                with patch.object(Checkpoints, "save", dying), pytest.raises(KilledError):
                    killed.run("infer", self.name, self.over)
            killed.run("infer", self.name, self.over)
        self._assert_same_bits(killed.folder / "results" / self.name)

    def assert_survives_sigkill(self):
        """Real Snakemake and its job are killed once history.csv shows a finished epoch."""
        project = Project.create(self.folder / "sigkill")
        process = project.start(*self._command, files=[self.file], over=self.over)
        try:
            while not list(project.store.glob("train/*/history.csv")):
                assert process.poll() is None, process.stdout.read()
                time.sleep(0.01)
        finally:
            kill(process)
        assert not project.receipts("train")
        project.run(*self._command, files=[self.file], over=self.over)
        assert project.receipts("train")[0]["run"]["allocations"][-1]["done_before"] > 0
        self._assert_same_bits(project.results / self.name)

    def assert_same_on_two_ranks(self, tolerance=1e-3):
        """Real Snakemake, and two processes on gloo."""
        project = Project.create(self.folder / "two ranks")
        shutil.copytree(self.unbroken.store, project.store, ignore=shutil.ignore_patterns("train"))
        over = self.over | {f"experiments.{self.name}.resources": {"ranks": 2, "threads": 1}}
        project.run(f"train_{self.name}", files=[self.file], over=over)
        assert project.receipts("train")[0]["run"]["rank_counts"] == [2]
        self.assert_matches(*outcome_in(project.results / self.name), tolerance)

    @property
    def _command(self):
        return f"infer_{self.name}", "--cores", "1"

    def _planned(self, name):
        planned = Planned(self.folder / name, yaml.safe_load((REPOSITORY / self.file).read_text()))
        shutil.copytree(REPOSITORY / "config" / "examples", planned.folder / "config" / "examples")
        return planned

    def _assert_same_bits(self, results):
        for name in ("model.pt", "last.pt", "metrics.json"):
            assert (results / name).read_bytes() == (self.results / name).read_bytes(), name
        assert outcome_in(results)[1] == self.outcome[1]


def outcome_in(results):
    """The last weights, and the history without its times."""
    with (results / "history.csv").open() as stream:
        rows = [
            {name: float(value) for name, value in row.items() if value and name != "seconds"}
            for row in csv.DictReader(stream)
        ]
    return torch.load(results / "last.pt", weights_only=True)["weights"], rows
