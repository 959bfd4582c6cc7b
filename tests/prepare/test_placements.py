"""Volumes from a list to samples, with the upsampling in each of its places."""

import json
import shutil
import tarfile
from functools import cache
from unittest.mock import patch

import h5py
import numpy as np
import pytest
import tifffile

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.loader import Loader, node_copy, preload
from longhaul.models.autophasenn import recipes
from longhaul.shards import Dataset
from longhaul.stages import screening
from tests import volumes
from tests.list_server import ListServer
from tests.planned import Planned
from tests.preemptions import in_attempts
from tests.server import Fault, Server

UPSAMPLE = [{"upsample": {"size": 32}}]
OVERSAMPLE = [{"oversample": {"recipe": "noisy", "size": 32, "ratios": [1, [1, 2, 2]]}}]
CAST = [{"cast": {"field": "diffraction", "dtype": "complex64"}}]
ALL_TRAIN = {"by": "random", "val": 0, "test": 0}
ONCE, OWN, LOADING = "datasets.d.prepare", "experiments.e.prepare", "experiments.e.while_loading"
LIMIT = "datasets.d.files.all.limit"

# Identities follow the server's port, so a random split of few samples might leave one empty.
FEW = {
    LIMIT: 18,
    "datasets.d.split": {"by": "range", "train": [0, 8], "val": [8, 10], "test": [16, 18]},
}


@cache
def published(number):
    return volumes.saved(volumes.diffraction(number, 8))


@pytest.fixture
def server():
    with ListServer(published) as server:
        yield server


@pytest.fixture
def project(server, tmp_path):
    (tmp_path / "list.txt").write_text(server.listing(60))
    dataset = {
        "files": {"all": {"path": str(tmp_path / "list.txt"), "list": True, "limit": 42}},
        "fields": {"diffraction": {"file": "all", "members": "*"}},
        "split": {"by": "random", "val": 0.3, "test": 0.3},
        "samples_per_part": 16,
    }
    experiment = {"dataset": "d", "model": {"name": "autophasenn", "size": 32}}
    return Planned(tmp_path / "a", {"datasets": {"d": dataset}, "experiments": {"e": experiment}})


def everything(splits):
    return {name: split.read(slice(None)) for name, split in splits.items()}


def stages(project):
    return [receipt.stage for receipt in project.ran]


def importing(project, reference):
    other = Planned(project.folder.with_name("b"), project.config | {"store": "unused"})
    other.config["store"] = str(other.store)
    return other, {"datasets.d.reference": reference}


@pytest.mark.parametrize("steps", [UPSAMPLE, OVERSAMPLE], ids=["upsample", "oversample"])
def test_every_placement_gives_the_same_samples_from_one_download(project, server, steps):
    once = project.samples("e", {ONCE: steps})
    expected, attributes = everything(once), once["train"].attributes
    assert list(expected["train"]) == ["identity", "magnitude", "object", "synthetic"]
    identities = [set(batch["identity"].tolist()) for batch in expected.values()]
    assert sum(map(len, identities)) == len(set.union(*identities)) == 42

    def assert_same(splits):
        np.testing.assert_equal(everything(splits), expected)
        assert (splits["val"].attributes, splits["val"].fields) == (attributes, once["val"].fields)
        np.testing.assert_array_equal(splits["val"].indices, once["val"].indices)

    assert_same(project.samples("e", {OWN: steps}))
    assert stages(project) == []
    assert_same(project.samples("e", {LOADING: steps}, threads=2))
    stored = sum(output["size"] for output in project.ran[-1].outputs.values())
    assert stored < 1.1 * 42 * len(published(0))
    assert_same(project.samples("e", {ONCE: steps, "datasets.d.samples_per_part": 5}, threads=3))

    # Steps that all share run once, and each experiment's own start from their result.
    shared = {ONCE: CAST}
    project.run("prepare", "d", shared)
    assert_same(project.samples("e", shared | {OWN: steps}))
    assert [list(receipt.inputs) for receipt in project.ran] == [["samples"], ["samples"]]

    for exported, later in [({ONCE: steps}, {}), ({}, {LOADING: steps}), ({}, {OWN: steps})]:
        project.run("export", "d", exported)
        other, over = importing(project, {"path": str(project.folder / "results" / "d.export")})
        assert_same(other.samples("e", over | later))
        assert stages(other).count("prepare") == (OWN in later)
    assert set(server.asked.values()) == {1}


def test_steps_that_run_while_loading_work_on_a_nodes_copy_and_preloaded(project, tmp_path):
    fresh = project.samples("e", {LOADING: [{"upsample": {"size": 32, "noise": "fresh"}}]})
    with pytest.raises(LonghaulError, match="changes in each"):
        preload(fresh["train"])
    expected, near = fresh["val"].read(slice(None)), node_copy(fresh["val"], tmp_path / "disk")
    shutil.rmtree(project.store)
    np.testing.assert_equal(preload(near).read(slice(None)), expected)


def test_the_samples_are_the_recipes_in_the_lists_order(project):
    clean = [{"upsample": {"size": 32, "noise": "none"}}]
    val = project.samples("e", {ONCE: clean})["val"]
    for number, found in zip(val.indices, val.read(slice(None))["magnitude"], strict=True):
        expected, _ = volumes.noisy(volumes.diffraction(int(number), 8), 32)
        np.testing.assert_allclose(found, expected, atol=1e-4)


def test_fresh_noise_changes_with_the_epoch_and_resumes_to_the_same_bits(project):
    fixed = project.samples("e", {ONCE: UPSAMPLE})["train"]
    fresh = [{"upsample": {"size": 32, "noise": "fresh"}}]
    splits = project.samples("e", {LOADING: fresh})
    loader, val = Loader(splits["train"], 4), Loader(splits["val"], 4)
    np.testing.assert_equal(list(val.epoch(0)), list(val.epoch(1)))
    first, second = list(loader.epoch(0)), list(loader.epoch(1))
    np.testing.assert_equal(first, list(Loader(fixed, 4).epoch(1)))
    np.testing.assert_equal(list(loader.epoch(1, start_step=2)), second[2:])
    assert (first[0]["magnitude"] != second[0]["magnitude"]).mean() > 0.5
    np.testing.assert_array_equal(first[0]["object"], second[0]["object"])
    for place in (ONCE, OWN):
        with pytest.raises(LonghaulError, match="Move the step to an experiment's while_loading"):
            project.plan({place: fresh})


@pytest.mark.parametrize("steps", [UPSAMPLE, OVERSAMPLE], ids=["upsample", "oversample"])
def test_a_higher_limit_prepares_only_what_is_new_and_moves_no_sample(project, steps):
    few = everything(project.samples("e", {ONCE: steps}))
    with patch.object(recipes, "magnitude_of", wraps=recipes.magnitude_of) as upsampled:
        more = everything(project.samples("e", {ONCE: steps, LIMIT: 55}))
    # The first sample is always made, to check the others against.
    assert upsampled.call_count == (1 + 55 - 42) * (2 if steps is OVERSAMPLE else 1)
    for split, batch in few.items():
        count = len(batch["identity"])
        np.testing.assert_equal({name: each[:count] for name, each in more[split].items()}, batch)
    grown = project.ran[1]
    for folder in ("prepare", "shard", "parts"):
        shutil.rmtree(project.store / folder)
    assert project.run("prepare", "d", {ONCE: steps, LIMIT: 55})[0].outputs == grown.outputs


@pytest.mark.parametrize("steps", [UPSAMPLE, OVERSAMPLE], ids=["upsample", "oversample"])
def test_steps_after_the_datasets_own_also_run_only_on_what_is_new(project, steps):
    def over(limit):
        return {ONCE: CAST, OWN: steps, LIMIT: limit, "datasets.d.split": ALL_TRAIN}

    project.samples("e", over(11))
    project.run("prepare", "d", over(13))
    with patch.object(recipes, "magnitude_of", wraps=recipes.magnitude_of) as upsampled:
        grown = everything(project.samples("e", over(18)))
    assert upsampled.call_count == (18 - 11) * (2 if steps is OVERSAMPLE else 1)
    np.testing.assert_equal(grown, everything(project.samples("e", over(18) | {ONCE: []})))


def test_a_higher_limit_repacks_copies_and_imports_only_the_shards_that_are_new(project):
    shards = {"datasets.d.shards": {"compression": "gzip", "samples_per_shard": 12}}
    folder = project.folder / "results" / "d.export"
    other, over = importing(project, {"path": str(folder)})

    def written(limit):
        project.run("export", "d", shards | {LIMIT: limit})
        (fetched,) = other.run("download", "d", over)
        places = [folder, *project.store.glob(f"export/*{project.ran[-1].key[:16]}")]
        places += other.store.glob(f"download/*{fetched.key[:16]}")
        return [[p.stat().st_mtime_ns for p in sorted(each.glob("shard-*"))] for each in places]

    # The first two of them hold what the first two parts do, which are full.
    for before, after in zip(written(36), written(50), strict=True):
        assert (after[:2], len(after)) == (before[:2], 5)
    found = Dataset(folder).read(slice(None))["diffraction"]
    np.testing.assert_array_equal(found, [volumes.diffraction(n, 8) for n in range(50)])


def test_a_killed_copy_of_an_export_carries_on(project):
    copied, copy = [], shutil.copyfile

    def copy_three(source, target):
        if len(copied) == 3:
            raise KeyboardInterrupt
        copied.append(copy(source, target))

    with patch.object(shutil, "copyfile", copy_three), pytest.raises(KeyboardInterrupt):
        project.run("export", "d")
    (receipt,) = [each for each in project.ran if each.stage == "export"]
    with patch.object(shutil, "copyfile", wraps=copy) as rest:
        project.run("export", "d")
    assert rest.call_count == len(receipt.outputs) - 3
    for name, output in receipt.outputs.items():
        assert durable.file_digest(project.folder / "results/d.export" / name) == output["sha256"]


def test_unreadable_files_fail_by_name_unless_allowed_and_are_then_listed(project, server):
    whole = everything(project.samples("e", {ONCE: UPSAMPLE}))
    spoilt = {0: b"", 7: published(7)[:999], 20: volumes.saved(np.full((8, 8, 8), np.nan, complex))}
    server.content = lambda number: spoilt.get(number, published(number))
    shutil.rmtree(project.store)
    shutil.rmtree(project.folder / "state")

    def allowing(count):
        return {ONCE: UPSAMPLE, "datasets.d.allow_missing": count}

    server.gone = {30}
    with pytest.raises(LonghaulError, match=r"4 of 42 files(.|\n)*/0/7\.npy\) is cut off"):
        project.samples("e", allowing(3))
    with patch.object(screening, "BLOCK_ROWS", 8):
        project.run("download", "d", allowing(4))
        (receipt,), _ = in_attempts(
            lambda preemption: project.run("prepare", "d", allowing(4), preemption=preemption),
            [3, 9, 25],
        )
    assert list(receipt.facts["missing"]) == [server.url(n) for n in (0, 7, 20, 30)]
    for name, batch in everything(project.samples("e", allowing(4))).items():
        rest = np.isin(whole[name]["identity"], batch["identity"])
        np.testing.assert_array_equal(batch["magnitude"], whole[name]["magnitude"][rest])
    server.gone = set()
    with pytest.raises(LonghaulError, match=r"/0/0\.npy\) is not a NumPy array"):
        project.samples("e", allowing(0))


@pytest.mark.parametrize(
    ("odd", "steps", "message"),
    [
        (volumes.diffraction(0, 6), [], r"/0/9\.npy\) gives diffraction of 6×6×6 complex64, but"),
        (volumes.diffraction(0, 8) * 0, UPSAMPLE, r"nothing is left.*The sample is .*/0/9\.npy"),
    ],
)
def test_a_member_that_is_unlike_the_others_is_named(project, server, odd, steps, message):
    server.content = lambda number: volumes.saved(odd) if number == 9 else published(number)
    with pytest.raises(LonghaulError, match=message):
        project.run("prepare", "d", {ONCE: steps})


@pytest.mark.parametrize("steps", [{ONCE: CAST, OWN: UPSAMPLE}, {LOADING: UPSAMPLE}])
def test_a_stored_volume_that_a_later_step_refuses_is_named(project, server, steps):
    server.content = lambda n: volumes.saved(volumes.diffraction(0, 8) * (n != 17))
    where = f"^{[*steps][-1]}, step upsample: "
    with pytest.raises(LonghaulError, match=f"{where}.*nothing is left.*The sample is number 17,"):
        everything(project.samples("e", steps | FEW, threads=2))


def test_a_list_may_name_files_in_hidden_folders(project):
    with Server() as server:
        urls = [server.serve(name, published(0)) for name in ("a.npy", ".data/b.npy")]
        (project.folder.parent / "list.txt").write_text("\n".join(urls))
        assert (
            project.run("prepare", "d", {"datasets.d.split": ALL_TRAIN})[-1].facts["samples"] == 2
        )


@pytest.fixture
def exported(project):
    project.run("export", "d", FEW | {ONCE: UPSAMPLE})
    return project.folder / "results" / "d.export"


def served(server, folder, **faults):
    for path in folder.iterdir():
        server.serve(f"set/{path.name}", path.read_bytes(), first=faults.get(path.stem[-1], ()))
    return server.url("set")


def test_an_export_says_where_it_came_from_and_is_fetched_through_faults(project, exported):
    text = (exported / "reference.json").read_text()
    tasks = json.loads(text)["provenance"]["tasks"]
    assert [task["stage"] for task in tasks] == ["download", "prepare", "shard"]
    assert tasks[0]["local_files"] == {
        "list.txt": durable.file_digest(exported.parents[2] / "list.txt")
    }
    assert tasks[1]["settings"]["prepare"][0]["threshold"] == 0.1
    assert str(project.folder.parent) not in text
    with Server() as server:
        url = served(server, exported, **{"1": [Fault(cut_after=99_999)]})
        pin = durable.file_digest(exported / "reference.json")
        other, over = importing(project, {"url": url, "sha256": pin})
        splits = other.samples("e", over | {"datasets.d.split": {"by": "range", "train": [0, 9]}})
    assert {name: len(split) for name, split in splits.items()} == {"train": 9}
    assert other.ran[1].facts["provenance"]["tasks"] == tasks
    assert "bytes=99999-" in server.header("Range")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda files: files["shard-00001.h5"].update(sha256="0" * 64), r"00001\.h5.*wrong sha256"),
        (lambda files: files.pop("shard-00001.h5"), "does not list the files of one dataset"),
        (lambda files: files.pop("manifest.json"), "does not list the files of one dataset"),
        (lambda files: files["manifest.json"].pop("size"), r"is not the reference\.json"),
        (
            lambda files: files.update({"../outside": files["manifest.json"]}),
            "not a dataset's file",
        ),
        (
            lambda files: files.update({"receipt.json": files["manifest.json"]}),
            "not a dataset's file",
        ),
    ],
)
def test_an_unsound_reference_is_refused_and_writes_nowhere_else(project, exported, spoil, message):
    index = json.loads((exported / "reference.json").read_text())
    spoil(index["files"])
    (exported / "reference.json").write_text(json.dumps(index))
    other, over = importing(project, {"url": exported.as_uri()})
    with pytest.raises(LonghaulError, match=rf"^datasets\.d\.reference.*{message}"):
        other.samples("e", over)
    assert not [*other.folder.rglob("outside"), *other.store.rglob("receipt.json")]


def test_a_reference_with_no_split_cannot_be_trained_on_without_one(project):
    project.run("export", "d", {ONCE: UPSAMPLE, "datasets.d.split": None, "experiments.e": None})
    other, over = importing(project, {"path": str(project.folder / "results" / "d.export")})
    with pytest.raises(LonghaulError, match="came without a split named train"):
        other.samples("e", over)


def test_measured_volumes_need_only_their_file_and_field_in_any_format(project, tmp_path):
    counts = [np.zeros(shape, np.uint16) for shape in [(9, 30, 20), (21, 12, 40)]]
    counts[0][2, 25, 3], counts[1][20, 5, 7] = 25, 49
    np.save(tmp_path / "scan10.npy", counts[1])
    tifffile.imwrite(tmp_path / "scan2.tif", counts[0])
    np.savez(tmp_path / "stack.npz", data=np.stack([counts[0], 4 * counts[0]]), energy=9.0)
    with h5py.File(tmp_path / "scan.nxs", "w") as file:
        file["entry/data"] = counts[1]
    with tarfile.open(tmp_path / "scans.tar", "w") as archive:
        for name in ("scan10.npy", "scan2.tif", "list.txt"):
            archive.add(tmp_path / name, name)
    for file, field, peaks in [
        ("scan2.tif", {}, [5]),
        ("scan.nxs", {"array": "/entry/data"}, [7]),
        ("stack.npz", {"member": "data"}, [5, 10]),
        ("scans.tar", {"members": "scan*"}, [5, 7]),
    ]:
        over = {ONCE: UPSAMPLE, "experiments.e.infer.datasets": ["m"]}
        over["datasets.m.files.scan.path"] = str(tmp_path / file)
        over["datasets.m.fields.intensity"] = {"file": "scan"} | field
        expected = np.zeros((len(peaks), 32, 32, 32), np.float32)
        expected[:, 16, 16, 16] = peaks
        found = project.samples("e", over, place="m").read(slice(None))["magnitude"]
        np.testing.assert_array_equal(found, expected, strict=True)
        assert project.run("prepare", "m", over) == []


def test_further_crystals_are_upsampled_as_the_experiments_own(project, server):
    expected = project.samples("e", {ONCE: UPSAMPLE})["test"]
    over = {LOADING: UPSAMPLE, "experiments.e.infer.datasets": ["m"]}
    over["datasets.m.files.more"] = project.config["datasets"]["d"]["files"]["all"]
    found = project.samples("e", over, place="m").read(expected.indices)
    np.testing.assert_equal(found, expected.read(slice(None)))


@patch("longhaul.models.autophasenn.inference._draw", lambda path, *_: path.touch())
def test_training_while_loading_gives_the_weights_and_scores_of_stored_samples(project):
    small = FEW | {
        "experiments.e.model.width": 1,
        "experiments.e.train": {"epochs": 2, "batch_size": 4},
    }

    def outputs(over):
        train, infer = project.run("infer", "e", small | over)[-2:]
        return train.facts["best_val_loss"], infer.outputs["predictions.h5"]

    stored = outputs({ONCE: UPSAMPLE})
    assert outputs({LOADING: UPSAMPLE}) == stored

    fresh = small | {LOADING: [{"upsample": {"size": 32, "noise": "fresh"}}]}
    (unbroken,) = project.run("train", "e", fresh)[-1:]
    assert unbroken.facts["best_val_loss"] != stored[0]
    for folder in (project.store / "train", project.folder / "results"):
        shutil.rmtree(folder)
    (resumed,), paces = in_attempts(
        lambda p: project.run("train", "e", fresh, preemption=p), [2, 3]
    )
    assert (len(paces), resumed.outputs["last.pt"]) == (3, unbroken.outputs["last.pt"])
