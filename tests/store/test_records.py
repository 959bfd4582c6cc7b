import json
import os
from pathlib import Path

import numpy as np
import pytest

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.stages.logs import error_message
from longhaul.store.receipt import read_receipt
from longhaul.store.results import INDEX, Results
from longhaul.store.versions import stamp, unstamp


@pytest.mark.parametrize("version", [None, "1", 1.5, [1], np.arange(2)], ids=repr)
def test_a_version_that_is_no_number_is_one_error(version):
    with pytest.raises(LonghaulError, match=r"a\.json is a pack with no format_version"):
        unstamp(stamp("pack", version), "pack", 1, Path("a.json"))


def test_a_receipt_that_has_lost_its_version_is_a_damaged_one(tmp_path):
    durable.write_json(tmp_path / "receipt.json", {"format": "longhaul-receipt"})
    assert read_receipt(tmp_path / "receipt.json") is None


@pytest.mark.parametrize("files", [["../mine"], ["a/../../mine"], ["/mine"], [3], None])
def test_an_index_in_results_cannot_have_other_files_deleted(tmp_path, files):
    index = stamp("results", 1) | {"shown": [], "files": files, "digests": {}}
    (tmp_path / INDEX).write_text(json.dumps(index))
    with pytest.raises(LonghaulError, match="names a file outside its folder"):
        Results(tmp_path)


def test_a_full_disk_names_the_file_that_was_meant_and_keeps_the_old_one(tmp_path):
    path = tmp_path / "model.pt"
    path.write_text("old")

    def write():
        with durable.replacing(path) as aside:
            aside.symlink_to("/dev/full")
            aside.write_text("new")

    with pytest.raises(OSError, match="No space") as caught:
        write()
    assert error_message(caught.value, "train") == (
        f"{path}: No space left on device. Free some space, and run the same command."
    )
    assert (os.listdir(tmp_path), path.read_text()) == (["model.pt"], "old")
