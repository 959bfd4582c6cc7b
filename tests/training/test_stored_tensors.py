"""Models, first weights and checkpoints may come from anyone."""

import io
import os
import zipfile
from contextlib import suppress

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.models.ptychonn.network import build
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.prepare.origin import Origin
from longhaul.trained import TrainedModel, load_model, save_model
from longhaul.training.model import weights_of
from longhaul.training.pretrained import read_weights
from longhaul.training.tensors import read_sealed, write_sealed
from tests.capped import refusals

FRAMES = np.arange(128, dtype="float32").reshape(2, 8, 8)
READERS = [load_model, lambda path: read_weights(path, "init_from")]
ODD_VALUES = [None, -1, 1.5, "text", [], [[1]], {}, {"name": 1}, {1: 2}, torch.ones(2)]


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.pt"
    chosen, shapes = PtychoNNSettings(name="ptychonn", width=1), {"frames": (8, 8)}
    origin = Origin(grid=(2,), raw_frame_shape=(8, 8))
    model = TrainedModel(chosen, shapes, origin, 1, weights_of(build(chosen, shapes)))
    save_model(path, model, lambda: None)
    return path


@pytest.mark.parametrize("zipped", [True, False])
def test_no_model_or_checkpoint_runs_the_code_that_it_holds(sound, tmp_path, zipped):
    path, sign = tmp_path / "theirs.pt", tmp_path / "ran"
    stored = torch.load(sound) | {"epoch": MakesAFolder(sign)}
    torch.save(stored, path, _use_new_zipfile_serialization=zipped)
    write_sealed(tmp_path / "checkpoint.pt", stored)
    for read in READERS:
        with pytest.raises(LonghaulError, match=r"theirs\.pt is damaged"):
            read(path)
    with pytest.raises(LonghaulError, match=r"checkpoint\.pt is whole, but .* plain tensors"):
        read_sealed(tmp_path / "checkpoint.pt")
    assert not sign.exists()
    torch.load(path, weights_only=False)
    assert sign.exists()


def zipped_again(stored, path):
    torch.save(stored, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    return path


@pytest.mark.slow
def test_weights_may_be_zipped_again_but_not_expand_a_hundredfold(tmp_path):
    weights = {"w": torch.rand(1000)}
    assert READERS[1](zipped_again(weights, tmp_path / "usual.pt"))["w"].equal(weights["w"])
    path = zipped_again({"w": torch.zeros(2**22)}, tmp_path / "hollow.pt")
    setup = "from pathlib import Path; from longhaul.training.pretrained import read_weights"
    (message,) = refusals(setup, f"read_weights(Path({str(path)!r}), 'init_from')", memory_mb=4000)
    assert "hollow.pt is damaged" in message


@pytest.mark.parametrize("read", READERS)
def test_a_newer_model_is_refused_by_name(sound, tmp_path, read):
    torch.save(torch.load(sound) | {"format_version": 9}, path := tmp_path / "newer.pt")
    with pytest.raises(LonghaulError, match=r"newer\.pt is a model of format 9.*Upgrade"):
        read(path)


@given(st.data())
def test_a_damaged_model_is_refused_or_predicts_the_same(sound, data):
    content = bytearray(sound.read_bytes())
    for place in data.draw(st.lists(st.integers(0, len(content) - 1), min_size=1, max_size=3)):
        content[place] ^= data.draw(st.integers(1, 255))
    (path := sound.with_name("damaged.pt")).write_bytes(content)
    with suppress(LonghaulError):
        found = load_model(path).predict(FRAMES)
        np.testing.assert_array_equal(found, load_model(sound).predict(FRAMES))


@pytest.mark.parametrize("key", ["format", "model", "shapes", "origin", "weights"])
def test_a_model_with_an_odd_record_gets_one_error(sound, tmp_path, key):
    for value in ODD_VALUES:
        torch.save(torch.load(sound) | {key: value}, path := tmp_path / "odd.pt")
        with pytest.raises(LonghaulError):
            load_model(path).predict(FRAMES)
