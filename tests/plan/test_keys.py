from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from longhaul.config.layers import overlay
from longhaul.config.settings import Config
from longhaul.schema import checksum, key_settings
from tests import scans
from tests.planned import plan_of
from tests.project import nested

BASE = scans.miniature({"url": "https://example.org/scan.npz", "sha256": "ab" * 32})
STAR, SCAN = "datasets.star", "datasets.star.files.scan"
EVERYTHING = "download decompress reconstruct reference prepare shard train infer"


def keys(over):
    config = Config.model_validate(overlay(BASE, nested(over)))
    plan = plan_of(config, Path("unused"), dry_run=True)
    data, experiment = plan.datasets["star"], plan.experiments["star"]
    source = data.sources["scan"]
    tasks = [source.fetched, source.unpacked, data.step_tasks["reconstruction"]]
    tasks += [data.scoring_tasks["reference"], data.prepare]
    tasks += [data.shard, experiment.train, experiment.infer(".")]
    return dict(zip(EVERYTHING.split(), (task.key for task in tasks), strict=True))


@pytest.mark.parametrize(
    ("over", "changed"),
    [
        ({"store": "elsewhere", "results": "shown"}, ""),
        ({f"{SCAN}.url": "https://mirror.example.org/x", f"{SCAN}.md5": "0" * 32}, "download"),
        ({f"{SCAN}.url": "https://mirror.example.org/x", f"{SCAN}.sha256": "ab" * 32}, ""),
        ({f"{SCAN}.sha256": "AB" * 32, f"{SCAN}.size": 5, f"{SCAN}.token_env": "T"}, ""),
        ({f"{SCAN}.retries": 0, f"{SCAN}.max_expanded_gb": 1, f"{STAR}.workers": 7}, ""),
        ({f"{STAR}.fields.frames.member": "data.npy", f"{STAR}.split.gap_px": "4.0"}, ""),
        ({f"{STAR}.prepare": scans.steps(size=[16, 16]), f"{STAR}.split.axis": "rows"}, ""),
        ({f"{STAR}.files.unused.url": "https://example.org/notes"}, ""),
        ({"experiments.star.train.device": "cuda", "experiments.star.infer.batch_size": 1}, ""),
        ({"experiments.star.infer.datasets": ["star"], "experiments.star.resources.gpus": 1}, ""),
        ({"experiments.star.train.preload": True, "experiments.star.train.node_copy": "/x"}, ""),
        ({"experiments.star.train.shuffle_block": 1}, ""),
        ({"experiments.star.train.shuffle_block": 8}, "train infer"),
        ({f"{SCAN}.sha256": "cd" * 32}, EVERYTHING),
        ({f"{STAR}.prepare": scans.steps(rows=(0, 0.5))}, "reconstruct prepare shard train infer"),
        ({f"{STAR}.prepare": scans.steps(count=1)}, "prepare shard train infer"),
        ({f"{STAR}.samples_per_part": 10}, "prepare shard"),
        ({f"{STAR}.shards.compression": "lzf"}, "shard"),
        ({f"{STAR}.geometry.pixel_size_m": 1e-8}, "train infer"),
        ({f"{STAR}.split.val": 0.3}, "shard train infer"),
        ({"experiments.star.model.width": 3}, "train infer"),
        ({"experiments.star.train.batch_size": 8}, "train infer"),
        ({"experiments.star.infer.stitch_px": 4}, "infer"),
    ],
)
def test_a_setting_changes_the_keys_of_just_what_it_decides(over, changed):
    before, after = keys({}), keys(over)
    assert [stage for stage in before if before[stage] != after[stage]] == changed.split()


def test_a_setting_that_is_not_in_use_is_in_no_key():
    constant = {"experiments.star.train.schedule": "constant"}
    assert keys(constant) == keys(constant | {"experiments.star.train.half_cycle_epochs": 2})
    gzip = {f"{STAR}.shards.compression": "gzip"}
    assert keys(gzip) == keys(gzip | {f"{STAR}.shards.level": 4})


def test_an_unpinned_file_is_keyed_by_its_first_address():
    def key(*urls):
        return keys({f"{SCAN}.sha256": None, f"{SCAN}.url": list(urls)})["download"]

    first, second = "https://example.org/a", "https://example.org/b"
    assert key(first) == key(first, second) != key(second)


@given(st.dictionaries(st.text(), st.integers(-99, 99), min_size=1))
def test_a_key_ignores_order_and_spelling_but_no_value(settings):
    respelt = {name: float(value) for name, value in reversed(settings.items())}
    assert checksum(key_settings(respelt)) == checksum(key_settings(settings))
    changed = settings | {min(settings): 100}
    assert checksum(key_settings(changed)) != checksum(key_settings(settings))


def test_first_weights_are_keyed_by_their_content_or_training_and_not_their_name(tmp_path):
    def key(source, **others):
        over = {f"experiments.{name}": each for name, each in others.items()}
        over["experiments.star.train.init_from"] = str(source)
        config = Config.model_validate(overlay(BASE, nested(over)))
        return plan_of(config, tmp_path, dry_run=True).experiments["star"].train.key

    for name, content in {"a.pt": b"1", "b.pt": b"1", "c.pt": b"2"}.items():
        (tmp_path / name).write_bytes(content)
    assert key(tmp_path / "a.pt") == key(tmp_path / "b.pt") != key(tmp_path / "c.pt")
    base = BASE["experiments"]["star"]
    assert key("a", a=base) == key("b", b=base) != key("a", a=base | {"train": {"seed": 1}})
