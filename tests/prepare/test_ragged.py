"""Samples of differing sizes, from a user's Python or from shards that the library wrote."""

import shutil
import textwrap

import numpy as np
import pytest
from scipy import sparse

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset, Field, write
from longhaul.usercode.running import running_from
from tests.planned import Planned

CODE = """
import numpy as np

def chains():
    return [{"pos": np.full((n % 4 + 1, 3), n, "f4"), "x": np.ones(2), "y": n} for n in range(10)]

def bonds(pos):
    return np.stack([np.arange(len(pos) - 1), np.arange(1, len(pos))])

def jitter(pos, rng):
    return pos + rng.random(pos.shape, "f4")

def letters(name):
    return np.frombuffer(name.encode(), np.uint8)
"""
BONDS = {"mine.py:bonds": {"field": "pos", "into": "edge_index", "ragged": {"edge_index": 1}}}
SPLITS = {"train": range(6), "val": [7, 6], "test": [8, 9]}


def project_with(folder, dataset):
    (folder / "mine.py").write_text(textwrap.dedent(CODE))
    model = {"name": "torch.nn:Linear", "input": "x", "target": "y"}
    model["params"] = {"in_features": 2, "out_features": 1}
    experiment = {"dataset": "d", "model": model, "train": {"epochs": 1}}
    return Planned(folder, {"datasets": {"d": dataset}, "experiments": {"e": experiment}})


@pytest.fixture
def chains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = {"python": {"name": "mine.py:chains", "ragged": {"pos": 0}}, "samples_per_part": 4}
    return project_with(tmp_path, dataset | {"split": {"by": "range", "train": [0, 10]}})


def write_molecules(folder, splits=SPLITS, **more):
    samples = [
        {"pos": np.full((n + 1, 3), n, "f4"), "x": np.ones(2, "f4"), "y": n, "name": f"m{n // 2}"}
        | {"adjacency": sparse.coo_array(np.eye(n + 1))}
        | more
        for n in range(10)
    ]
    shutil.rmtree(folder, ignore_errors=True)
    splits = {name: list(indices) for name, indices in splits.items()}
    return write(folder, samples, splits=splits, shards=3, progress=False)


@pytest.fixture
def written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_molecules(tmp_path / "molecules")
    return project_with(tmp_path, {"files": {"f": {"path": "molecules"}}, "from_shards": "f"})


def as_lists(samples, field):
    return [each.tolist() for each in samples[field]]


def test_steps_make_the_same_ragged_fields_wherever_they_run(chains):
    steps = [BONDS, {"mine.py:jitter": {"field": "pos"}}, {"cast": {"field": "x", "dtype": "int8"}}]
    overs = [{place: steps} for place in ("datasets.d.prepare", "experiments.e.prepare")]
    overs.append(overs[0] | {"datasets.d.shards": {"compression": "zstd", "samples_per_shard": 3}})
    first, *others = (chains.samples("e", over)["train"] for over in overs)
    assert first.fields["edge_index"] == Field("int64", (2, None))
    assert as_lists(first, "edge_index")[:3] == [[[], []], [[0], [1]], [[0, 1], [1, 2]]]
    assert [each.astype(int).tolist() for each in first["pos"]][5] == [[5, 5, 5]] * 2
    with running_from(chains.folder):
        others.append(chains.samples("e", {"experiments.e.while_loading": steps})["train"])
        for other in others:
            assert other.fields == first.fields
            assert len(other[:0]["pos"]) == 0
            for field in ("pos", "edge_index", "x"):
                assert as_lists(other, field) == as_lists(first, field)


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"python.ragged": None}, r"sample 1 is 2×3 float32, .* add `ragged: \{pos: 0\}`"),
        ({"python.ragged.pos": 2}, "no axis 2 to vary"),
        ({"python.ragged.z": 0}, "no field z, which `ragged` names"),
        ({"prepare": [{"mine.py:bonds": {"field": "pos", "into": "b"}}]}, "an empty array"),
        ({"prepare": [{"mine.py:bonds": {"field": "pos", "ragged": {"b": 1}}}]}, "not write"),
        ({"prepare": [BONDS, {"fftshift": {"field": "edge_index"}}]}, "differing sizes"),
    ],
)
def test_sizes_that_differ_unannounced_get_a_clear_error(chains, over, message):
    with pytest.raises(LonghaulError, match=message):
        chains.samples("e", {f"datasets.d.{key}": value for key, value in over.items()})


def test_written_shards_keep_every_field_and_their_splits_and_are_keyed_by_content(written):
    given, splits = Dataset("molecules"), written.samples("e")
    assert {n: each["y"].tolist() for n, each in splits.items()} == {
        name: list(indices) for name, indices in SPLITS.items()
    }
    assert given.fields.items() <= splits["train"].fields.items()
    assert as_lists(splits["test"], "pos") == as_lists(given, "pos")[8:]
    assert splits["test"][1]["adjacency"].toarray().tolist() == np.eye(10).tolist()

    shutil.make_archive("later", "zip", ".", "molecules")
    over = {"datasets.later.files.z.path": "later.zip", "experiments.e.infer.datasets": ["later"]}
    written.run("infer", "e", over)
    assert '"samples": 10' in (written.folder / "results/e/later/metrics.json").read_text()
    assert written.run("infer", "e", over) == []
    write_molecules(written.folder / "molecules", x=np.zeros(2, "f4"))
    assert [each.stage for each in written.run("train", "e")] == ["prepare", "shard", "train"]


def test_text_in_written_shards_serves_for_groups_and_for_steps(written):
    step = {"mine.py:letters": {"field": "name", "into": "letters", "ragged": {"letters": 0}}}
    over = {"datasets.d.split": {"by": "group", "group": "name"}, "datasets.d.prepare": [step]}
    test = written.samples("e", over)["test"]
    assert len(test) == 2
    assert {bytes(each).decode() for each in test["letters"]} == {test[0]["name"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"splits": {"train": [0, 1], "test": [1]}}, "sample 1 in both train and test"),
        ({"splits": {"all": [0]}}, "without a split named train"),
        ({"identity": 1}, "has the field identity"),
        (None, "no manifest.json in it"),
    ],
)
def test_written_shards_that_cannot_serve_get_a_clear_error(written, options, message):
    write_molecules(written.folder / "molecules", **options or {})
    if not options:
        (written.folder / "molecules" / "manifest.json").unlink()
    with pytest.raises(LonghaulError, match=message):
        written.samples("e")


def test_a_shell_stage_may_write_the_shards(written):
    stage = {"name": "copy", "command": "cp -r {files.f} ./copied"}
    splits = written.samples("e", {"datasets.d.run": [stage], "datasets.d.from_shards": "copy"})
    assert splits["val"]["y"].tolist() == SPLITS["val"]
