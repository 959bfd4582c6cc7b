import re

from longhaul import shards
from tests.project import REPOSITORY

PAGE = (REPOSITORY / "docs" / "shards.md").read_text()


def test_the_examples_run_in_order_and_their_assertions_hold(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
        exec(example, scope)
    assert {"model", "booster", "ours"} <= scope.keys()


def test_every_public_name_is_in_the_manual(tmp_path):
    fields = {"r": shards.Field(int, (None,)), "s": shards.Field(int, (None,), "sparse")}
    dataset = shards.write(tmp_path, [{"r": [1], "s": [1]}], fields=fields)
    things = dataset, dataset.shards[0], fields["r"], *dataset.read([0]).values()
    names = {*shards.__all__, *(name for each in things for name in dir(each) if name[0] != "_")}
    missing = {name for name in names if not re.search(rf"`(dataset\.)?{name}\b", PAGE)}
    for_the_workflow = {"field_shape", "in_epoch", "shard_starts", "with_files"}
    assert missing <= for_the_workflow
