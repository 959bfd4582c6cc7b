from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from longhaul.errors import LonghaulError
from longhaul.pacing import Pace, Paused
from longhaul.shards import Dataset, write_manifest, write_shard
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.loop import Trainer
from longhaul.training.model import Model
from longhaul.training.schedule import learning_rate
from longhaul.training.settings import TrainSettings


class Line(Model):
    """It drops out at random, so that a resume must bring the generator back too."""

    fields = ("x", "y")

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(3, 1))

    def loss(self, batch):
        return (self.layers(batch["x"])[:, 0] - batch["y"]).square().mean()


class StoppedError(Exception):
    pass


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, x = tmp_path_factory.mktemp("data"), np.random.default_rng(0).random((30, 3), "f4")
    # The validation samples disagree with the rest, so the last epoch is not the best.
    y = np.r_[np.full(22, 9), np.full(8, 1)].astype("f4")
    shard = write_shard(folder / "0.h5", [{"x": x, "y": y}], 30)
    write_manifest(folder, [shard], splits={"train": np.arange(22), "val": np.arange(22, 30)})
    return Dataset(folder, "train"), Dataset(folder, "val")


def fit(data, folder, saves=None, digest="a", lr=0.1, pace=None):
    allowed = iter(range(saves)) if saves is not None else None

    def guard():
        if allowed and next(allowed, None) is None:
            raise StoppedError

    torch.manual_seed(0)
    model, chosen = (
        Line(),
        TrainSettings(epochs=4, batch_size=5, lr=lr, half_cycle_epochs=1, checkpoint_every_s=0),
    )
    checkpoints = Checkpoints(Path(folder), {"samples": digest}, guard)
    trainer = Trainer("line", model, chosen, torch.device("cpu"), checkpoints, pace or Pace())
    standing = trainer.fit(*data)
    history = [row | {"seconds": 0} for row in standing.history]
    best = {name: tensor.tolist() for name, tensor in standing.best_weights.items()}
    return history, standing.best_epoch, best, [p.tolist() for p in model.parameters()]


@settings(max_examples=10)
@given(st.lists(st.integers(0, 6), min_size=1, max_size=3))
def test_a_training_stopped_anywhere_resumes_to_the_same_bits(data, stops):
    with TemporaryDirectory() as broken, TemporaryDirectory() as unbroken:
        for saves in stops:
            with pytest.raises(StoppedError):
                fit(data, broken, saves)
        assert fit(data, broken) == fit(data, unbroken)


class OneStep(Pace):
    def __init__(self):
        self.calls, self.asked = [], 0

    def begin(self, done, unit):
        self.calls.append(done)

    def must_stop(self, needed_s=0.0):
        self.asked += 1
        return self.asked > 1

    def kept(self, done):
        self.calls.append(done)


def test_allocations_of_one_step_each_advance_and_repeat_nothing(data, tmp_path):
    for done in range(4 * 7 - 1):
        with pytest.raises(Paused):
            fit(data, tmp_path, pace=(pace := OneStep()))
        assert (pace.calls[0], pace.calls[-1]) == (done, done + 1)
    assert fit(data, tmp_path, pace=OneStep()) == fit(data, tmp_path / "unbroken")


def test_the_best_weights_are_those_of_the_lowest_validation_loss(data, tmp_path):
    history, best_epoch, best, last = fit(data, tmp_path)
    assert best_epoch == min(history, key=lambda row: row["val_loss"])["epoch"] < 4
    assert list(best.values()) != last
    assert [row["samples"] for row in history] == [22] * 4


def test_a_checkpoint_of_other_data_or_a_damaged_one_is_not_resumed(data, tmp_path, caplog):
    expected = fit(data, tmp_path / "clean")
    fit(data, tmp_path, digest="other", lr=0.5)
    assert fit(data, tmp_path) == expected
    assert "was made from other data" in caplog.text

    stored = bytearray((tmp_path / "checkpoint.pt").read_bytes())
    stored[stored.index(np.array(expected[3][0], "f4").tobytes())] ^= 1
    (tmp_path / "checkpoint.pt").write_bytes(stored)
    assert fit(data, tmp_path) == expected
    assert "is damaged" in caplog.text


def test_a_loss_that_is_not_finite_stops_the_training(data, tmp_path):
    with pytest.raises(LonghaulError, match=r"experiments\.line: the loss became .* Lower train"):
        fit(data, tmp_path, lr=1e30)


def test_the_cyclic_rate_is_torchs_triangular2():
    optimiser = torch.optim.Adam(Line().parameters())
    theirs = torch.optim.lr_scheduler.CyclicLR(
        optimiser, 1e-4, 1e-3, step_size_up=6 * 7, mode="triangular2", cycle_momentum=False
    )
    for step in range(60 * 7):
        assert learning_rate(TrainSettings(), step / 7) == pytest.approx(theirs.get_last_lr()[0])
        optimiser.step()
        theirs.step()
