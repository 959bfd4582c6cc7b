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


def test_every_public_name_is_in_the_manual():
    classes = (shards.Dataset, shards.Ragged, shards.Sparse)
    names = {*shards.__all__, *(name for kind in classes for name in dir(kind) if name[0] != "_")}
    assert not [name for name in names if not re.search(rf"`(dataset\.)?{name}\b", PAGE)]
