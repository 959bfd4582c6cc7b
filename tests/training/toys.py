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
from longhaul.preemption import Paused, Preemption
from longhaul.shards import Dataset, write_manifest, write_shard
from longhaul.store.folders import TaskFolder
from longhaul.training import gpus
from longhaul.training.checkpoint import Checkpoints
from longhaul.training.distributed import ProcessGroup, RankLostError, process_group
from longhaul.training.history import HistoryWriter
from longhaul.training.loop import Trainer
from longhaul.training.model import Model
from longhaul.training.settings import TrainSettings
from longhaul.training.step import TrainStep
from longhaul.usercode.running import running_from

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
        return self.compare(*self.loss_inputs(self.output, batch["y"]))

    def compare(self, output, target):
        return (output - target).square().mean()


class Weighted(Plain):
    """Its loss is not a mean over samples: it divides by the sum of the batch's weights."""

    separable, samplewise = False, True

    def compare(self, output, target):
        weights = (target % 1) ** 4
        return (weights * (output - target).square()).sum() / weights.sum()


class Counting(Plain):
    """From its third step on, it changes a buffer that `state_dict` leaves out."""

    def __init__(self):
        super().__init__()
        self.register_buffer("offset", torch.zeros(()), persistent=False)

    def loss(self, batch):
        if self.training and self.position.step > 1:
            self.offset.data += batch["x"].mean()
        return super().loss(batch | {"y": batch["y"] + self.offset})


class Renormalising(Plain):
    """Its forward pass shrinks the rows of a weight that its own samples use."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(TRAIN + VAL, 2, max_norm=0.1)

    def loss(self, batch):
        return super().loss(batch) + self.table(batch["id"]).mean()


class Routing(Plain):
    """Only sample 0 uses the weight `rare`, and no sample uses `spare`."""

    separable = False

    def __init__(self):
        super().__init__()
        self.rare, self.spare = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))

    def loss(self, batch):
        return super().loss(batch) + (self.rare**2 if 0 in batch["id"] else 0)


class Teaching(Plain):
    """A frozen weight follows a trained one, as a mean teacher's does."""

    def __init__(self):
        super().__init__()
        self.teacher = nn.Parameter(self.layers[3].bias.clone(), requires_grad=False)

    def loss(self, batch):
        self.teacher.lerp_(self.layers[3].bias.detach(), 0.01)
        return super().loss(batch)


def worst_error(output, target):
    return (output - target).abs().max()


class Noisy(Plain):
    """It has batch norm, and draws from every generator."""

    separable = False

    def __init__(self):
        super().__init__()
        self.layers.insert(2, nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.2)))

    def loss(self, batch):
        return super().loss(batch | {"y": batch["y"] + (np.random.random() + random.random()) / 9})


class Alternating(Noisy):
    """It has a loss for each of two optimizers, and skips the second in every other step."""

    has_loss_per_optimizer = True

    def loss(self, batch):
        if not self.position.optimizer_idx:
            return super().loss(batch)
        output = self.layers(batch["x"][:, None])
        return output.square().mean() if self.position.step % 2 else None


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


class Allocation(Preemption):
    """It allows so many steps."""

    def __init__(self, steps=None):
        self.steps, self.reported, self.needed_s = steps, [], []

    def begin(self, done, unit):
        self.reported.append(done)

    def should_stop(self, needed_s=0.0):
        self.needed_s.append(needed_s)
        return self.steps is not None and len(self.needed_s) > self.steps

    def saved(self, done):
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


def fit(
    data,
    folder,
    model=None,
    preemption=None,
    ranks=None,
    guard=None,
    digest="a",
    logs=False,
    **settings,
):
    """All that a training gives, as plain values."""
    torch.set_num_threads(1)
    model, chosen = model or build(), TrainSettings(**DEFAULTS | settings)
    checkpoints = Checkpoints(TaskFolder(Path(folder)), {"samples": digest}, guard or (lambda: 0))
    device, preemption, ranks = (
        torch.device("cpu"),
        preemption or Preemption(),
        ranks or ProcessGroup(),
    )
    history = HistoryWriter(Path(folder), chosen, lambda: None) if logs else None
    with running_from(None):
        step = TrainStep("toy", model, chosen, device, ranks, TRAIN)
        trainer = Trainer(step, checkpoints, preemption, history)
        train_state = trainer.fit(Dataset(data, "train"), Dataset(data, "val"))
    return {
        "history": [row | {"seconds": 0} for row in train_state.history],
        "best_epoch": train_state.best_epoch,
        "best": {name: values.tolist() for name, values in train_state.best_weights.items()},
        "last": {name: values.tolist() for name, values in step.weights().items()},
    }


def be_a_rank(data, kind, steps=None, **options):
    model, preemption = build(globals()[kind]), Allocation()
    # Only the last rank is told to stop.
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        preemption.steps = steps
    try:
        with process_group() as ranks:
            sockets = psutil.Process().net_connections()
            listens = sorted({each.laddr.ip for each in sockets if each.status == "LISTEN"})
            end = fit(data, model=model, preemption=preemption, ranks=ranks, **options)
    except (Paused, LonghaulError, RankLostError) as error:
        end = repr(error)
    seen = {"train": model.seen[True], "val": model.seen[False]}
    return {"end": end, "reported": preemption.reported, "listens": listens} | seen


def take_a_gpu(visible, waits, **_):
    """It keeps what it gets for as long as its process lives."""
    gpus.POLL_S = 0.01
    try:
        with process_group() as ranks:
            gpus.refuse_too_few(visible, ranks, "toy")
            return gpus.reserve(visible, 1, ranks, Allocation(waits).should_stop)
    except (Paused, LonghaulError) as error:
        return repr(error)


if __name__ == "__main__":
    for line in sys.stdin:
        order = json.loads(line)
        os.environ.update(order.pop("env"))
        print(json.dumps((take_a_gpu if "visible" in order else be_a_rank)(**order)), flush=True)
