import os
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

from tests.cluster.slurm import wait_for
from tests.cluster.study import PROBE, Study
from tests.maintenance.site import Site
from tests.project import finish, kill
from tests.server import Fault, Server

KILLER = str(Path(__file__).with_name("killer"))
EVERY_STEP = {"experiments.star.train.checkpoint_every_s": 0, "datasets.star.workers": 1}
NEW_TRAINING = EVERY_STEP | {"experiments.star.train.seed": 2}


@contextmanager
def in_its_second_epoch(project, *arguments):
    """A command whose training takes slow steps within this block, so that it does not finish."""
    study = Study(project)
    study.slow_down(1, after_steps=12)
    process = project.start("train_star", *arguments, over=NEW_TRAINING, env={"PYTHONPATH": PROBE})
    wait_for(lambda: len(study.steps()) >= 12 or process.poll() is not None)
    assert process.returncode is None, finish(process).output
    yield process
    study.speed_up()


def test_a_job_that_snakemake_retries_starts_from_its_last_checkpoint(finished):
    with in_its_second_epoch(finished, "--retries", "1") as process:
        os.kill(Study(finished).steps()[-1].pid, signal.SIGKILL)
    run = finish(process)
    assert run.code == 0, run.output
    assert "Resuming after" in run.output
    assert run.output.count("epoch 1 of") == 1


def test_a_geometry_that_is_added_midway_costs_no_training(finished, caplog):
    over = EVERY_STEP | {"experiments.star.train.seed": 5}
    env = {"PYTHONPATH": KILLER, "KILL_AT": "train */checkpoint.pt 5"}
    assert finished.attempt("train_star", over=over, env=env).code == -signal.SIGKILL
    site = Site(finished.folder)
    site.edit(over | {"datasets.star.geometry.pixel_size_m": 1e-8})
    caplog.set_level("INFO", "longhaul")
    site.make("train_star")
    assert "Resuming after 0 epochs and 3 steps" in caplog.text


def test_a_job_that_outlives_its_snakemake_is_waited_for_and_not_repeated(fresh, scan_bytes):
    with Server() as slow:
        url = slow.serve("scan", scan_bytes, Fault(stall_after=20_000))
        over = {"datasets.star.files.scan.url": url}
        first = fresh.start("download_star", over=over)
        try:
            assert slow.stalled.wait(120)
            first.kill()
            second = fresh.start("download_star", over=over)
            assert any("Waiting for process" in line for line in second.stdout)
            slow.release()
            assert finish(second).code == 0
        finally:
            kill(first)
        assert len(slow.requests) == 1
    assert fresh.run("download_star", over=over).did_nothing


def test_an_edit_to_the_config_does_not_reach_jobs_that_are_already_planned(finished):
    for stage in ("prepare", "shard"):
        shutil.rmtree(finished.store / stage)
    process = finished.start("shard_star")
    assert any(line.startswith("Job ") and "prepare" in line for line in process.stdout)
    (finished.folder / "config" / "config.yaml").write_text("not: [valid")
    assert finish(process).code == 0
    assert finished.receipts("shard")[0]["settings"]["split"]["gap_px"] == 4


def test_ctrl_c_stops_without_a_traceback_and_the_same_command_carries_on(finished):
    with in_its_second_epoch(finished) as process:
        os.killpg(process.pid, signal.SIGINT)
        stopped = finish(process)
    assert stopped.code != 0
    assert "Traceback" not in stopped.output
    run = finished.run("train_star", over=NEW_TRAINING)
    assert run.jobs["train star"] == "it was started but not finished, so it resumes"
    assert "Resuming after" in run.output
