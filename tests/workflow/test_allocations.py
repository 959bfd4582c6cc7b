"""A training over several allocations, by the job's own clock, with no SLURM and no signal."""

import itertools
import shutil
import threading
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from longhaul import slurm
from longhaul.cluster import clock
from longhaul.preemption import Paused
from tests.stages.bench import Bench

SEED = "experiments.star.train.seed"


@pytest.fixture
def bench(finished, config, monkeypatch):
    """With its shards done. Each look at the clock takes a second."""
    for folder in (finished.results, finished.store / "train", finished.store / "infer"):
        shutil.rmtree(folder)
    # No thread gets round to asking SLURM again.
    time = SimpleNamespace(
        time=itertools.count().__next__, sleep=lambda _: threading.Event().wait()
    )
    monkeypatch.setattr(clock, "time", time)
    monkeypatch.setattr(slurm, "run_command", Mock(side_effect=slurm.CommandError))
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    bench = Bench(finished.folder)
    bench.config |= config

    def allocate(seconds):
        monkeypatch.setenv("SLURM_JOB_END_TIME", str(time.time() + seconds))
        bench.clock = clock.Clock()
        bench.clock.watch_allocation()

    bench.allocate = allocate
    return bench


def test_a_training_saves_before_its_allocation_ends_though_no_signal_comes(
    bench, finished, unbroken
):
    for _ in range(2):
        bench.allocate(25)
        with pytest.raises(Paused):
            bench.run("train", "star")
    bench.allocate(10_000)
    bench.run("train", "star")
    rows = finished.receipts("train")[0]["run"]["allocations"]
    assert [row["why"] for row in rows] == ["time", "time", "finished"]
    assert 0 < rows[0]["done_after"] == rows[1]["done_before"] < rows[2]["done_before"]
    assert finished.result("star/model.pt") == unbroken.result("star/model.pt")


def test_another_tasks_checkpoint_is_not_taken_up(bench, finished, unbroken, caplog):
    for seed in (1, 0):
        bench.allocate(25)
        with pytest.raises(Paused):
            bench.run("train", "star", {SEED: seed})
    ours = finished.store / "train" / unbroken.task("train").name
    (theirs,) = set(finished.store.glob("train/*")) - {ours}
    shutil.copytree(theirs, ours, dirs_exist_ok=True)
    bench.allocate(10_000)
    bench.run("train", "star")
    assert "is not used" in caplog.text
    assert finished.result("star/model.pt") == unbroken.result("star/model.pt")
