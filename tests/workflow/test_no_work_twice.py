import os
import shutil

import numpy as np
import pytest

from longhaul.shards import Dataset
from tests import scans
from tests.maintenance.site import Site, snapshot
from tests.project import Project, finish

LR = "experiments.star.train.lr"
SCAN = "datasets.star.files.scan"
ALL_STAGES = ["decompress", "download", "infer", "prepare", "reconstruct", "shard", "train"]


def edited(project, values):
    """For tests of keys, which planning decides: it runs its jobs in this process."""
    site = Site(project.folder)
    site.edit(values)
    return site


def reasons(site, target):
    return {
        name: task["reason"]
        for name, task in site.status(target).items()
        if task["state"] == "to do"
    }


def test_a_second_run_does_nothing_even_after_a_move(unbroken, finished):
    assert unbroken.first_run.stages == ALL_STAGES
    before = snapshot(finished.store) | snapshot(finished.results)
    assert finished.run("infer_star").did_nothing
    assert snapshot(finished.store) | snapshot(finished.results) == before


def test_new_file_times_mirrors_workers_resources_and_spelling_rerun_nothing(finished, server):
    for age, path in enumerate(sorted(finished.folder.rglob("*"), reverse=True)):
        os.utime(path, (2e9 - age, 2e9 - age), follow_symlinks=False)
    shutil.rmtree(finished.folder / ".snakemake")
    over = {
        f"{SCAN}.url": [server.url("elsewhere"), server.url("scan.npz.bz2")],
        "datasets.star.workers": 1,
        "experiments.star.resources": {"runtime": 5, "gpus": 1, "mem_mb": 99, "threads": 2},
        "experiments.star.train.checkpoint_every_s": 1,
        "experiments.star.train.seed": 0,
        LR: "1e-3",
    }
    assert finished.run("infer_star", "--profile", "local", over=over).did_nothing


def test_a_new_rate_reruns_train_and_infer_and_the_old_one_comes_back_free(finished):
    names = ["model.pt", "last.pt", "history.csv", "metrics.json", "reconstruction.png"]
    first = [finished.result(f"star/{name}") for name in names]
    before = snapshot(finished.store)
    plan = finished.run("-n", "infer_star", over={LR: 3e-4})
    assert plan.jobs["train star"] == plan.jobs["infer star"] == "train.lr: 0.001 → 0.0003"
    assert snapshot(finished.store) == before

    (finished.results / "star" / "notes.txt").write_text("mine")
    assert finished.run("train_star", over={LR: 3e-4}).stages == ["train"]
    assert finished.result("star/model.pt") != first[0]
    assert not (finished.results / "star" / "metrics.json").exists()
    assert finished.run("infer_star", over={LR: 3e-4}).stages == ["infer"]

    assert finished.run("infer_star").stages == []
    assert [finished.result(f"star/{name}") for name in names] == first
    assert finished.result("star/notes.txt") == b"mine"
    assert finished.run("infer_star").did_nothing


def test_a_local_source_counts_by_its_bytes_alone(finished, scan_bytes):
    source = finished.folder / "it's a {scan}.bin"
    over = {f"{SCAN}.path": source.name, f"{SCAN}.url": None, f"{SCAN}.sha256": None}
    site = edited(finished, over)
    for _ in range(2):
        source.write_bytes(scan_bytes)
        assert site.make("infer_star") == []

    arrays = scans.members()
    source.write_bytes(scans.npz(arrays))
    finished.run("decompress_star")
    times = source.stat()
    arrays["data"][0, 0, 0] ^= 1
    source.write_bytes(scans.npz(arrays))
    os.utime(source, ns=(times.st_atime_ns, times.st_mtime_ns))
    run = finished.run("-n", "infer_star")
    assert run.stages == [stage for stage in ALL_STAGES if stage != "download"]
    assert run.jobs["decompress star.scan"] == f"the content of {source.name} has changed"


def test_purged_files_are_made_again_only_when_needed(finished, unbroken):
    for path in [*finished.store.rglob("shard-00001.h5"), *finished.store.rglob("data.npy")]:
        path.unlink()
    shutil.rmtree(finished.store / "parts")
    (finished.task("download") / "content").write_bytes(b"cut")
    assert finished.run("infer_star").did_nothing

    run = finished.run("shard_star")
    assert run.stages == ["decompress", "download", "prepare", "shard"]
    assert run.jobs["shard star"] == "purged from the store: shard-00001.h5"
    assert finished.receipts("shard")[0]["outputs"] == unbroken.receipts("shard")[0]["outputs"]


def test_a_purged_model_comes_back_from_results_or_else_is_trained_again(finished, unbroken):
    (finished.task("train") / "model.pt").unlink()
    assert "comes back from results" in finished.run("train_star").jobs["train star"]
    assert finished.receipts("train") == unbroken.receipts("train")

    (finished.task("train") / "model.pt").unlink()
    shutil.rmtree(finished.results)
    # The inference gets a job, which finds that the weights are the same as before.
    assert finished.run("infer_star").stages == ["infer", "train"]
    assert finished.receipts("infer") == unbroken.receipts("infer")
    assert finished.result("star/model.pt") == unbroken.result("star/model.pt")


def test_a_new_split_prepares_nothing_and_stores_nothing_twice(finished):
    site = edited(finished, {"datasets.star.split.gap_px": 8})
    assert reasons(site, "shard_star") == {"shard star": "split.gap_px: 4 → 8"}
    assert site.make("shard_star") == ["shard"]
    prepared = finished.task("prepare") / "shard-00000.h5"
    assert any(path.samefile(prepared) for path in finished.store.glob("shard/*/shard-00000.h5"))


def test_other_compression_repacks_the_same_samples_and_retrains_nothing(finished):
    plain = finished.task("shard")
    over = {"datasets.star.shards": {"compression": "gzip", "samples_per_shard": 100}}
    site = edited(finished, over)
    assert site.make("shard_star") + site.make("infer_star") == ["shard"]
    (packed,) = set(finished.store.glob("shard/*")) - {plain}
    assert [shard.samples for shard in Dataset(packed).shards] == [100, 100, 56]
    np.testing.assert_equal(*(Dataset(f, "train").read(slice(None)) for f in (plain, packed)))


def test_more_synthetic_samples_make_only_the_new_parts(finished, caplog):
    site = edited(finished, {"datasets.star.prepare": scans.steps(count=128)})
    reason = "prepare[2].synthesise.count: 64 → 128"
    assert reasons(site, "upsample_star") == {"prepare star": reason}
    caplog.set_level("INFO", "longhaul")
    assert site.make("upsample_star") == ["prepare"]
    assert "1 part made, 4 reused" in caplog.text


def test_renaming_a_dataset_and_its_experiment_reruns_nothing(finished, config):
    over = {
        "datasets.sun": config["datasets"]["star"],
        "experiments.sun": config["experiments"]["star"] | {"dataset": "sun"},
    }
    assert edited(finished, over).make("infer_sun") == []
    assert finished.result("sun/model.pt") == finished.result("star/model.pt")


@pytest.mark.parametrize("one_project", [False, pytest.param(True, marks=pytest.mark.acceptance)])
def test_two_commands_at_once_on_one_store_do_each_task_once(
    config, unbroken, tmp_path, server, scan_bytes, one_project
):
    path = f"shared-{one_project}"
    store = tmp_path / "a {shared} store's $HOME"
    shared = scans.miniature({"url": server.serve(path, scan_bytes)}) | {"store": str(store)}
    first = Project.create(tmp_path / "a", shared)
    projects = [first, first if one_project else Project.create(tmp_path / "b", shared)]
    runs = [finish(process) for process in [project.start("train_star") for project in projects]]
    assert [run.code for run in runs] == [0, 0], runs
    assert [request.path for request in server.requests].count(f"/{path}") == 1
    assert sum(run.output.count("epoch 1 of 3") for run in runs) == 1
    for project in projects:
        assert project.result("star/model.pt") == unbroken.result("star/model.pt")
    assert first.run("train_star").did_nothing
