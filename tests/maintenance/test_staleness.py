"""A result never mixes two makings of one task."""

import hashlib
import json
import shutil

import numpy as np
import pytest

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset
from longhaul.store.staleness import SOURCES
from tests.maintenance.site import Site, flip_a_bit
from tests.server import Server

DRAW = {"name": "draw", "command": "date +%N > n.txt"}


def npy(folder, level):
    np.save(folder / "x.npy", np.full((4, 2, 2), level, "f4"))
    return (folder / "x.npy").read_bytes()


def exported(site, name="d"):
    return Dataset(site.results / f"{name}.export")[0]["frames"].max()


def as_0_1_0_wrote_them(site):
    for path in site.store.glob("*/*/receipt.json"):
        receipt = json.loads(path.read_text())
        for read in receipt["inputs"].values():
            del read[SOURCES]
        path.write_text(json.dumps(receipt))


def purge(site, *patterns):
    for path in (path for pattern in patterns for path in site.folder.glob(pattern)):
        shutil.rmtree(path)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_download_with_other_bytes_renews_all_that_follows(tmp_path, is_old):
    with Server() as server:
        dataset = {"files": {"x": {"url": server.serve("x.npy", npy(tmp_path, 1))}}}
        dataset["fields"] = {"frames": {"file": "x"}}
        site = Site.create(tmp_path, {"datasets": {"d": dataset}})
        site.make("export_d")
        if is_old:
            as_0_1_0_wrote_them(site)
        purge(site, "store/download", ".snakemake")
        assert (site.make("download_d"), site.make("export_d")) == (["download"], [])
        server.serve("x.npy", npy(tmp_path, 2))
        purge(site, "store/download", ".snakemake")
        assert site.make("shard_d") == []
        site.make("download_d")
        # The shards come first, so that the export cannot go by its input being outdated.
        assert site.make("shard_d") == ["decompress", "prepare", "shard"]
        assert (site.make("export_d"), exported(site)) == (["export"], 2)


@pytest.mark.parametrize("is_old", [False, True])
def test_a_stage_with_other_bytes_renews_those_after_it_and_loses_none(tmp_path, is_old):
    use = {"name": "use", "command": "cp {stages.draw}/n.txt ."}
    site = Site.create(tmp_path, {"experiments": {"e": {"run": [DRAW, use]}}})
    site.make("run_e")
    first = site.result("e/use/n.txt")
    if is_old:
        as_0_1_0_wrote_them(site)
    purge(site, "store/run/e.draw-*", "results/e/draw")
    site.make("run_e")
    assert site.result("e/draw/n.txt") == site.result("e/use/n.txt") != first
    assert [path.read_bytes() for path in site.store.glob("superseded/run/*/files/n.txt")] == [
        first
    ]


def test_the_same_bytes_renew_nothing(tmp_path):
    run = [{"name": "a", "command": "echo 1 > n.txt"}, DRAW]
    site = Site.create(tmp_path, {"experiments": {"e": {"run": run}}})
    site.make("run_e")
    before = site.result("e/draw/n.txt")
    purge(site, "store/run/e.a-*", "results/e/a")
    site.make("run_e")
    assert site.result("e/draw/n.txt") == before


def two_readers(tmp_path):
    """Of one dataset's stage, which has been purged since the first was run."""
    copy = {"name": "use", "command": "cp {stages.draw}/n.txt ."}
    experiments = {
        name: {"dataset": "d", "run": [copy | {"params": {"of": name}}]} for name in ("e", "f")
    }
    site = Site.create(tmp_path, {"datasets": {"d": {"run": [DRAW]}}, "experiments": experiments})
    site.make("run_e")
    purge(site, "store/run/d.draw-*")
    return site


def test_a_task_that_was_planned_as_done_is_renewed_by_the_same_command(tmp_path):
    site = two_readers(tmp_path)
    site.make("all")
    assert site.result("e/use/n.txt") == site.result("f/use/n.txt")


def test_or_else_the_command_says_so_and_does_not_show_it(tmp_path):
    site = two_readers(tmp_path)
    run = site.attempt("run_e", "run_f")
    if run.code:
        assert "rebuilt, and its content changed. Run the same command" in run.error
        assert not (site.results / "e/use/n.txt").exists()
        site.make("run_e")
    assert site.result("e/use/n.txt") == site.result("f/use/n.txt")


def test_data_that_only_rounds_differently_retrains_nothing(site):
    path = site.task("train") / "receipt.json"
    receipt = json.loads(path.read_text())
    receipt["inputs"]["samples"]["digest"] = "0" * 64
    receipt["run"] |= {"torch": "2.5.1+cu124", "numpy": "2.0.0"}
    path.write_text(json.dumps(receipt))
    assert site.make("infer_star") == []
    assert "train star stays as it was made, with numpy 2.0.0 (now 2." in site.says("why")
    site.run("report")
    assert "Made with torch 2.5.1+cu124 (now 2." in site.result("report.html").decode()


def test_a_file_that_a_command_names_by_its_path_counts_unless_it_writes_it(tmp_path):
    dark, gain, trace = (tmp_path / name for name in ("dark.txt", "my gain.txt", "trace"))
    stage = {"name": "a", "command": f"cat {dark} {{params.g}} > x; echo ran >> {trace}"}
    site = Site.create(
        tmp_path, {"experiments": {"e": {"run": [stage | {"params": {"g": str(gain)}}]}}}
    )
    trace.touch()
    for contents in ("12", "32", "34"):
        dark.write_text(contents[0]), gain.write_text(contents[1])
        assert site.make("run_e") == ["run"]
        assert site.result("e/a/x").decode() == contents
    dark.touch(), gain.unlink(), trace.write_text("")
    assert site.make("run_e") == []
    dark.write_text("5")
    assert f"the content of {dark} has changed" in site.says("why")


def test_an_input_that_was_edited_in_the_store_is_not_read(site):
    flip_a_bit(site.task("shard") / "shard-00000.h5")
    site.edit({"experiments.star.train.seed": 5})
    with pytest.raises(LonghaulError, match=r"00000\.h5 has been modified.*longhaul verify"):
        site.make("train_star")


@pytest.fixture
def pinned(tmp_path):
    with Server() as server:
        content = npy(tmp_path, 1)
        source = {
            "url": server.serve("a/x.npy", content),
            "sha256": hashlib.sha256(content).hexdigest(),
        }
        dataset = {"files": {"x": source}, "fields": {"frames": {"file": "x"}}}
        run = [{"name": "s", "command": "cp {files.x} ."}]
        config = {"datasets": {"d": dataset}, "experiments": {"e": {"dataset": "d", "run": run}}}
        site = Site.create(tmp_path, config)
        site.make("export_d"), site.make("run_e")
        site.source, site.mirror = source, server.serve("b/x.npy", content)
        site.other = server.serve("c/x.npy", npy(tmp_path, 2))
        yield site


def over(site, target, **source):
    (site.folder / "over.yaml").write_text(
        json.dumps({"datasets": {"d": {"files": {"x": source}}}})
    )
    return site.make(target, "over.yaml")


def test_another_file_does_not_inherit_the_checksum_and_with_it_the_data(pinned):
    md5 = hashlib.md5((pinned.folder / "x.npy").read_bytes()).hexdigest()
    for source in ({}, {"md5": md5}):
        with pytest.raises(LonghaulError, match=r"(?s)inherited checksum.*wrong sha256"):
            over(pinned, "export_d", url=pinned.other, **source)
        assert not (pinned.results / "d.export/manifest.json").exists()
    with pytest.raises(LonghaulError, match=r"typo\.npy does not exist"):
        over(pinned, "export_d", path="typo.npy")
    over(pinned, "export_d", url=pinned.other, sha256=None)
    assert exported(pinned) == 2


def test_a_mirror_is_fetched_once_unless_it_is_vouched_for_and_repeats_nothing(pinned):
    assert over(pinned, "export_d", url=pinned.mirror, sha256=pinned.source["sha256"]) == []
    assert over(pinned, "export_d", url=[pinned.mirror, pinned.source["url"]]) == []
    assert over(pinned, "export_d", url=pinned.mirror) == ["download"]
    purge(pinned, "store/download")
    assert [over(pinned, target, url=pinned.mirror) for target in ("export_d", "run_e")] == [[], []]


def test_a_sweep_over_addresses_confirms_each_new_one(pinned):
    urls = [pinned.source["url"], pinned.other]
    pinned.edit({"experiments.e.matrix": {"dataset.files.x.url": urls}})
    with pytest.raises(LonghaulError, match="inherited checksum"):
        pinned.make("run_e")


@pytest.mark.parametrize(
    "reading",
    [
        {"command": "cat {params.dir}/dark.txt > x", "params": {"dir": "DATA"}},
        {"command": 'cat "$D"/dark.txt > x', "env": {"D": "DATA"}},
        {"command": "cat DATA/*.txt > x"},
    ],
)
def test_a_named_file_counts_for_what_follows_after_a_purge_too(tmp_path, reading):
    reading = json.loads(json.dumps(reading).replace("DATA", str(tmp_path)))
    config = {"datasets": {"d": {"run": [{"name": "a", **reading}]}}}
    config["experiments"] = {
        "e": {"dataset": "d", "run": [{"name": "b", "command": "cp {stages.a}/x ."}]}
    }
    site = Site.create(tmp_path, config)
    for content in (b"1", b"2"):
        (tmp_path / "dark.txt").write_bytes(content)
        site.make("run_e")
        assert site.result("e/b/x") == content
        purge(site, "store")


def test_a_named_file_that_changes_between_attempts_or_stages_is_not_mixed_in(tmp_path):
    dark, go = tmp_path / "dark.txt", tmp_path / "go"
    first = {"name": "a", "command": [f"cat {dark} > x", f"test -d {go}; cat {dark} >> x"]}
    site = Site.create(tmp_path, {"experiments": {"e": {"run": [first]}}})
    dark.write_text("1")
    with pytest.raises(LonghaulError, match="command 2 of 2"):
        site.make("run_e")
    dark.write_text("2"), go.mkdir()
    site.make("run_e")
    assert site.result("e/a/x") == b"22"

    second = {"name": "b", "command": f"echo 3 >> {dark}"}
    site.edit({"experiments.e.run": [first, second]})
    with pytest.raises(LonghaulError, match=r"dark\.txt has changed since .*`untracked`"):
        site.make("run_e")
    site.edit({"experiments.e.run": [first | {"untracked": str(dark)}, second]})
    site.make("run_e")
    assert site.make("run_e") == []


def test_a_purged_stage_comes_back_from_another_experiments_results(tmp_path):
    site = Site.create(tmp_path, {"experiments": {"e": {"run": [DRAW]}, "c": {"run": [DRAW]}}})
    site.make("run_e")
    purge(site, "store")
    site.make("run_c")
    assert site.result("c/draw/n.txt") == site.result("e/draw/n.txt")
