from pathlib import Path

import numpy as np
import pytest

from longhaul import shards
from longhaul.config.load import load_config
from longhaul.errors import LonghaulError

SAMPLES = [{"x": np.zeros(3)}]


@pytest.mark.parametrize("address", ["s3://bucket/set", Path("gs://bucket/set"), "file:///tmp/set"])
@pytest.mark.parametrize(
    "call",
    [
        lambda place: shards.write(place, SAMPLES),
        lambda place: shards.write_shard(place, SAMPLES, 3),
        lambda place: shards.write_manifest(place, []),
        lambda place: shards.export_cerebras(place, {}),
        lambda place: load_config([], {"store": str(place)}),
        shards.Dataset,
        shards.clean,
    ],
)
def test_an_address_is_not_taken_for_a_folder(tmp_path, monkeypatch, call, address):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LonghaulError, match="is an address"):
        call(address)
    assert not list(tmp_path.iterdir())


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    shards.write("~/set", SAMPLES, progress=False)
    assert len(shards.Dataset(tmp_path / "set")) == 1


def test_another_programs_manifest_is_not_overwritten(tmp_path):
    shard = shards.write_shard(tmp_path / "a.h5", SAMPLES, 3)
    (tmp_path / "manifest.json").write_text('{"name": "mine"}')
    with pytest.raises(LonghaulError, match="another program's"):
        shards.write_manifest(tmp_path, [shard])
