"""The report on a real run: from the URL on, after purges, and from another project."""

import copy
import csv
import hashlib
import re
import shutil

import pytest

from tests.planned import Planned
from tests.studies import events, timings


def written(project, config):
    """The page, by the plan's own jobs; and the stages that had to run for it."""
    planned = Planned(project.folder / "other", config | {"store": str(project.store)})
    planned.store = project.store
    plan = planned.plan()
    planned._run(plan, plan.report())
    return planned.folder / "results", [receipt.stage for receipt in planned.ran]


def test_it_outlasts_a_purge_of_the_store_and_runs_nothing_again(finished, config, server):
    source = config["datasets"]["star"]["files"]["scan"]
    over = {"datasets.star.files.scan.url": source["url"].replace("//", "//me:Zq1@") + "?sig=Zq2"}
    over["datasets.star.files.scan.sha256"] = source["sha256"]
    assert finished.run("report", over=over).stages == ["report"]
    first, log = timings(finished.results), events(finished.results, "star")
    size = next(iter(finished.receipts("download")[0]["outputs"].values()))["size"]
    assert (first["download", "star.scan"]["amount"], len(first)) == (str(size), 9)
    assert first["infer", "star"]["amount"] == "192"

    for stage in ("download", "decompress", "reconstruct", "prepare", "shard", "parts"):
        shutil.rmtree(finished.store / stage)
    assert finished.run("report", "-n", over=over).did_nothing
    shutil.rmtree(finished.store)
    (finished.results / "report.html").unlink()
    run = finished.run("report", over=over)
    assert all("comes back from" in run.jobs[f"{stage} star"] for stage in ("train", "infer"))
    assert run.stages == ["infer", "report", "train"]
    assert (timings(finished.results), events(finished.results, "star")) == (first, log)
    page = finished.result("report.html").decode()
    assert all(text in page for text in (f"{source['url']}?…", source["sha256"], "purged since"))
    assert str(finished.folder) not in page
    own = ("report.html", "timings.csv", ".report.json", "mlperf.logs/star.log")
    assert not any(re.search(rb"me:Zq1|sig=Zq2", finished.result(name)) for name in own)


def test_another_project_gets_its_own_names_and_says_what_is_gone(finished, config, scan_bytes):
    mine = copy.deepcopy(config)
    mine["datasets"] = {"sun": mine["datasets"]["star"]}
    mine["experiments"] = {"moon": mine["experiments"]["star"] | {"dataset": "sun"}}
    shutil.rmtree(finished.store / "download")
    results, ran = written(finished, mine)
    page, rows = (results / "report.html").read_text(), timings(results)
    assert ran == []
    assert (rows["download", "sun.scan"]["seconds"], rows["train", "moon"]["ranks"]) == ("", "1")
    expected = ("<h3>moon</h3>", "made as star", "no record is left", "leaves out 1 task")
    assert re.findall(r'alt="(\S+) of moon"', page) == ["labels.png", "reconstruction.png"]
    assert all(text in page for text in (*expected, hashlib.sha256(scan_bytes).hexdigest()))


def test_the_event_log_has_each_epoch_within_one_run(finished, config):
    results, _ = written(finished, config)
    log = events(results, "star")
    names = ["namespace", "time_ms", "event_type", "key", "value", "metadata"]
    assert all(list(event) == names and type(event["time_ms"]) is int for event in log)
    assert [event["time_ms"] for event in log] == sorted(event["time_ms"] for event in log)
    course = [e for e in log if e["key"].startswith(("init", "run", "epoch", "eval_st"))]
    epoch = ["epoch_start", "eval_start", "eval_stop", "epoch_stop"]
    expected = ["init_start", "init_stop", "run_start", *epoch * 3, "run_stop"]
    assert [event["key"] for event in course] == expected
    kinds = {"start": "INTERVAL_START", "stop": "INTERVAL_END"}
    assert all(e["event_type"] == kinds[e["key"].rpartition("_")[2]] for e in course)
    rows = list(csv.DictReader(finished.result("star/history.csv").decode().splitlines()))
    losses = [event["value"] for event in log if event["key"] == "eval_error"]
    assert losses == [float(row["val_loss"]) for row in rows]
    for start, end, row in zip(course[3::4], course[4::4], rows, strict=False):
        assert (end["time_ms"] - start["time_ms"]) / 1000 >= 0.5 * float(row["seconds"]) - 0.01
    values = {event["key"]: event["value"] for event in log}
    assert (values["global_batch_size"], values["train_samples"]) == (16, int(rows[0]["samples"]))
    assert values["opt_base_learning_rate"] == pytest.approx(1e-3)
