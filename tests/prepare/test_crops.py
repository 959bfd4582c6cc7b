import shutil
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

from longhaul.errors import LonghaulError
from longhaul.formats import crops
from longhaul.shards import Dataset
from tests.crops import ROWS, expected, write_images
from tests.planned import Planned

BY_IMAGE = sorted(ROWS, key=lambda row: row[1])


@pytest.fixture
def index(tmp_path):
    return write_images(tmp_path / "toyzero")


@pytest.fixture
def project(index, tmp_path):
    archive = shutil.make_archive(tmp_path / "images", "tar", index.parent)
    fields = {
        f: {"file": "all", "members": f"{f}/*/frame", "crops": "index"} for f in ("fake", "real")
    }
    dataset = {"files": {"all": {"path": archive}, "index": {"path": str(index)}}, "fields": fields}
    return Planned(tmp_path / "project", {"datasets": {"d": dataset}})


def prepared(project, over=None):
    receipt = next(each for each in project.run("prepare", "d", over) if each.stage == "prepare")
    (folder,) = project.store.glob(f"prepare/d-{receipt.key[:8]}*")
    return Dataset(folder).read(slice(None)), receipt.facts


def test_each_row_is_a_sample_and_each_image_is_opened_once(project):
    with patch.object(crops, "open_array", wraps=crops.open_array) as opened:
        samples, _ = prepared(project)
    for field in ("fake", "real"):
        np.testing.assert_equal(samples[field], [expected(row)[field] for row in BY_IMAGE])
    assert len(set(samples["identity"])) == len(ROWS)
    # The first sample is also made once beforehand, to learn the fields' types.
    assert sorted(Counter(call.args[0] for call in opened.mock_calls).values()) == [1] * 4 + [2] * 2


def test_an_edited_row_prepares_only_its_own_part(project, index):
    small = {"datasets.d.samples_per_part": 2}
    prepared(project, small)
    index.write_text("A title\n" + index.read_text().replace("103.5", "3.5"))
    samples, facts = prepared(project, small)
    assert (facts["parts"], facts["parts_made"]) == (4, 1)
    np.testing.assert_equal(
        samples["real"][BY_IMAGE.index(ROWS[7])], expected(ROWS[7])["real"] + 100
    )


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"fake.members": "fake/*"}, "line 2, .* fits fake/é0.npz/channels and fake/é0.npz/frame"),
        ({"fake.members": "fake/é0*/frame"}, "line 3, .* none of the members.*fields.fake.members"),
        ({"fake.crops": None}, "Give all the same index"),
        ({"fake.crops": "all", "real.crops": "all"}, "not one CSV file"),
        ({"fake.crops": "csv", "real.crops": "csv"}, "the file csv, which is not among"),
    ],
)
def test_a_wrong_setting_is_named(project, over, message):
    with pytest.raises(LonghaulError, match=message):
        prepared(project, {f"datasets.d.fields.{key}": value for key, value in over.items()})
