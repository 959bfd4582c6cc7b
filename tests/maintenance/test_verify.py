import json
import os
import shutil

import pytest

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.maintenance import repair
from tests import scans
from tests.maintenance.site import LR, flip_a_bit, snapshot

SHARD = "shard-00001.h5"


def is_sound(site):
    """By this test's own reading of the receipts and the pool."""
    for path in site.store.glob("*/*/receipt.json"):
        for name, output in json.loads(path.read_text())["outputs"].items():
            if durable.file_digest(path.parent / name) != output["sha256"]:
                return False
    parts = site.store.glob("parts/*/*.h5")
    return all(durable.file_digest(part)[:16] in part.name for part in parts)


def test_a_sound_store_is_left_as_it_is(site):
    before = snapshot(site.folder)
    output = site.says("verify")
    assert output.startswith("Read 9 tasks")
    assert output.endswith("Nothing is damaged.\n")
    assert snapshot(site.folder) == before


@pytest.mark.parametrize("hard_links", [True, False])
def test_damage_comes_back_neither_from_the_pool_nor_from_another_task(
    site, original, tmp_path, hard_links
):
    site.edit({"datasets.star.split.gap_px": 8}, "other.yaml")
    site.make("shard_star", "other.yaml")
    flip_a_bit(site.task("prepare") / SHARD)
    if not hard_links:
        site = type(site)(site.copy(tmp_path / "copied").folder)
        # With new times, the claims of this very process would count as held.
        shutil.rmtree(site.store / "locks")
    assert not is_sound(site)
    output = site.says("verify", "prepare_star", code=1)
    assert "Set aside 3 tasks" in output
    assert f"\n  store/train/{site.task('train').name}" in output
    assert len(list(site.store.glob(f"damaged/*/*/{SHARD}"))) == 3
    assert site.status("shard_star")["shard star"]["reason"].endswith(f"set aside: {SHARD}")

    assert site.make("infer_star") == []
    assert site.make("shard_star") == ["prepare", "shard"]
    assert site.receipts("prepare")[0]["facts"]["parts_made"] == 1
    assert site.receipts("prepare")[0]["outputs"] == original.receipts("prepare")[0]["outputs"]
    assert site.make("shard_star", "other.yaml") == ["shard"]
    assert is_sound(site)
    site.says("verify")


def test_damage_that_only_the_pool_or_an_unfinished_task_holds_is_found(site):
    flip_a_bit(site.task("prepare") / SHARD)
    (site.task("shard") / "receipt.json").unlink()
    shutil.rmtree(site.task("prepare"))
    assert "Parts are damaged" in site.says("verify", code=1)
    assert not (site.task("shard") / SHARD).exists()
    site.make("shard_star")
    assert is_sound(site)


@pytest.mark.parametrize("places", [["store"], ["results"], ["store", "results"]])
def test_a_damaged_model_is_healed_wherever_it_lies(site, original, places):
    copies = {"store": site.task("train"), "results": site.results / "star"}
    for place in places:
        flip_a_bit(copies[place] / "model.pt")
    site.says("verify", "infer_star", code=1)
    assert ("found damaged" in site.says("status")) == ("store" in places)
    site.make("infer_star")
    for folder in copies.values():
        assert (folder / "model.pt").read_bytes() == original.result("star/model.pt")
    assert (site.results / "star" / "model.pt.damaged").exists() == ("results" in places)
    assert site.receipts("infer") == original.receipts("infer")
    site.says("verify")


def test_a_download_with_no_pin_is_still_held_to_its_first_bytes(site, origin):
    shutil.rmtree(site.folder / ".snakemake")
    os.truncate(site.task("download") / "content", 5)
    assert "has 5 bytes" in site.says("verify", code=1)
    origin.serve("scan", b"other")
    try:
        with pytest.raises(LonghaulError, match="first download"):
            site.make("download_star")
    finally:
        origin.serve("scan", scans.npz(scans.members()))


def test_a_purge_is_no_damage_and_a_garbled_receipt_is(site):
    (site.task("download") / "content").unlink()
    assert "lacks files" in site.says("verify")
    receipt = site.task("shard") / "receipt.json"
    receipt.write_text(receipt.read_text().replace('"outputs"', '"outpuds"'))
    assert "is not a readable receipt" in site.says("verify", code=1)
    assert site.make("shard_star") == ["shard"]


def test_nothing_is_taken_from_under_a_running_job(site):
    site.edit({LR: 3e-4})
    flip_a_bit(site.task("shard") / SHARD)
    tasks = site.status()
    with (
        site.planned("train_star"),
        site.at_work_on(tasks["train star"]["key"]),
        site.at_work_on(tasks["prepare star"]["key"]),
    ):
        output = site.says("verify", code=1)
        assert "is reading it" in output
        assert "is at work on it" in output
        assert all((site.task(stage) / SHARD).exists() for stage in ("prepare", "shard"))
    assert "Set aside 2 tasks" in site.says("verify", code=1)


def test_a_file_that_is_made_anew_while_it_is_read_is_not_set_aside(site, original, monkeypatch):
    path, real = site.task("train") / "model.pt", repair.current_usage
    flip_a_bit(path)

    def remade_meanwhile(*arguments):
        with durable.replacing(path) as aside:
            aside.write_bytes(original.result("star/model.pt"))
        return real(*arguments)

    monkeypatch.setattr(repair, "current_usage", remade_meanwhile)
    assert "Set aside" not in site.says("verify", code=1)
    assert site.states() == {}


@pytest.mark.parametrize("tasks_done", [0, 1])
def test_a_second_call_finds_what_an_interrupted_one_has_left(site, monkeypatch, tasks_done):
    flip_a_bit(site.task("prepare") / SHARD)
    calls, real = [], repair._set_aside

    def interrupted(*arguments):
        if len(calls) == tasks_done:
            raise KeyboardInterrupt
        calls.append(real(*arguments))

    with monkeypatch.context() as patch:
        patch.setattr(repair, "_set_aside", interrupted)
        site.says("verify", "prepare_star", code=1)
    site.says("verify", "prepare_star", code=1)
    site.make("shard_star")
    assert is_sound(site)
