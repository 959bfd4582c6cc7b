"""A reference dataset is anyone's, and whoever forges its files can correct its checksums."""

import hashlib
import io
import json
import shutil

import numpy as np
import pytest

from longhaul import durable
from longhaul.errors import LonghaulError
from tests.fetch.test_fuzzed_archives import Marking
from tests.planned import Planned
from tests.server import Server

EXPERIMENTS = {"e": {"dataset": "d", "model": {"name": "autophasenn", "size": 32}}}


def imported(exported, tmp_path, forge):
    """The samples of each split, once `forge` has changed the files and their manifest."""
    folder = shutil.copytree(exported, tmp_path / "published", copy_function=shutil.copyfile)
    index, manifest = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("reference", "manifest")
    )
    forge(folder, manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with Server() as server:
        for name in index["files"]:
            server.serve(name, content := (folder / name).read_bytes())
            index["files"][name] = {
                "size": len(content),
                "sha256": durable.file_digest(folder / name),
            }
        dataset = {"reference": {"url": server.serve("reference.json", json.dumps(index).encode())}}
        project = Planned(tmp_path / "b", {"datasets": {"d": dataset}, "experiments": EXPERIMENTS})
        return [split.read(slice(None)) for split in project.samples("e").values()]


def test_an_honest_reference_is_read(exported, tmp_path):
    splits = imported(exported, tmp_path, lambda *_: None)
    assert [{len(field) for field in split.values()} for split in splits] == [{1}, {1}, {1}]


def test_a_pickle_in_place_of_the_splits_is_not_run(exported, tmp_path):
    def forge(folder, manifest):
        np.save(pickled := io.BytesIO(), np.array([Marking(tmp_path / "ran")] * 3))
        (folder / manifest["splits"]["file"]).write_bytes(pickled.getvalue())
        manifest["splits"]["sha256"] = hashlib.sha256(pickled.getvalue()).hexdigest()
        if "size" in manifest["splits"]:
            manifest["splits"]["size"] = pickled.tell()

    with pytest.raises(LonghaulError, match=r"splits-\w+\.npy"):
        imported(exported, tmp_path, forge)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("role", ["shard", "replaced"])
def test_a_manifest_cannot_name_a_file_outside_its_folder(exported, tmp_path, role):
    (outside := tmp_path / "outside").write_bytes(b"old")

    def forge(_, manifest):
        if role == "shard":
            manifest["shards"][0]["file"] = "../../../../outside"
        else:
            manifest["replaced"] = [str(outside)]

    with pytest.raises(LonghaulError, match="outside"):
        imported(exported, tmp_path, forge)
    assert outside.read_bytes() == b"old"
