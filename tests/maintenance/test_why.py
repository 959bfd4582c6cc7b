import json
import shutil

from longhaul import durable
from tests.maintenance.site import LR


def reasons(site, *arguments):
    """Each task's lines."""
    found = {}
    for line in site.says("why", *arguments).splitlines():
        if line.startswith(" "):
            found[next(reversed(found))].append(line.strip())
        else:
            found[line] = []
    return found


def test_nothing_has_to_run_when_all_is_done(site):
    assert site.says("why").startswith("Nothing has to run")


def test_a_difference_is_followed_to_its_root(site):
    site.edit({"datasets.star.split.gap_px": 8, LR: 3e-4})
    found = reasons(site)
    assert list(found) == ["shard star", "train star", "infer star"]
    assert str(site.task("infer").relative_to(site.folder)) in found["infer star"][0]
    assert found["infer star"][1:] == [
        "in shard star, split.gap_px: 4 → 8",
        "in train star, train.lr: 0.001 → 0.0003",
    ]


def test_the_nearest_is_chosen_and_not_the_latest_nor_only_a_namesake(site, star):
    first = site.task("train").name
    site.edit({"experiments.star.train": {"lr": 3e-4, "seed": 5, "batch_size": 32}})
    site.make("infer_star")
    other = star["experiments"]["star"]
    site.edit({"experiments.new": other | {"train": other["train"] | {"seed": 1}}})
    found = reasons(site)
    assert first in found["train new"][0]
    assert found["train new"][1:] == ["train.seed: 0 → 1"]
    assert found["infer new"][1:] == ["in train new, train.seed: 0 → 1"]


def test_a_copy_in_results_serves_when_the_store_has_been_purged(site):
    shutil.rmtree(site.store)
    assert "comes back from results" in reasons(site)["train star"][0]
    site.edit({LR: 3e-4})
    found = reasons(site, "train_star")
    assert found["shard star"] == ["no shard task has finished in this store"]
    assert found["train star"][0].startswith("differs from results/star")
    assert found["train star"][1:] == ["train.lr: 0.001 → 0.0003"]


def test_an_inference_outlasts_a_training_that_is_repeated_to_the_same_bits(site):
    before = site.receipts("infer")
    shutil.rmtree(site.task("train"))
    shutil.rmtree(site.results)
    assert "it reruns if that input changes" in reasons(site)["infer star"][0]
    site.make("infer_star")
    assert site.receipts("infer") == before
    assert site.make("infer_star") == []


def pretend_other_rounding(site):
    """As if the inference had been made from a model that another kind of processor trained."""
    path = site.task("infer") / "receipt.json"
    receipt = json.loads(path.read_text())
    model = receipt["inputs"]["model"]
    model |= {"digest": "0" * 64, "sources": {model["key"]: "0" * 64}}
    durable.write_json(path, receipt)
    index = site.results / "star" / ".longhaul.json"
    shown = json.loads(index.read_text())
    shown["shown"][-1]["task"]["inputs"] = receipt["inputs"]
    durable.write_json(index, shown)


def test_a_model_is_never_shown_beside_the_inference_of_its_older_bytes(site, original):
    pretend_other_rounding(site)
    assert "was rebuilt, and its content changed" in reasons(site)["infer star"][0]
    assert site.make("train_star") == []
    assert not (site.results / "star" / "metrics.json").exists()
    assert site.make("infer_star") == ["infer"]
    assert site.receipts("infer")[0]["inputs"] == original.receipts("infer")[0]["inputs"]
    assert site.metrics("star") == original.metrics("star")


def test_one_command_trains_a_purged_model_and_repeats_its_outdated_inference(site, original):
    pretend_other_rounding(site)
    shutil.rmtree(site.task("train"))
    shutil.rmtree(site.task("infer"))
    (site.results / "star" / "model.pt").unlink()
    assert site.make("infer_star") == ["infer", "train"]
    assert site.receipts("infer")[0]["inputs"] == original.receipts("infer")[0]["inputs"]
    assert site.make("infer_star") == []
