import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from longhaul.errors import LonghaulError
from longhaul.loader import node_copies, node_copy
from longhaul.shards import Dataset, export_cerebras, write

# It says how many shards it copied. With a third word, it is killed in its third shard.
RANK = """
import os, sys
from longhaul.loader import node_copies, node_copy
from longhaul.shards import Dataset

pieces, node_copies.THREADS, write = [], 1, node_copies._copy

def counted(path, source, shard, advance):
    pieces.append(path)
    dies = sys.argv[3:] and len(pieces) == 3
    write(path, source, shard, (lambda _: os.kill(os.getpid(), 9)) if dies else advance)

node_copies._copy = counted
assert node_copy(Dataset(sys.argv[1]), sys.argv[2]).read(slice(None))["id"].sum() == 435
print(len(pieces))
"""


def rank(*words):
    return subprocess.Popen([sys.executable, "-c", RANK, *words], stdout=subprocess.PIPE)


def numbers(folder, first, **options):
    return write(folder, {"id": np.arange(first, first + 4)}, progress=False, **options)


def copies(disk):
    return {path.name: path.stat().st_ino for path in disk.glob("*/*/*.h5")}


def let_go():
    """As if this process had ended."""
    while node_copies._in_use:
        node_copies.os.close(node_copies._in_use.popitem()[1])


def test_a_split_is_read_from_the_copy_alone(folder, tmp_path):
    source = shutil.copytree(folder, tmp_path / "source")
    near = node_copy(Dataset(source, "odd"), tmp_path / "disk")
    shutil.rmtree(source)
    assert near.read(slice(None))["id"].tolist() == list(range(29, 0, -2))


def test_ranks_that_start_together_copy_once_and_only_what_a_killed_one_left(folder, tmp_path):
    killed = rank(folder, tmp_path, "die")
    assert (killed.communicate()[0], killed.returncode, len(copies(tmp_path))) == (b"", -9, 2)
    assert list(tmp_path.rglob("*.unfinished"))
    ranks = [rank(folder, tmp_path) for _ in range(2)]
    assert sorted(int(each.communicate()[0]) for each in ranks) == [0, 1]
    assert not list(tmp_path.rglob("*.unfinished"))


def test_cerebras_files_which_have_no_checksum_are_copied_again_when_they_change(tmp_path):
    for value in (1, 2):
        shutil.rmtree(tmp_path / "zoo", ignore_errors=True)
        pairs = {"image": np.full((3, 4, 4), value, "u1"), "label": np.zeros((3, 4, 4), "u1")}
        train = write(tmp_path / str(value), pairs, progress=False)
        export_cerebras(tmp_path / "zoo", {"train_input": train})
        near = node_copy(Dataset(tmp_path / "zoo" / "train_input"), tmp_path / "disk")
        assert all(file.is_relative_to(tmp_path / "disk") for file in near.files)
        np.testing.assert_equal(near.read(slice(None)), pairs)


def test_an_append_copies_only_new_shards_and_old_ones_go_when_nothing_reads_them(tmp_path):
    source, disk = tmp_path / "source", tmp_path / "disk"
    oldest = node_copy(numbers(source, 0), disk)
    before = copies(disk)
    node_copy(numbers(source, 4, mode="append"), disk)
    assert len(copies(disk).items() - before.items()) == len(before) == 1
    fresh = numbers(source, 8, mode="refresh")
    assert node_copy(fresh, disk).read([0])["id"] == 8
    assert oldest.read([0])["id"] == 0
    let_go()
    node_copy(fresh, disk)
    assert len(copies(disk)) == 1


def test_a_full_disk_loses_only_copies_that_nothing_uses(tmp_path, monkeypatch):
    disk, (first, second) = tmp_path / "disk", (numbers(tmp_path / str(n), n) for n in (0, 4))

    def room_for_one(_):
        return SimpleNamespace(free=0 if copies(disk) else 10**6)

    monkeypatch.setattr(node_copies.shutil, "disk_usage", room_for_one)
    node_copy(first, disk)
    with pytest.raises(LonghaulError, match=r"0\.0 MB free. Name a larger disk"):
        node_copy(second, disk)
    let_go()
    assert node_copy(second, disk).read([0])["id"] == 4
    assert len(copies(disk)) == 1


def test_what_a_user_has_put_among_the_copies_outlasts_every_pruning(tmp_path, monkeypatch):
    disk, source = tmp_path / "disk", tmp_path / "source"
    (copy,) = node_copy(numbers(source, 0), disk).files
    root, elsewhere = copy.parent.parent, tmp_path / "elsewhere"
    mine = [copy.with_name("notes.h5"), copy.with_name("plots") / "a", root / "mine" / copy.name]
    mine += [root / ("0" * 32) / copy.name, elsewhere / copy.name, elsewhere / "in-use"]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    (root / ("1" * 32)).symlink_to(elsewhere)
    let_go()
    (fresh,) = node_copy(numbers(source, 4, mode="refresh"), disk).files
    let_go()
    monkeypatch.setattr(node_copies.shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(LonghaulError, match="Name a larger disk"):
        node_copy(numbers(tmp_path / "other", 8), disk)
    assert (copy.exists(), fresh.exists()) == (False, False)
    assert {path.read_text() for path in mine} == {"mine"}
    assert list((root / "mine").iterdir()) == [root / "mine" / copy.name]


def test_an_altered_shard_is_named_and_not_kept(tmp_path):
    (file,) = (dataset := numbers(tmp_path / "source", 0)).files
    file.write_bytes(file.read_bytes()[:-1] + b"?")
    with pytest.raises(LonghaulError, match=f"{file} has been altered"):
        node_copy(dataset, tmp_path / "disk")
    assert not copies(tmp_path / "disk")


def test_a_place_that_cannot_be_used_is_refused(folder, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(LonghaulError, match="Name a folder on the node's own disk"):
        node_copy(Dataset(folder), tmp_path / "file")
    node_copy(Dataset(folder), tmp_path / "a")
    (own,) = (tmp_path / "a").iterdir()
    (tmp_path / own.name).symlink_to(own)
    with pytest.raises(LonghaulError, match="not your own folder"):
        node_copy(Dataset(folder), tmp_path)
    (copy,) = filter(Path.is_dir, own.iterdir())
    copy.symlink_to(copy.rename(tmp_path / "moved"))
    with pytest.raises(LonghaulError, match=f"{copy.name} is not your own folder"):
        node_copy(Dataset(folder), tmp_path / "a")
