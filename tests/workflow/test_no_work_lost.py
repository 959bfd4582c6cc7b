import csv
import os
import signal
import time
from pathlib import Path

import torch

from tests.project import finish, kill
from tests.server import Fault, Server

KILLER = str(Path(__file__).with_name("killer"))
EVERY_STEP = {"experiments.star.train.checkpoint_every_s": 0, "datasets.star.workers": 1}


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def losses(project):
    rows = csv.DictReader(project.result("star/history.csv").decode().splitlines())
    return [row | {"seconds": None} for row in rows]


def test_kill_9_in_every_stage_then_the_same_command_gives_the_same_bits(
    fresh, unbroken, server, scan_bytes
):
    url = server.serve("stalls", scan_bytes, first=[Fault(stall_after=20_000)])
    over = EVERY_STEP | {"datasets.star.files.scan.url": url}
    process = fresh.start("infer_star", over=over)
    wait_for(lambda: any(p.stat().st_size for p in fresh.store.glob("download/*/work/*.part")))
    kill(process)

    output = ""
    for moment in [
        "download */receipt.json 1",
        "decompress */files 1",
        "reconstruct */reconstruction.npz 1",
        "prepare */shard-00002.h5 1",
        "shard */manifest.json 1",
        "train */checkpoint.pt 6",
        "train */checkpoint.pt 10",
        "train */last.pt 1",
        "show */model.pt 1",
        "infer */metrics.json 1",
    ]:
        env = {"PYTHONPATH": KILLER, "KILL_AT": moment}
        run = fresh.attempt("infer_star", over=over, env=env)
        assert run.code == -signal.SIGKILL, (moment, run.output)
        output += run.output
    output += fresh.run("infer_star", over=over).output

    for name in ("model.pt", "last.pt"):
        ours, theirs = (torch.load(p.results / "star" / name) for p in (fresh, unbroken))
        torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=0)
    for name in ("model.pt", "metrics.json", "predictions.h5", "reconstruction.png"):
        assert fresh.result(f"star/{name}") == unbroken.result(f"star/{name}")
    assert losses(fresh) == losses(unbroken)

    # It carried on each time, and did not merely start again.
    assert ["Range" in r.headers for r in server.requests if r.path == "/stalls"] == [False, True]
    assert "2 parts made, 2 reused" in output
    assert "Resuming after 0 epochs and 4 steps" in output
    assert "Resuming after 1 epochs" in output
    assert "Resuming after 3 epochs and 0 steps" in output
    assert "train star: it was begun and not finished" in output
    assert (fresh.task("train") / "log.txt").read_text().count("Resuming") == 3
    assert not [*fresh.folder.rglob("*.unfinished"), *fresh.store.glob("*/*/work")]


def test_a_geometry_that_is_added_midway_costs_no_training(finished):
    over = EVERY_STEP | {"experiments.star.train.seed": 5}
    env = {"PYTHONPATH": KILLER, "KILL_AT": "train */checkpoint.pt 5"}
    assert finished.attempt("train_star", over=over, env=env).code == -signal.SIGKILL
    run = finished.run("train_star", over=over | {"datasets.star.geometry.pixel_size_m": 1e-8})
    assert "Resuming after 0 epochs and 3 steps" in run.output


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


def test_an_edit_to_the_config_does_not_reach_jobs_that_are_already_planned(fresh):
    process = fresh.start("shard_star")
    assert any(line.startswith("Job ") and "download" in line for line in process.stdout)
    (fresh.folder / "config" / "config.yaml").write_text("not: [valid")
    assert finish(process).code == 0
    assert fresh.receipts("shard")[0]["settings"]["split"]["gap_px"] == 4


def test_a_job_that_snakemake_starts_elsewhere_reads_only_its_frozen_description(finished):
    over, env = {"datasets.star.split.gap_px": 6}, {"PYTHONPATH": KILLER, "KILL_AT": "shard * 1"}
    assert finished.attempt("shard_star", over=over, env=env).code == -signal.SIGKILL
    (description,) = finished.folder.glob(".snakemake/longhaul/runs/*/shard/*.json")
    (finished.folder / "config" / "config.yaml").write_text("not: [valid")
    job = f"shard:run={description.parents[1].name},job={description.stem}"
    # As a cluster executor calls it.
    finished.run("--mode", "remote", "--target-jobs", job, "--cores", "1", "--nolock", "--force")
    assert {r["settings"]["split"]["gap_px"] for r in finished.receipts("shard")} == {4, 6}


def test_ctrl_c_stops_without_a_traceback_and_the_same_command_carries_on(finished):
    over = EVERY_STEP | {"experiments.star.train.epochs": 40, "experiments.star.train.seed": 2}
    process = finished.start("train_star", over=over)
    assert any("epoch 2 of" in line for line in process.stdout)
    os.killpg(process.pid, signal.SIGINT)
    stopped = finish(process)
    assert stopped.code != 0
    assert "Traceback" not in stopped.output
    assert "Resuming after" in finished.run("train_star", over=over).output
