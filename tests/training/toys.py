"""Small models and trainings. Run as a module, this is one rank of the trainings in a plan."""

import json
import os
import random
import sys
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

from longhaul.errors import LonghaulError
from longhaul.pacing import Pace, Paused
from longhaul.shards import Dataset, write_manifest, write_shard
from longhaul.store.folders import TaskFolder
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.loop import Trainer
from longhaul.training.model import Model
from longhaul.training.ranks import RankLostError, Ranks, joined
from longhaul.training.settings import TrainSettings

TRAIN, VAL = 26, 7
DEFAULTS = {"epochs": 4, "batch_size": 6, "lr": 0.1, "half_cycle_epochs": 1}
STEPS = 5 + 2  # in an epoch; the last batch of each part leaves one of three ranks nothing


class Plain(Model):
    fields = ("x", "y", "id")
    separable = True

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv1d(1, 4, 2), nn.Tanh(), nn.Flatten(), nn.Linear(8, 1))
        self.seen, self.calibrations = {True: [], False: []}, 0

    def calibrate(self, train):
        self.calibrations += 1

    def loss(self, batch):
        self.seen[self.training] += batch["id"].tolist()
        self.output = self.layers(batch["x"][:, None])[:, 0]
        return (self.output - batch["y"]).square().mean()


class Noisy(Plain):
    """It has batch norm, and draws from every generator."""

    separable = False

    def __init__(self):
        super().__init__()
        self.layers.insert(2, nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2)))

    def loss(self, batch):
        return super().loss(batch | {"y": batch["y"] + (np.random.random() + random.random()) / 9})


class Jittered(Plain):
    """Its training samples are augmented."""

    def transforms(self, training):
        def jitter(batch, draws):
            return batch | {"id": batch["id"] + draws.uniform("id"), "x": batch["x"] * 2}

        return [jitter] if training else []


class Faulty(Plain):
    def loss(self, batch):
        if os.environ["RANK"] == "1" and len(self.seen[True]) > 4:
            self.fail()
        return super().loss(batch)

    def fail(self):
        raise LonghaulError("A shard is damaged.")


class Mortal(Faulty):
    def fail(self):
        os._exit(9)


class Allocation(Pace):
    """It allows so many steps."""

    def __init__(self, steps=None):
        self.steps, self.reported, self.needed_s = steps, [], []

    def begin(self, done, unit):
        self.reported.append(done)

    def must_stop(self, needed_s=0.0):
        self.needed_s.append(needed_s)
        return self.steps is not None and len(self.needed_s) > self.steps

    def kept(self, done):
        self.reported.append(done)


def write_data(folder):
    x = np.random.default_rng(0).random((TRAIN + VAL, 3), "f4")
    # The validation samples disagree with the rest, so the last epoch is not the best.
    y, ids = np.r_[np.full(TRAIN, 9), np.full(VAL, 1)].astype("f4") + x[:, 0], np.arange(len(x))
    shard = write_shard(folder / "0.h5", [{"x": x, "y": y, "id": ids}], len(x))
    write_manifest(folder, [shard], splits={"train": ids[:TRAIN], "val": ids[TRAIN:]})
    return folder


def build(kind=Noisy):
    torch.manual_seed(0)
    return kind()


def fit(data, folder, model=None, pace=None, ranks=None, guard=None, digest="a", **settings):
    """All that a training gives, as plain values."""
    torch.set_num_threads(1)
    model, chosen = model or build(), TrainSettings(**DEFAULTS | settings)
    checkpoints = Checkpoints(TaskFolder(Path(folder)), {"samples": digest}, guard or (lambda: 0))
    device, pace, ranks = torch.device("cpu"), pace or Pace(), ranks or Ranks()
    trainer = Trainer("toy", model, chosen, device, checkpoints, pace, ranks)
    standing = trainer.fit(Dataset(data, "train"), Dataset(data, "val"))
    return {
        "history": [row | {"seconds": 0} for row in standing.history],
        "best_epoch": standing.best_epoch,
        "best": {name: values.tolist() for name, values in standing.best_weights.items()},
        "last": {name: values.tolist() for name, values in model.state_dict().items()},
    }


def be_a_rank(data, kind, steps=None, **options):
    model, pace = build(globals()[kind]), Allocation()
    # Only the last rank is told to stop.
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        pace.steps = steps
    try:
        with joined() as ranks:
            sockets = psutil.Process().net_connections()
            listens = sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})
            end = fit(data, model=model, pace=pace, ranks=ranks, **options)
    except (Paused, LonghaulError, RankLostError) as error:
        end = repr(error)
    seen = {"train": model.seen[True], "val": model.seen[False]}
    return {"end": end, "reported": pace.reported, "listens": listens} | seen


if __name__ == "__main__":
    for line in sys.stdin:
        order = json.loads(line)
        os.environ.update(order.pop("env"))
        print(json.dumps(be_a_rank(**order)), flush=True)
