import json
import shutil
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from snakemake.cli import parse_config

from longhaul.cli.options import overrides_in
from longhaul.preemption import Paused
from longhaul.stages.attempts import JobPreemption
from longhaul.store.folders import Store
from longhaul.store.lease import leased
from tests import scans
from tests.cluster.slurm import wait_for
from tests.cluster.study import Study
from tests.maintenance.site import LR, Site, snapshot
from tests.project import kill

TRAINING = {"train star": "to do", "infer star": "to do"}
ALL_FOUR = """
import sys
from longhaul.cli import main
for sys.argv[1:] in (["status"], ["why"], ["verify"], ["gc"]):
    assert main() == 0
print(*sys.modules)
"""


def test_each_task_is_listed_once_earliest_first(site):
    lines = site.says("status").splitlines()
    assert [line.split()[0] for line in lines[:2]] == ["download", "decompress"]
    assert lines[-2].split()[:3] == ["infer", "star", "done"]
    assert lines[-1] == "9 done"
    document = json.loads(site.says("status", "train_star", "--json"))
    assert (document["format"], document["format_version"]) == ("longhaul-status", 1)
    assert document["counts"]["done"] == len(document["tasks"]) == 6
    assert {task["key"] for task in document["tasks"]} < {r["key"] for r in site.receipts()}


def test_the_config_is_given_as_to_snakemake(site):
    site.edit({LR: 3e-4}, "a.yaml")
    site.edit({LR: 1e-3}, "b.yaml")
    assert site.states("--configfile", "b.yaml", "a.yaml") == TRAINING
    assert site.states("--configfile", "a.yaml", "b.yaml") == {}
    back = "experiments={star: {train: {lr: 1e-3}}}"
    assert site.states("--configfile", "a.yaml", "--config", back) == {}
    assert site.states("shard_star", "--configfile", "a.yaml") == {}
    reason = site.status("--configfile", "a.yaml")["infer star"]["reason"]
    assert reason == "train.lr: 0.001 → 0.0003"


VALUES = st.recursive(
    st.sampled_from(["x", "1e-3", "010", "true", "a b", "/tmp/it=1"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
).filter(lambda value: value not in ("1e-3", "010"))


@given(st.lists(st.tuples(st.sampled_from(["store", "datasets"]), VALUES), max_size=3))
def test_config_entries_are_read_as_snakemake_reads_them(pairs):
    entries = [f"{key}={json.dumps(value)}" for key, value in pairs]
    entries = [entry for entry in entries if not entry.endswith('="true"')]
    assert overrides_in(entries) == parse_config(entries)


@pytest.mark.parametrize("command", ["status", "why", "verify", "gc"])
def test_bad_arguments_get_one_message(site, command, tmp_path):
    assert "Did you mean train_star?" in site.longhaul(command, "train_sta").error
    assert "none.yaml cannot be read" in site.longhaul(command, "--configfile", "none.yaml").error
    assert "is not KEY=VALUE" in site.longhaul(command, "--config", "train_star").error
    assert "Run this in the project's folder" in Site(tmp_path).longhaul(command).error


def test_a_purged_task_is_to_do_only_if_it_is_needed(site):
    shutil.rmtree(site.task("download"))
    assert site.states() == {"download star.scan": "not needed"}
    assert site.states("download_star") == {"download star.scan": "to do"}


def test_a_task_that_is_sure_to_fail_says_so_and_hides_no_other(site):
    site.edit({"datasets.star.fields.frames.member": "dta"})
    tasks = site.status()
    assert "cannot start" in tasks["prepare star"]["reason"]
    assert "Did you mean data?" in tasks["prepare star"]["reason"]
    assert tasks["decompress star.scan"]["state"] == "done"


def test_no_look_writes_anything_or_imports_anything_heavy(site):
    (site.folder / "scan.npz").write_bytes(scans.npz(scans.members(seed=1)))
    site.edit({"datasets.star.files.scan": {"path": "scan.npz", "url": None}})
    # So long that no renewal changes the store.
    with leased(Store(site.store).lock(site.status()["train star"]["key"]), silent_after_s=1e6):
        before = snapshot(site.folder)
        assert site.states()["train star"] == "running"
        imported = set(site.run("-c", ALL_FOUR, program=sys.executable).output.split())
        assert "longhaul.maintenance.garbage" in imported
        assert not imported & {"torch", "h5py", "scipy", "matplotlib", "snakemake"}
        assert snapshot(site.folder) == before


def test_a_training_is_seen_running_then_killed_then_failed(site, neighbour):
    for each in (site, neighbour):
        each.edit({"experiments.star.train": {"epochs": 900, "checkpoint_every_s": 0.2}})
    study = Study(site)
    study.slow_down(0.1)
    command = study.train()
    try:
        command.until(lambda: (site.status()["train star"]["progress"] or {}).get("left_s"))
        task = neighbour.status()["train star"]
        assert (task["state"], task["allocation"]["number"]) == ("running", 1)
        assert 0 < task["progress"]["done"] < task["progress"]["total"]
        assert f" of {task['progress']['total']:,} steps, about " in site.says("status")
    finally:
        kill(command.process)
    wait_for(lambda: site.states()["train star"] != "running", 30)
    task = site.status()["train star"]
    assert (task["state"], task["progress"]) == ("to do", None)
    assert task["saved"]["done"] > 0

    site.edit({"experiments.star.train.device": "cuda"})
    error = site.attempt("train_star", env={"CUDA_VISIBLE_DEVICES": ""}).error
    for each in (site, neighbour):
        task = each.status()["train star"]
        assert (task["state"], task["reason"]) == ("failed", error)
        assert error in (each.folder / task["log"]).read_text()
    assert f"Its log: {site.status()['train star']['log']}" in site.says("status")


def test_a_wait_says_what_the_owner_is_doing(tmp_path, caplog):
    caplog.set_level("INFO")
    second = leased(tmp_path, should_stop=lambda: True, owner_is="fetching another list")
    with leased(tmp_path), pytest.raises(Paused), second:
        pass
    assert caplog.messages[0].endswith(", which is fetching another list.")


def test_the_saved_steps_are_the_checkpoints_own(site, monkeypatch):
    def killed(preemption, done):
        if done == 3:
            raise KeyboardInterrupt
        kept(preemption, done)

    kept = JobPreemption.saved
    monkeypatch.setattr(JobPreemption, "saved", killed)
    site.edit({"experiments.star.train": {"seed": 9, "checkpoint_every_s": 1e-6}})
    with pytest.raises(KeyboardInterrupt):
        site.make("train_star")
    assert "3 steps saved" in site.says("status")
