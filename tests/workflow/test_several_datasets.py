"""An experiment that trains on a list of datasets."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.prepare.joining import shared_fields
from longhaul.shards import Dataset, Field
from longhaul.trained import load_model
from tests import pictures, scans, tutorial
from tests.maintenance.site import Site
from tests.planned import Planned
from tests.preemptions import in_attempts
from tests.project import Project

DATASET = "experiments.e.dataset"
UNET = {"name": "unet", "width": 2, "depth": 1, "image_shape": 8}


def save_images(path, seed, count, dtype="uint8", side=8):
    images = pictures.grey(seed, (count, side, side))
    np.savez(path, image=images.astype(dtype), label=images > 127, extra=images[:, 0])


def of_images(folder):
    """The experiment e trains on a and b, which have 10 and 6 images."""
    datasets = {}
    for seed, (name, count) in enumerate({"a": 10, "b": 6}.items()):
        save_images(folder / f"{name}.npz", seed, count)
        datasets[name] = {
            "files": {"f": {"path": str(folder / f"{name}.npz")}},
            "fields": {field: {"file": "f", "member": field} for field in ("image", "label")},
            "split": {"by": "range", "val": [0, 1], "test": [1, 3], "train": [3, count]},
            "samples_per_part": 4,
            "workers": 1,
        }
    experiment = {"dataset": ["a", "b"], "model": UNET, "train": {"epochs": 1}}
    return {"datasets": datasets, "experiments": {"e": experiment}, "resources": {"threads": 1}}


@pytest.fixture
def study(tmp_path):
    return Planned(tmp_path, of_images(tmp_path))


def inodes(study, pattern):
    return {path.stat().st_ino for path in study.store.glob(f"{pattern}/*.h5")}


def assert_is_the_union(study, fields):
    joined = study.samples("e")
    apart = [study.samples("e", {DATASET: name}) for name in "ab"]
    assert joined.keys() == {"train", "val", "test"}
    for split, samples in joined.items():
        expected = [each[split][n] for each in apart for n in range(len(each[split]))]
        assert len(samples) == len(expected)
        for number, sample in enumerate(expected):
            for field in fields:
                np.testing.assert_array_equal(samples[number][field], sample[field])
    return joined["train"]


def test_the_splits_are_the_unions_and_the_shards_are_links(study):
    assert len(assert_is_the_union(study, ["image", "label"])) == 7 + 3
    assert inodes(study, "join/*") == inodes(study, "shard/*")


def test_only_a_dataset_with_a_further_field_or_a_narrower_type_is_written_again(study):
    save_images(study.folder / "b.npz", 1, 6, "float32")
    study.config["datasets"]["a"]["fields"]["extra"] = {"file": "f", "member": "extra"}
    train = assert_is_the_union(study, ["image", "label"])
    assert "extra" not in train.fields
    assert train.fields["image"].dtype == np.float32
    assert inodes(study, "join/*") & inodes(study, "shard/*") == inodes(study, "shard/b-*")


def test_a_join_that_is_stopped_carries_on_to_the_same_bytes(tmp_path):
    def joined(name, stops):
        (folder := tmp_path / name).mkdir()
        study = Planned(folder, of_images(folder))
        save_images(folder / "b.npz", 1, 6, "float32")
        for each in "ab":
            study.run("shard", each)
        plan = study.plan()
        output = plan.jobs.need(plan.experiments["e"].train.inputs["samples"])
        _, paces = in_attempts(
            lambda preemption: study._run(plan, [output], preemption=preemption), stops
        )
        return study.ran[-1].outputs, [preemption.began for preemption in paces]

    (unbroken, _), (stopped, began) = joined("unbroken", []), joined("stopped", [3, 3])
    assert stopped == unbroken
    assert began[0] == 0 < began[-1]


def test_ragged_images_of_two_types_are_joined(study):
    for name, dtype in (("a", "uint8"), ("b", "uint16")):
        for number in range(5):
            image = pictures.grey(number, (8 + number, 9)).astype(dtype) * np.dtype(dtype).itemsize
            pictures.save(study.folder / name / f"image/{number}.png", image)
            pictures.save(study.folder / name / f"label/{number}.png", np.uint8(image > 127))
        fields = {f: {"file": "f", "members": f"{f}/*"} for f in ("image", "label")}
        fields["image"]["ragged"] = True
        own = {"files": {"f": {"path": str(study.folder / name)}}, "fields": fields}
        study.config["datasets"][name] |= own
        study.config["datasets"][name]["split"]["train"] = [3, 5]
    assert_is_the_union(study, ["image", "label", "member"])


@given(st.lists(st.sampled_from(["?", "u1", "u2", "i2", "u4", "i4", "f2", "f4"]), min_size=2))
def test_the_joined_type_holds_every_datasets_extremes(types):
    fields = {str(n): {"x": Field(dtype, (2,))} for n, dtype in enumerate(types)}
    joined = shared_fields(fields, ["x"])["x"].dtype
    for dtype in map(np.dtype, set(types) - {"?"}):
        limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
        extremes = np.array([limits.min, limits.max], dtype)
        assert extremes.astype(joined).tolist() == extremes.tolist()


def test_samples_with_one_number_in_two_datasets_do_not_share_their_noise(tmp_path):
    crystals = {
        "files": {"f": {"simulate": {"name": "crystals", "count": 2}}},
        "fields": {"diffraction": {"file": "f", "members": "*"}},
        "split": {"by": "random", "val": 0, "test": 0},
        "workers": 1,
    }
    experiment = {"dataset": ["a", "b"], "model": {"name": "autophasenn"}}
    experiment["while_loading"] = [{"upsample": {"recipe": "noisy"}}]
    config = {"datasets": {"a": crystals, "b": crystals}, "experiments": {"e": experiment}}
    train = Planned(tmp_path, config).samples("e")["train"]
    volumes = train.read(slice(None))["magnitude"]
    assert len({volume.tobytes() for volume in volumes}) == 4
    np.testing.assert_array_equal(train[3]["magnitude"], volumes[3])


def test_a_list_of_one_has_the_keys_of_the_name(study):
    plans = [study.plan({DATASET: given}).experiments["e"] for given in ("a", ["a"])]
    assert plans[0].infer(".").key == plans[1].infer(".").key
    assert plans[1].places == ["."]


def test_a_sweep_varies_the_list_and_the_settings_of_each_dataset(study):
    matrix = {"dataset": ["a", ["a", "b"]], "dataset.split.test": [[1, 2]], "train.seed": [0, 1]}
    points = study.plan({"experiments.e.matrix": matrix}).experiments.values()
    joins = [point.train.inputs["samples"] for point in points if point.places[1:]]
    assert (len(points), len(joins), len({join.key for join in joins})) == (4, 2, 1)
    assert [shard.settings["split"]["test"] for shard in joins[0].input_tasks] == [[[1, 2]]] * 2


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({DATASET: ["a", "b", "a"]}, r"e\.dataset has a twice"),
        ({DATASET: []}, r"e\.dataset is empty"),
        ({DATASET: ["a", "c"]}, r"e\.dataset names c, which is no dataset"),
        ({DATASET: ["a", "b c"]}, r"e\.dataset\[1\] cannot be named"),
        ({DATASET: ["a", "a"], "experiments.e.matrix": {"dataset.workers": [1]}}, "has a twice"),
        ({"datasets.b.split": None}, r"b\.split is missing"),
        ({"experiments.e.infer.datasets": ["b"]}, "names b, which the model trains on"),
        ({"datasets.b.success.infer": [{"exists": "x"}]}, "would never be checked"),
        (
            {"datasets.a.geometry.energy_kev": 8, "datasets.b.geometry.energy_kev": 9},
            "energy_kev is 8 in a, and 9 in b",
        ),
    ],
)
def test_a_fault_in_the_config_is_named(study, over, message):
    with pytest.raises(LonghaulError, match=message):
        study.plan(over)


@pytest.mark.parametrize(
    ("images", "over", "message"),
    [
        ((1, 6, "uint8", 12), {}, "the field image is 8×8 in a, and 12×12 in b"),
        ((1, 6, "complex64"), {}, r"and 8×8 \(complex\) in b"),
        ((1, 6, "uint16"), {"experiments.e.model.normalise": "zero_one"}, "uint16 in b"),
        ((0, 10), {"datasets.b.split.test": [6, 10]}, "a trains on some that b holds out"),
    ],
)
def test_samples_that_do_not_go_together_stop_the_join(study, images, over, message):
    save_images(study.folder / "b.npz", *images)
    with pytest.raises(LonghaulError, match=rf"^experiments\.e\.dataset: .*{message}"):
        study.samples("e", over)


def test_the_geometry_that_a_file_states_counts_too(study):
    tutorial.write_scan(study.folder / "a.cxi", points=4)
    np.savez(study.folder / "b.npz", **scans.members(grid=(4, 4)))
    a, b = study.config["datasets"].values()
    a["files"]["f"]["path"] = str(study.folder / "a.cxi")
    a["fields"] = {"frames": {"file": "f"}, "positions": {"file": "f", "unit": "m"}}
    b["fields"] = {"frames": {"file": "f", "member": "data"}}
    b["geometry"] = {"distance_m": 2}
    study.config["experiments"]["e"]["model"] = {"name": "torch.nn:Identity", "target": "frames"}
    with pytest.raises(LonghaulError, match=r"distance_m is 1\.5 in a, and 2 in b"):
        study.samples("e")


def test_scans_with_labels_of_two_kinds_train_one_model(tmp_path):
    size = {"grid": (12, 6), "frame_px": 16}
    np.savez(tmp_path / "a.npz", **scans.members(**size))
    config = scans.miniature({"path": str(tmp_path / "a.npz")})
    star = config["datasets"]["star"] | {"prepare": scans.steps(count=16, size=8), "workers": 1}
    np.savez(tmp_path / "b.npz", **scans.simulated(seed=1, **size))
    other = star | {
        "files": {"scan": {"path": str(tmp_path / "b.npz")}},
        "fields": {name: {"file": "scan", "member": name} for name in ("frames", "positions")},
        "prepare": [
            {"patches": {"image": {"file": "scan", "member": "object"}, "size": 8}},
            {"bin": {"factor": 2}},
        ],
    }
    config["datasets"] = {"star": star, "other": other}
    config["experiments"]["star"] |= {"dataset": ["star", "other"], "train": {"epochs": 1}}
    study = Planned(tmp_path, config)
    facts = {(r.stage, r.name): r.facts for r in study.run("infer", "star")}
    apart = [facts["shard", name]["splits"]["train"] for name in ("star", "other")]
    assert facts["join", "star"]["splits"]["train"] == sum(apart)
    metrics = json.loads((tmp_path / "results/star/other/metrics.json").read_text())
    assert metrics["held_out_frames"] == facts["shard", "other"]["splits"]["test"]
    assert (
        load_model(tmp_path / "results/star/model.pt").origin.frame_steps[0]["step"] == "fftshift"
    )


def test_the_whole_workflow_and_its_upkeep(tmp_path):
    config = of_images(tmp_path)
    save_images(tmp_path / "b.npz", 1, 6, "float32")
    command = "cp {metrics.b} b.json; cp {shards}/manifest.json ."
    config["experiments"]["e"]["run"] = [{"name": "copy", "command": command}]
    site = Site(Project.create(tmp_path, config).folder)
    assert "join e" in site.run("-n", "infer_e").jobs
    site.make("infer_e")
    site.make("run_e")
    train = site.task("train")
    assert site.result("e/history.csv").splitlines()[1].split(b",")[3] == b"10"
    assert site.metrics("e/b")["split"] == site.metrics("e")["split"] == "test"
    assert site.result("e/copy/b.json") == site.result("e/b/metrics.json")
    assert site.result("e/copy/manifest.json") == (site.task("join") / "manifest.json").read_bytes()
    assert site.states("infer_e") == {}
    study = Planned(tmp_path, config)
    study._run(plan := study.plan(), plan.report())
    assert "e on b" in site.result("report.html").decode()

    site.edit({"datasets.b.shards.compression": "zstd"})
    assert site.make("infer_e") == []
    site.edit({"datasets.b.shards.compression": "none", "datasets.b.split.test": [1, 2]})
    assert "split.test" in site.says("why", "train_e")
    site.edit(
        {"experiments.tuned": config["experiments"]["e"] | {"dataset": ["b", "a"], "run": []}}
    )
    site.edit({"experiments.tuned.train.init_from": "e"})
    assert site.make("train_tuned") == ["join", "shard", "train"]
    site.make("infer_e")
    site.make("run_e")
    site.says("gc", "--yes")
    assert not train.exists()
    assert site.count("join") == 2
    assert "Nothing is damaged" in site.says("verify")
    assert len(Dataset(site.task("join", "e"))) == 16
