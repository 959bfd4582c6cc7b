"""Folders as sources, and images paired with their masks."""

import shutil
from itertools import pairwise

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.job import LocalFolder
from longhaul.prepare.pairing import masks_of
from longhaul.prepare.parts import stable_starts
from longhaul.prepare.segmentation import member_names
from longhaul.store import listings
from tests.pictures import SHAPE, encoded, folder_project, grey, save, write_pairs


@pytest.fixture
def data(tmp_path):
    write_pairs(tmp_path / "data", [1, 2, 10])
    return tmp_path / "data"


@pytest.fixture
def reads(monkeypatch):
    """The names of the PNGs that are read for their digests. New files count as settled."""
    names, digest = [], durable.file_digest

    def noting(path, *rest):
        names.extend([f"{path.parent.name}/{path.name}"] * (path.suffix == ".png"))
        return digest(path, *rest)

    monkeypatch.setattr(durable, "file_digest", noting)
    monkeypatch.setattr(listings, "SETTLED_AFTER_S", -1)
    return names


def everything(project, over=None):
    return project.samples("e", over)["train"].read(slice(None))


def names_by_split(project):
    return {s: member_names(each.read(slice(None))) for s, each in project.samples("e").items()}


@pytest.mark.parametrize("packed", [False, True])
def test_images_come_in_natural_order_with_their_own_masks_and_no_strays(data, packed):
    for stray in (".DS_Store", "Thumbs.db", "._2.png", "README.txt", ".cache/1.png"):
        (data / "image" / stray).parent.mkdir(exist_ok=True)
        (data / "image" / stray).write_text("stray")
    save(data / "label" / "0.png", grey(0))
    (data / "label" / "2.png").unlink()
    save(data / "label" / "2.TIF", grey(2) > 127)
    over = {"datasets.d.files.all.path": shutil.make_archive(data, "zip", data)} if packed else {}
    samples = everything(folder_project(data.parent), over)
    assert member_names(samples) == ["image/1.png", "image/2.png", "image/10.png"]
    np.testing.assert_array_equal(samples["image"][:, 0], [grey(1), grey(2), grey(10)])
    np.testing.assert_array_equal(samples["label"], (samples["image"][:, 0] > 127) * 255)


def test_new_files_prepare_only_the_parts_they_fall_in_and_move_no_sample(tmp_path):
    write_pairs(tmp_path / "data", range(40, 112, 2))
    split = {"by": "random", "val": 0.2, "test": 0.2}
    project = folder_project(tmp_path, samples_per_part=5, split=split)
    before = names_by_split(project)
    assert project.ran[0].facts["parts_made"] >= 8
    for number in (1, 71, 200):
        write_pairs(tmp_path / "data", [number])
        after = names_by_split(project)
        assert 1 <= project.ran[0].facts["parts_made"] <= 2
        new = f"image/{number}.png"
        assert {s: [name for name in names if name != new] for s, names in after.items()} == before
        assert sum(names.count(new) for names in after.values()) == 1
        before = after
    afresh = folder_project(tmp_path / "other", **project.config["datasets"]["d"])
    assert afresh.run("prepare", "d")[0].outputs == project.ran[0].outputs


@given(st.integers(0, 2**32), st.integers(1, 200), st.integers(1, 12), st.integers(0, 200))
def test_parts_are_bounded_and_a_new_sample_moves_only_starts_near_it(seed, count, most, place):
    identities, place = np.random.default_rng(seed).permutation(count + 1), place % (count + 1)
    before, after = (
        stable_starts(np.delete(identities, place), most),
        stable_starts(identities, most),
    )
    assert after[0] == 0
    assert all(0 < stop - start <= most for start, stop in pairwise([*after, count + 1]))
    moved = {start + (start >= place) for start in before[1:]} ^ set(after[1:])
    assert all(abs(start - place) <= most for start in moved)


def test_a_plan_reads_only_files_that_are_new_or_changed(data, reads):
    project = folder_project(data.parent)
    project.run("shard", "d")
    assert len(reads) == 6
    (data / "image" / ".DS_Store").write_text("stray")
    assert (project.run("shard", "d"), len(reads)) == ([], 6)
    (data / "image" / "1.png").touch()
    assert (project.run("shard", "d"), reads[6:]) == ([], ["image/1.png"])
    write_pairs(data, [3])
    save(data / "image" / "2.png", grey(7))
    assert project.run("shard", "d")[0].facts["samples"] == 4
    assert reads[7:] == ["image/2.png", "image/3.png", "label/3.png"]


def test_a_folder_may_move_or_be_archived_until_a_job_needs_it(data):
    project, moved = folder_project(data.parent), data.with_name("moved")
    project.run("shard", "d")
    data.rename(moved)
    assert project.run("shard", "d") == []
    assert project.run("shard", "d", {"datasets.d.files.all.path": str(moved)}) == []
    with pytest.raises(LonghaulError, match="data does not exist"):
        project.run("shard", "d", {"datasets.d.fields.image.channels": 3})


def test_a_job_ignores_files_that_arrive_and_refuses_those_that_change(data, tmp_path):
    digest = listings.list_folder(data, tmp_path / "memory").digest
    write_pairs(data, [3])
    source = LocalFolder(data, digest, tmp_path / "memory")
    assert len(source.members()) == 6
    save(data / "image" / "2.png", grey(7))
    with pytest.raises(LonghaulError, match=r"2\.png has changed or gone"):
        source.check()


def test_links_are_followed_but_not_in_circles(data, tmp_path):
    write_pairs(tmp_path / "more", [4])
    (data / "more").symlink_to(tmp_path / "more")
    (data / "image" / "up").symlink_to(data)
    names = listings.list_folder(data, tmp_path / "memory").files
    assert (len(names), "more/label/4.png" in names) == (8, True)


@pytest.mark.parametrize(
    ("patterns", "images", "masks"),
    [
        (("a/*", "b/*"), ["a/x/1.jpg", "a/y/1.jpg"], ["b/x/1.png", "b/y/1.png"]),
        (("*.jpg", "*_mask.png"), ["1.jpg", "10.jpg"], ["1_mask.png", "10_mask.png"]),
        (("1*", "*_mask.*"), ["10.jpg"], ["10_mask.png", "0_mask.png"]),
        (("s*_x.tif", "m*.png"), ["s1_x.tif", "s2_x.tif"], ["m1.png", "m2.png"]),
        (("*", "*"), ["v1.0.png", "v1.1.png", "\xe9.png"], ["v1.0", "v1.1", "e\u0301.png"]),
    ],
)
def test_masks_are_found_by_name_in_any_order(patterns, images, masks):
    assert masks_of(images, masks[::-1], patterns, "") == masks[: len(images)]


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (
            lambda data: (data / "label" / "2.png").rename(data / "label" / "3.png"),
            "1 of 3 images, such as image/2.png, have no mask",
        ),
        (
            lambda data: save(data / "label" / "2.png", grey(0).T),
            r"label/2.png\) has 20×12 pixels, and its image image/2.png has 12×20",
        ),
        (
            lambda data: save(data / "label" / "2.tif", grey(0)),
            "2.png and label/2.tif have the same base",
        ),
        (
            lambda data: save(data / "image" / "2.jpg", grey(0)),
            "2.jpg and image/2.png have the same base",
        ),
        (lambda data: (data / "image" / "2.png").write_bytes(b""), r"image/2.png\) is not"),
        (
            lambda data: save(data / "image" / "2.png", grey(0, (*SHAPE, 3))),
            r"image/2.png\) gives image of 3×12×20 uint8, but image/1.png gives 1×12×20",
        ),
        (
            lambda data: [save(data / f / "2.png", grey(0).T) for f in ("image", "label")],
            "gives image of 1×20×12 uint8.*`ragged: true` allows any size",
        ),
        (lambda data: (data / "image" / "3.png").symlink_to("gone"), "3.png cannot be read"),
        (lambda data: (shutil.rmtree(data), data.mkdir()), "data holds no files"),
    ],
)
def test_a_fault_in_a_folder_is_refused_by_name(data, spoil, complaint):
    spoil(data)
    with pytest.raises(LonghaulError, match=complaint):
        everything(folder_project(data.parent))


def test_ragged_images_are_stored_as_they_are_when_the_folder_grows_or_is_repacked(data):
    project, over = folder_project(data.parent), {"datasets.d.fields.image.ragged": True}
    everything(project, over)
    for field in ("image", "label"):
        save(data / field / "11.png", grey(11, (7, 31)))
    for shards in ({}, {"compression": "gzip", "samples_per_shard": 3}):
        samples = everything(project, over | {"datasets.d.shards": shards})
        np.testing.assert_array_equal(samples["image"][2], [grey(10)])
        np.testing.assert_array_equal(samples["label"][3], grey(11, (7, 31)))
    over["experiments.e.while_loading"] = [{"classes": {"values": list(range(255))}}]
    with pytest.raises(LonghaulError, match="stored samples of differing sizes"):
        everything(project, over)


def test_channels_makes_grey_and_colour_images_alike(data):
    save(data / "image" / "2.png", np.full((*SHAPE, 3), (200, 100, 0), np.uint8))
    project = folder_project(data.parent)
    one, three = (everything(project, {"datasets.d.fields.image.channels": n}) for n in (1, 3))
    np.testing.assert_array_equal(one["image"][:2, 0], [grey(1), np.full(SHAPE, 118)])
    np.testing.assert_array_equal(three["image"][0], [grey(1)] * 3)


def test_the_classes_step_numbers_a_masks_values_and_names_a_mask_with_another(data):
    project = folder_project(data.parent, prepare=[{"classes": {"values": [255, 0]}}])
    np.testing.assert_array_equal(everything(project)["label"][0], grey(1) <= 127)
    save(data / "label" / "10.png", np.full(SHAPE, 128, np.uint8))
    with pytest.raises(LonghaulError, match=r"label holds 128.*image/10\.png"):
        everything(project)


def test_images_and_masks_may_be_two_stacks(tmp_path):
    (tmp_path / "data").mkdir()
    stack = grey(0, (5, *SHAPE))
    tifffile.imwrite(tmp_path / "data" / "image.tif", stack)
    tifffile.imwrite(tmp_path / "data" / "label.tif", stack % 2)
    fields = {f: {"file": "all", "member": f"{f}.tif"} for f in ("image", "label")}
    project = folder_project(tmp_path, fields=fields)
    np.testing.assert_array_equal(everything(project)["label"], stack % 2)
    assert [receipt.stage for receipt in project.run("infer", "e")] == ["train", "infer"]


@pytest.mark.parametrize(
    ("chosen", "numbers"), [("all", [0, 1, 2, 3]), (3, [0, 0, 0, 1]), ([3, 1], [0, 2, 0, 1])]
)
def test_run_lengths_give_one_class_or_several_and_unlisted_images_none(data, chosen, numbers):
    classes = {1: grey(1) % 4, 2: np.zeros(SHAPE, int), 10: grey(10) % 4}
    rows = [f"{n}.jpg,{k},{encoded(classes[n] == k)}" for n in (10, 1) for k in (1, 2, 3)]
    (data / "train.csv").write_text("\n".join(["ImageId,ClassId,EncodedPixels", *rows]))
    label = {"member": "train.csv", "run_lengths": chosen}
    samples = everything(folder_project(data.parent), {"datasets.d.fields.label": label})
    np.testing.assert_array_equal(samples["label"], np.take(numbers, list(classes.values())))


def test_a_changed_row_of_run_lengths_prepares_only_its_image(data):
    project, table = folder_project(data.parent, samples_per_part=1), data / "t.csv"
    over = {"datasets.d.fields.label": {"member": "t.csv", "run_lengths": [1]}}
    for rows, made in (("1.png,1,1 2", 3), ("2.png,1,5 5\n1.png,1,1 2\n10.png,2,1 1", 1)):
        table.write_text(f"ImageId,ClassId,EncodedPixels\n{rows}")
        assert project.run("prepare", "d", over)[0].facts["parts_made"] == made
    faults = {"1.png,2,1 2": "no ClassId 1, only 2", "x,1,1 2": "names none", "1,1,": "in any row"}
    for rows, complaint in faults.items():
        table.write_text(f"ImageId,ClassId,EncodedPixels\n{rows}")
        with pytest.raises(LonghaulError, match=complaint):
            project.run("prepare", "d", over)


@pytest.mark.parametrize("stacked", [False, True])
def test_a_part_checks_the_files_that_it_reads_and_no_others(tmp_path, monkeypatch, stacked):
    write_pairs(tmp_path / "data", range(12))
    np.save(tmp_path / "data" / "places.npy", np.arange(24.0).reshape(12, 2))
    project, checked, check = folder_project(tmp_path, samples_per_part=3), [], LocalFolder.check
    if stacked:
        project.config["datasets"]["d"]["fields"] = {
            "frames": {"file": "all", "members": "image/*"},
            "labels": {"file": "all", "members": "label/*"},
            "positions": {"file": "all", "member": "places"},
        }

    def noting(self, only=None):
        if only is not None:
            checked.append({path.relative_to(tmp_path / "data").as_posix() for path in only})
        check(self, only)

    monkeypatch.setattr(LocalFolder, "check", noting)
    project.run("prepare", "d")
    shared = {"image/0.png", "label/0.png", "places.npy"} if stacked else set()
    assert set.intersection(*checked) == shared
    assert len(set.union(*checked) - {"places.npy"}) == 24
    assert max(len(names - shared) for names in checked) <= 6
