import numpy as np
import pytest

from longhaul.config.dataset import Recipe
from longhaul.errors import LonghaulError
from longhaul.formats.members import Files, Member
from longhaul.prepare.parts import Preparation
from longhaul.prepare.samples import Samples
from longhaul.prepare.step import Context
from tests import scans

FIELDS = {name: {"file": "scan", "member": name} for name in ("frames", "positions")}


def files_of(folder, arrays):
    for name, values in arrays.items():
        np.save(folder / name, values)
    return Files("d", {"scan": {name: Member(folder / f"{name}.npy", name) for name in arrays}})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": np.ones((191, 2))}, "frames has 192, positions has 191"),
        ({"positions": np.ones((192, 3))}, r"one \(row, column\) pair"),
        ({"positions": np.linspace(0, 1e-5, 384).reshape(-1, 2)}, "cannot be a scan in pixels"),
        ({"positions": np.linspace(0, 1e7, 384).reshape(-1, 2)}, "cannot be a scan in pixels"),
        (
            {"positions": np.full((192, 2), np.nan)},
            r"positions: the position of frame 0, .* is \(nan, nan\)",
        ),
        ({"frames": np.ones((0, 4, 4))}, "holds no samples"),
    ],
)
def test_arrays_that_make_no_scan_are_refused(tmp_path, change, message):
    with pytest.raises(LonghaulError, match=rf"^datasets\.d\.fields.*{message}"):
        Samples(
            Recipe(fields=FIELDS).fields, files_of(tmp_path, scans.simulated() | change)
        ).positions()


def test_samples_do_not_depend_on_the_parts_and_full_parts_keep_their_keys(tmp_path):
    patches = {"patches": {"size": 8, "image": {"file": "scan", "member": "object"}}}
    recipe = Recipe(fields=FIELDS, prepare=[patches, {"resize": {"size": 8}}])
    context = Context(files_of(tmp_path, scans.simulated()), {})
    preparation = Preparation(recipe.fields, recipe.prepare, context, {}, 1)
    raw = Samples(recipe.fields, context.files)

    def samples(each):
        batches = [batch for part in preparation.parts(raw, each) for batch in part.batches()]
        return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}

    np.testing.assert_equal(samples(7), samples(1000))
    assert len({part.key for part in preparation.parts(raw, 7)}) == 28
    row, column = np.floor(scans.simulated()["positions"][5] + 0.5).astype(int)
    expected = scans.simulated()["object"][row - 4 : row + 4, column - 4 : column + 4]
    np.testing.assert_array_equal(samples(7)["labels"][5], expected)
