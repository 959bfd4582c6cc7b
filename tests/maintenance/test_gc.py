import json
import os
import pty
import shutil
import subprocess
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul import durable
from longhaul.cli import gc
from longhaul.errors import LonghaulError
from longhaul.maintenance.sizes import format_size, sizes_freed
from longhaul.store import gc_roots
from longhaul.store.ownership import trash_in
from tests import scans
from tests.maintenance.site import LR, flip_a_bit, snapshot
from tests.project import LONGHAUL

STEPS = "datasets.star.prepare"


def used_bytes(folder):
    files = [path.lstat() for path in folder.rglob("*") if not path.is_dir()]
    return sum({file.st_ino: file.st_size for file in files}.values())


def name_nothing(site):
    (site.folder / "config" / "config.yaml").write_text(json.dumps({"store": str(site.store)}))


def test_it_shows_what_would_be_freed_and_removes_only_when_told(site):
    site.says("gc", "--yes")
    assert "There is nothing to remove." in site.says("gc")
    site.edit({STEPS: scans.steps(count=100, size=16)[:-2] + scans.steps()[-1:]})
    site.make("infer_star")
    before, size = snapshot(site.folder), used_bytes(site.store)
    shown = site.says("gc")
    assert "4 tasks  unreferenced tasks" in shown
    assert "Nothing was removed" in shown
    assert snapshot(site.folder) == before

    output = site.says("gc", "--yes")
    freed = shown.partition("would free: ")[2].partition("\n")[0]
    assert f"Freed {freed}." in output
    # The config's own record is written anew.
    assert freed in {format_size(size - used_bytes(site.store) + n) for n in range(0, 4000, 100)}
    assert [site.count(stage) for stage in ("prepare", "shard", "train", "infer")] == [2, 1, 1, 1]
    pooled = {path.stat().st_ino for path in site.store.glob("parts/*/*.h5")}
    assert pooled == {path.stat().st_ino for path in site.store.glob("prepare/*/shard-*.h5")}
    assert len(list(site.store.glob("parts/*/*.json"))) == len(pooled)
    assert site.make("infer_star") == site.make("shard_star") == []
    site.says("verify")


@pytest.mark.parametrize(("answer", "left"), [(b"y\n", 0), (b"\n", 1)])
def test_on_a_terminal_it_asks(site, answer, left):
    name_nothing(site)
    ours, theirs = pty.openpty()
    os.write(ours, answer)
    done = subprocess.run([LONGHAUL, "gc"], cwd=site.folder, stdin=theirs, capture_output=True)
    for end in (ours, theirs):
        os.close(end)
    assert b"Remove it? [y/N]" in done.stdout
    assert site.count("train") == left


@given(st.lists(st.tuples(st.integers(1, 99), st.sets(st.sampled_from("abc"), min_size=1))))
def test_a_file_is_freed_only_with_its_last_name(tmp_path_factory, files):
    root = tmp_path_factory.mktemp("links")
    for name in "abc":
        (root / name).mkdir()
    for number, (size, (first, *others)) in enumerate(files):
        (root / first / str(number)).write_bytes(bytes(size))
        for other in others:
            os.link(root / first / str(number), root / other / str(number))
    freed = sum(sizes_freed([root / "a", root / "b"]).values())
    assert freed == sum(size for size, folders in files if "c" not in folders)


def test_a_project_that_found_everything_done_keeps_it_but_not_by_a_dry_run(site, neighbour):
    name_nothing(site)
    assert neighbour.run("-n", "decompress_star").did_nothing
    assert "used by" not in site.says("gc")
    assert neighbour.run("decompress_star").did_nothing
    assert f"2 tasks  used by {neighbour.folder}" in site.says("gc", "--yes")
    assert [site.count(stage) for stage in ("download", "decompress", "train")] == [1, 1, 0]


def test_a_project_that_cannot_be_seen_keeps_its_tasks_until_it_is_forgotten(site, neighbour):
    neighbour.make("infer_star")
    shutil.rmtree(neighbour.folder)
    name_nothing(site)
    assert "which cannot be seen from here" in site.says("gc", "--yes")
    assert len(site.receipts()) == 9
    assert "no record of that id" in site.longhaul("gc", "--forget", "nowhere").error
    site.says("gc", "--forget", neighbour.folder)
    assert len(site.receipts()) == 9
    site.says("gc", "--yes", "--forget", neighbour.folder)
    assert used_bytes(site.store) < 2000


def test_a_command_that_is_refused_leaves_its_project_what_it_had_named(site, neighbour):
    neighbour.make("infer_star")
    neighbour.edit({"datasets.star.fields.frames.member": "dta"})
    with pytest.raises(LonghaulError, match="no member dta"):
        neighbour.make("infer_star")
    name_nothing(site)
    site.says("gc", "--yes")
    assert len(site.receipts()) == 9


def test_each_variant_of_a_config_keeps_its_own(site):
    for name, seed in (("a.yaml", 1), ("b.yaml", 2), ("b.yaml", 3)):
        site.edit({"experiments.star.train.seed": seed}, name)
        site.make("train_star", name)
    (site.folder / "a.yaml").unlink()
    output = site.says("gc", "--yes", "--configfile", "b.yaml")
    assert sorted(r["settings"]["train"]["seed"] for r in site.receipts("train")) == [0, 1, 3]
    (line,) = [line for line in output.splitlines() if "--configfile a.yaml (gone)" in line]
    site.says("gc", "--yes", "--forget", line.rpartition("[")[2].rstrip("]"))
    assert sorted(r["settings"]["train"]["seed"] for r in site.receipts("train")) == [0, 3]


def test_targets_narrow_what_may_go_and_never_what_stays(site):
    site.edit({"datasets.star.split.gap_px": 8})
    site.make("infer_star")
    site.says("gc", "--yes", "shard_star")
    assert [site.count(stage) for stage in ("shard", "train", "infer")] == [1, 2, 2]


def test_a_waiting_command_keeps_what_it_planned_when_the_config_is_edited(site):
    site.edit({LR: 3e-4})
    with site.planned("infer_star") as run:
        name_nothing(site)
        assert "in use by the command that is process" in site.says("gc", "--yes", "--unfinished")
        assert run() == ["train", "infer"]
    site.says("gc", "--yes")
    assert site.receipts() == []


def test_a_job_that_outlives_its_command_keeps_its_inputs(site):
    site.edit({LR: 3e-4})
    key = site.status()["train star"]["key"]
    with site.planned("train_star"):
        (record,) = site.store.glob("names/command-*")
        text = record.read_text()
    record.write_text(text)
    name_nothing(site)
    with site.at_work_on(key):
        site.says("gc", "--yes")
        assert site.count("shard") == 1
    site.says("gc", "--yes")
    assert site.count("shard") == 0
    assert [path.name for path in site.store.glob("locks/*")] == ["names"]
    assert not record.exists()


def test_a_command_that_starts_while_it_asks_keeps_its_tasks(site, neighbour, monkeypatch):
    name_nothing(site)
    monkeypatch.setattr(gc, "_confirm", lambda: neighbour.make("shard_star") == [])
    assert "came into use meanwhile" in site.says("gc")
    assert [site.count(stage) for stage in ("prepare", "shard", "train")] == [1, 1, 0]
    assert len(list(site.store.glob("parts/*/*.h5"))) == 4


def test_a_command_waits_for_the_renames_and_then_makes_what_is_gone(site, neighbour):
    stages = []
    command = threading.Thread(target=lambda: stages.extend(neighbour.make("download_star")))
    with gc_roots.roots_lease(site.store):
        command.start()
        command.join(1)
        assert command.is_alive()
        shutil.rmtree(site.task("download"))
    command.join()
    assert stages == ["download"]


def test_unfinished_work_goes_only_when_asked_and_never_if_it_is_named(site):
    train = site.task("train")
    (train / "receipt.json").unlink()
    (train / "work").mkdir()
    site.says("gc", "--yes", "--unfinished")
    name_nothing(site)
    assert "--unfinished removes it" in site.says("gc", "--yes")
    assert (train / "work").exists()
    site.says("gc", "--yes", "--unfinished")
    assert not train.exists()


def test_a_shorter_training_stays_until_the_longer_one_has_built_on_it(site):
    shorter = site.task("train")
    site.edit({"experiments.star.train.epochs": 2})
    site.says("gc", "--yes")
    site.make("train_star")
    assert shorter.name in [r["run"]["continued_from"] for r in site.receipts("train")]
    site.says("gc", "--yes")
    assert not shorter.exists()


def test_what_cannot_be_planned_just_now_stays(site):
    site.edit({"datasets.star.files.scan": {"path": "not-mounted.npz", "url": None}})
    assert "Warning: datasets.star.files.scan" in site.says("gc", "--yes")
    assert len(site.receipts()) == 9


def test_a_record_that_cannot_be_read_stops_it(site, neighbour):
    before = set(site.store.glob("names/*"))
    neighbour.make("download_star")
    (record,) = set(site.store.glob("names/*")) - before
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format_version": 9}))
    assert "Upgrade longhaul" in site.longhaul("gc", "--yes").error
    record.write_text("{")
    assert f"--forget {record.stem}" in site.longhaul("gc", "--yes").error
    site.says("gc", "--yes", "--forget", record.stem)
    assert not record.exists()


def test_it_clears_away_what_is_ours_and_nothing_else(site, tmp_path):
    flip_a_bit(site.task("download") / "content")
    site.says("verify", code=1)
    (site.task("train") / "work").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside" / "file").touch()
    (site.task("train") / "work" / "link").symlink_to(tmp_path / "outside")
    foreign = [site.store / "train" / "notes", site.store / "future" / f"a-{'0' * 16}"]
    for folder in foreign:
        folder.mkdir(parents=True)
    site.says("gc", "--yes", "--unfinished")
    assert not [*site.store.glob("damaged/*/*"), *site.store.glob("train/*/work")]
    assert all(path.exists() for path in [*foreign, tmp_path / "outside" / "file"])


@pytest.mark.parametrize("renames", [1, 4, 9])
def test_an_interrupted_one_leaves_tasks_whole_and_the_next_ends_its_work(
    site, monkeypatch, renames
):
    name_nothing(site)
    calls, real = [], durable.rename

    def interrupted(source, target):
        if len(calls) == renames:
            raise KeyboardInterrupt
        real(source, target)
        if "trash" in target.parts:
            calls.append(target)

    with monkeypatch.context() as patch:
        patch.setattr(durable, "rename", interrupted)
        site.says("gc", "--yes", code=1)
    assert trash_in(site.store)
    assert "lacks files" not in site.says("verify")
    site.says("gc", "--yes")
    assert used_bytes(site.store) < 2000
