import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

from longhaul.errors import LonghaulError
from longhaul.shards import Dataset
from longhaul.trained import load_model
from tests import scans

STEPS = """
import random
import numpy as np

def given(values, rng): return values + rng.random()
def shared(values): return values + np.random.random() + random.random()
def unseeded(values): return values + np.random.default_rng().random()
def broken(values): return values[len(values)]
def forgetful(values): values += 1
def uneven(values): return values[: 2 + (values[1] > -0.9)]
def both(values, slope): return values / 2, values.sum() + slope
"""
UNSEEDED = """
import numpy as np
class Unseeded:
    def __len__(self): return 2
    def __getitem__(self, index): return np.random.default_rng().random()
"""


def step(name, **rest):
    return [{f"steps.py:{name}": {"field": "input"} | rest}]


def prepared(study, over, threads=1):
    study.run("prepare", "d", over, threads=threads)
    task = study.plan(over).datasets["d"].prepare
    return Dataset(study.store / "prepare" / task.label).read(slice(None))


@pytest.mark.parametrize("name", ["given", "shared"])
def test_a_steps_randomness_follows_from_the_sample_alone(study, name):
    study.write({"steps.py": STEPS})
    over = {"datasets.d.prepare": step(name)}
    noise = prepared(study, over)["input"][:, 0]
    assert len(set(noise)) == 24
    shutil.rmtree(study.store)
    again = prepared(study, over | {"datasets.d.samples_per_part": 7}, threads=2)
    np.testing.assert_array_equal(again["input"][:, 0], noise)
    other = prepared(study, {"datasets.d.prepare": step(name, seed=1)})
    assert not set(other["input"][:, 0]) & set(noise)


def test_a_step_takes_several_fields_and_adds_new_ones(study):
    study.write({"steps.py": STEPS})
    steps = step("both", field=["input", "target"], into=["input", "sum"])
    batch = prepared(study, {"datasets.d.prepare": steps})
    np.testing.assert_allclose(batch["sum"], 16 * batch["target"])
    np.testing.assert_allclose(batch["input"][:, 2], batch["target"])


def test_a_step_while_loading_is_as_if_stored_unless_it_is_fresh(study):
    study.write({"steps.py": STEPS})

    def weights(key, **rest):
        study.stages("train", {f"experiments.e.{key}": step("given", **rest)})
        return load_model(study.result("last.pt")).weights["layers.0.weight"]

    stored = weights("prepare")
    assert weights("while_loading").equal(stored)
    assert not weights("while_loading", fresh=True).equal(stored)


@pytest.mark.parametrize(
    ("key", "steps", "message"),
    [
        ("prepare", step("broken"), "steps.py, line 7, in broken: IndexError.* in sample 0"),
        ("prepare", step("forgetful"), "for input in sample 0 is None"),
        ("prepare", step("uneven"), "sample 2 is 3 float64, and another sample's is 2 float64"),
        ("prepare", step("unseeded"), "two different results"),
        ("prepare", step("both"), r"called with \(input\), and takes \(values, slope\)"),
        ("prepare", step("given", into=["a", "b"]), "returned 1 value, for a, b"),
        ("prepare", step("given", field="frames"), "there is no field frames"),
        ("prepare", step("given", into="identity"), "would change identity"),
        ("prepare", step("given", fresh=True), "Move the step to an experiment's while_loading"),
        ("while_loading", step("shared"), "draws from a global generator"),
    ],
)
def test_a_faulty_step_gets_one_message(study, key, steps, message):
    study.write({"steps.py": STEPS})
    with pytest.raises(LonghaulError, match=message):
        study.stages("train", {f"experiments.e.{key}": steps})


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ("iter([1])", "Return a list of samples"),
        ("[]", "has no samples"),
        ("Unseeded()", "two different results for sample 0"),
        ("[(1, 2, 3)]", "sample 0 has 3 values"),
        ("[(1, 'cat')]", "target of sample 0 is of type str"),
        ("[(1, 2), (float('nan'), 2)]", "input of sample 1 holds NaN"),
        ("[(1, 2), ([1, 1], 2)]", "input of sample 1 is 2 int64"),
        ("[(1, 2), {'input': 1}]", "sample 1 has input, and sample 0 has input, target"),
        ("[{'a/b': 1}]", "cannot be named 'a/b'"),
    ],
)
def test_a_faulty_dataset_gets_one_message(study, samples, message):
    study.write({"data.py": f"{UNSEEDED}def lines(): return {samples}"})
    with pytest.raises(LonghaulError, match=message):
        study.run("prepare", "d")


def test_a_dataset_is_given_its_files_and_reads_a_further_datasets_too(study):
    study.write(
        {
            "data.py": """
                import numpy as np
                def lines(files):
                    rows = np.loadtxt(files["table"])
                    return [{"frames": r[:4], "target": r[4]} if len(r) > 4 else {"frames": r} for r in rows]
                """,  # noqa: E501
            "steps.py": "def double(frames): return 2 * frames",
        }
    )
    rows = np.random.default_rng(0).random((24, 5))
    np.savetxt("today.txt", rows)
    np.savetxt("tomorrow.txt", rows[:3, :4])
    over = {
        "datasets.d.files.table.path": "today.txt",
        "datasets.d.prepare": ["steps.py:double"],
        "datasets.next.files.table.path": "tomorrow.txt",
        "experiments.e.infer.datasets": ["next"],
    }
    study.stages(over=over)
    metrics = json.loads(study.result("next/metrics.json").read_text())
    assert metrics["samples"] == 3
    assert "loss" not in metrics
    path = study.result("model.pt")
    with pytest.raises(LonghaulError, match=r"needs the code steps\.py:double"):
        load_model(path, code="model.py:Net").predict(rows[:3, :4])
    (expected,) = load_model(path, ["model.py:Net", "steps.py:double"]).predict(rows[:3, :4])
    with h5py.File(study.result("next/predictions.h5")) as file:
        np.testing.assert_array_equal(file["output"], expected)
    np.savetxt("today.txt", rows / 2)
    assert study.stages("train", over) == ["prepare", "prepare", "shard", "train"]


def test_a_step_before_reconstruct_reaches_the_labels_and_seeds_each_synthetic_sample(study):
    study.write(
        {
            "steps.py": """
                import numpy as np
                def shift(frames): return np.fft.fftshift(frames)
                def draw(frames, rng): return rng.random()
                """
        }
    )
    Path("scan.npz.bz2").write_bytes(scans.packed(scans.members()))
    star = scans.miniature({"path": "scan.npz.bz2"})["datasets"]["star"]
    study.config = study.config | {"datasets": {"d": star}}
    ours = ["steps.py:shift", *scans.steps()[1:], {"steps.py:draw": {"into": "lot"}}]
    expected, batch = prepared(study, {}), prepared(study, {"datasets.d.prepare": ours})
    np.testing.assert_array_equal(batch["labels"], expected["labels"])
    assert len(set(batch["lot"])) == len(batch["lot"])


def test_a_group_that_two_datasets_put_in_different_splits_is_refused(study):
    samples = "[dict(input=[n / 9], target=n / 7, patient=first + n // 2) for n in range(20)]"
    study.write({"groups.py": f"def lines(first):\n    return {samples}"})

    def joined(first):
        over = {"experiments.e.dataset": ["d", "other"]}
        for name, seed, start in (("d", 0, 0), ("other", 1, first)):
            python = {"name": "groups.py:lines", "params": {"first": start}}
            split = {"by": "group", "group": "patient", "seed": seed}
            over |= {f"datasets.{name}.python": python, f"datasets.{name}.split": split}
        return study.samples("e", over)

    assert len(joined(10)["test"]) == 4
    with pytest.raises(LonghaulError, match=r"patient \d+ is in the \w+ split of d and in the"):
        joined(1)
