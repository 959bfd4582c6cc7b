"""--forcerun of built-in stages: all the work is repeated, and the old outputs serve meanwhile."""

from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from longhaul import durable
from longhaul.cluster.clock import Clock
from longhaul.config.load import load_config
from longhaul.maintenance.project import CONFIG, STATE
from longhaul.preemption import Paused
from longhaul.stages.launch import Launch
from longhaul.stages.runner import run_task
from longhaul.store.receipt import read_receipt
from tests.planned import in_order, plan_of, run_jobs


class StopsOnce(Clock):
    """At the tenth look."""

    looks = 0

    def should_stop(self, needed_s=0.0):
        self.looks += 1
        self.cause = "SIGTERM" if self.looks >= 10 else None
        return bool(self.cause)


@pytest.fixture
def project(finished):
    with chdir(finished.folder):
        yield finished


def planned(forced=None):
    plan = plan_of(load_config([CONFIG]), STATE)
    plan.jobs.is_forced = forced and (lambda output: Path(output).parent.name == forced)
    return plan, plan.files_for(lambda plan: plan.infer("star"))


def run(forced, clock=Clock):
    def job(task, path):
        run_task(task, Launch(path), clock(), lambda _: None)

    run_jobs(*planned(forced), job)


def test_a_forced_training_that_is_preempted_keeps_the_old_model_and_resumes(project):
    receipt = project.task("train") / "receipt.json"
    old = read_receipt(receipt)
    with pytest.raises(Paused):
        run("train", StopsOnce)
    assert read_receipt(receipt) == old
    assert not list(in_order(*planned()))

    run("train")
    first, second = read_receipt(receipt).run["allocations"]
    assert first["done_before"] == 0 < first["done_after"] == second["done_before"]
    (superseded,) = project.store.glob("superseded/train/*/receipt.json")
    assert read_receipt(superseded) == old
    assert not (project.task("train") / "work").exists()
    assert not list(in_order(*planned()))


def test_forced_samples_are_computed_again_and_retrain_nothing(project):
    assert {job.stage for job in in_order(*planned("prepare"))} == {"prepare", "publish"}
    part = next(project.task("prepare").glob("*.h5"))
    inode, content = part.stat().st_ino, part.read_bytes()
    run("prepare")
    assert part.stat().st_ino != inode
    assert part.read_bytes() == content


@pytest.mark.parametrize("renames", [0, 1, 2])
def test_a_kill_while_the_new_outputs_replace_the_old_loses_neither(project, renames):
    folder, rename, moved = project.task("shard"), durable.rename, []
    old = read_receipt(folder / "receipt.json")

    def dying(source, target):
        if source.name.startswith(folder.name):
            if len(moved) == renames:
                raise KeyboardInterrupt
            moved.append(source)
        rename(source, target)

    with mock.patch.object(durable, "rename", dying), pytest.raises(KeyboardInterrupt):
        run("shard")
    with mock.patch("longhaul.stages.runner.run_stage", side_effect=AssertionError("it ran again")):
        run("shard")
    new = read_receipt(folder / "receipt.json")
    assert new.outputs == old.outputs
    assert new.run != old.run
    assert not new.missing(folder)
