"""Each part of a recipe, against the same recipe as a plain PyTorch loop, and across stops."""

import csv
import time
from contextlib import suppress
from itertools import islice, product

import numpy as np
import pytest
import torch
from pydantic import ValidationError
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import optim
from torch.optim import lr_scheduler, swa_utils

from longhaul.errors import LonghaulError
from longhaul.loader import Loader
from longhaul.preemption import Paused
from longhaul.schema import key_settings
from longhaul.shards import Dataset
from longhaul.training.settings import TrainSettings
from longhaul.training.tensors import read_sealed
from tests.training.toys import STEPS, Allocation, Counting, Noisy, Plain, Routing, build, fit

HERE, UPDATES = "tests.training.test_recipe", 5  # in an epoch


def tensors(batch):
    return {name: torch.from_numpy(values) for name, values in batch.items()}


def plain_loop(
    data, model, optimizers, each_step=(), each_epoch=(), clip=lambda _: None, steps=UPDATES
):
    for epoch in range(4):
        for batch in islice(Loader(Dataset(data, "train"), 6, shuffle=True).epoch(epoch), steps):

            def closure(batch=batch):
                model.zero_grad()
                (loss := model.loss(tensors(batch))).backward()
                clip(model.parameters())
                return loss

            optimizers[0].step(closure)
            for step in (*(each.step for each in optimizers[1:]), *each_step):
                step()
        for step in each_epoch:
            step()
    return model


def sgd(model):
    return optim.SGD(model.parameters(), 0.1, momentum=0.5)


def with_cosine(data, model):
    optimizer = sgd(model)
    parts = [
        lr_scheduler.LambdaLR(optimizer, lambda n: (n + 1) / UPDATES),
        lr_scheduler.CosineAnnealingLR(optimizer, 3 * UPDATES, eta_min=0.01),
    ]
    scheduler = lr_scheduler.SequentialLR(optimizer, parts, [UPDATES])
    return plain_loop(
        data,
        model,
        [optimizer],
        [scheduler.step],
        clip=lambda p: torch.nn.utils.clip_grad_norm_(p, 1),
    )


def with_groups(data, model):
    biases, weights = ([p for p in model.parameters() if (p.ndim == 1) == b] for b in (True, False))
    own = {"params": biases, "lr": 0.01, "weight_decay": 0, "betas": (0.5, 0.9)}
    optimizer = optim.AdamW([{"params": weights}, own], 0.1, weight_decay=0.2)
    scheduler = lr_scheduler.MultiStepLR(optimizer, [1, 3], 0.5)
    return plain_loop(
        data,
        model,
        [optimizer],
        [],
        [scheduler.step],
        lambda p: torch.nn.utils.clip_grad_value_(p, 0.5),
    )


def with_one_cycle(data, model):
    optimizer = optim.NAdam(model.parameters(), 0.1)
    scheduler = lr_scheduler.OneCycleLR(optimizer, 0.1, 4 * UPDATES)
    return plain_loop(data, model, [optimizer], [scheduler.step])


def with_two_optimizers(data, model):
    optimizers = [
        optim.Adam(model.layers[0].parameters(), 0.01),
        optim.RMSprop(model.layers[3].parameters(), 0.1),
    ]
    steps = [lr_scheduler.MultiStepLR(each, [2]).step for each in optimizers]
    return plain_loop(data, model, optimizers, [], steps)


def with_plateau(data, model):
    optimizer, val = optim.AdamW(model.parameters(), 0.1, weight_decay=0), Dataset(data, "val")
    scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
    batch = tensors(val.read(slice(None)))
    return plain_loop(
        data, model, [optimizer], [], [lambda: scheduler.step(model.loss(batch).item())]
    )


def with_ema(data, model):
    average = swa_utils.AveragedModel(model, multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8))
    optimizer = optim.Adam(model.parameters(), 0.1)
    plain_loop(data, model, [optimizer], [lambda: average.update_parameters(model)])
    return average.module


def with_lbfgs(data, model):
    return plain_loop(data, model, [optim.LBFGS(model.parameters(), 0.01, max_iter=2)])


def with_whole_batches(data, model):
    biases, weights = ([p for p in model.parameters() if (p.ndim == 1) == b] for b in (True, False))
    groups = [{"params": weights}, {"params": biases, "lr": 0.01, "weight_decay": 0}]
    optimizer = optim.SGD(groups, 0.1, momentum=0.9, nesterov=True, weight_decay=0.2)
    scheduler = lr_scheduler.OneCycleLR(optimizer, [0.1, 0.01], 4 * 4)
    return plain_loop(data, model, [optimizer], [scheduler.step], steps=4)


class TwoModes(optim.SGD):
    """As a schedule-free optimizer, it steps only after `train`, and `eval` moves the weights."""

    scale = None

    def train(self, scale=1.0):
        for parameter in self.param_groups[0]["params"]:
            parameter.data *= scale / (self.scale or 1.0)
        self.scale = scale

    def eval(self):
        self.train(0.7)

    def step(self, closure=None):
        assert self.scale == 1
        return super().step(closure)


def with_two_modes(data, model):
    (optimizer := TwoModes(model.parameters(), 0.1)).train()
    plain_loop(data, model, [optimizer])
    optimizer.eval()
    return model


RECIPES = {
    with_two_modes: {"optimizer": f"{HERE}:TwoModes", "schedule": "constant"},
    with_whole_batches: {
        "drop_last": True,
        "optimizer": {"name": "SGD", "params": {"momentum": 0.9, "nesterov": True}},
        "weight_decay": 0.2,
        "param_groups": {"max_ndim": 1, "lr": 0.01, "weight_decay": 0},
        "schedule": "OneCycleLR",
    },
    with_cosine: {
        "optimizer": {"name": "sgd", "params": {"momentum": 0.5}},
        "schedule": "cosine",
        "lr": 0.1,
        "min_lr": 0.01,
        "warmup_epochs": 1,
        "clip_grad_norm": 1,
    },
    with_groups: {
        "weight_decay": 0.2,
        "param_groups": {
            "match": "*.bias",
            "lr": 0.01,
            "weight_decay": 0,
            "params": {"betas": [0.5, 0.9]},
        },
        "schedule": "milestones",
        "milestones": [1, 3],
        "clip_grad_value": 0.5,
    },
    with_one_cycle: {
        "optimizer": "NAdam",
        "schedule": {"name": "OneCycleLR", "params": {"max_lr": 0.1}},
    },
    with_two_optimizers: {
        "optimizer": [{"name": "Adam", "match": "layers.0", "params": {"lr": 0.01}}, "RMSprop"],
        "schedule": {"name": "MultiStepLR", "params": {"milestones": [2]}},
    },
    with_plateau: {"schedule": {"name": "ReduceLROnPlateau", "params": {"patience": 0}}},
    with_ema: {"ema_decay": 0.8, "schedule": "constant"},
    with_lbfgs: {
        "optimizer": {"name": "LBFGS", "params": {"max_iter": 2}},
        "lr": 0.01,
        "schedule": "constant",
    },
}


def in_allocations(data, folder, kind, steps, **recipe):
    while True:
        with suppress(Paused):
            return fit(data, folder, build(kind), Allocation(steps), **recipe)


@pytest.mark.parametrize("plain", RECIPES, ids=lambda plain: plain.__name__)
def test_a_recipe_takes_a_plain_loops_steps_and_resumes_to_the_same_bits(data, apart, plain):
    ours = fit(data, apart(), build(Plain), **RECIPES[plain])
    last = {name: torch.tensor(values) for name, values in ours["last"].items()}
    expected = dict(plain(data, build(Plain)).state_dict())
    torch.testing.assert_close(last, expected, rtol=1e-3, atol=1e-4)
    assert in_allocations(data, apart(), Plain, 6, **RECIPES[plain]) == ours


def test_a_parameter_without_a_gradient_is_left_alone_as_in_a_plain_loop(data, apart):
    recipe = {"optimizer": "AdamW", "weight_decay": 0.2, "schedule": "constant"}
    ours, model = in_allocations(data, apart(), Routing, 6, **recipe), build(Routing)
    plain_loop(data, model, [optim.AdamW(model.parameters(), 0.1, weight_decay=0.2)])
    assert ours["last"]["spare"] == 1
    assert ours["last"]["rare"] == pytest.approx(model.rare.item())


def test_no_built_in_schedule_falls_below_min_lr(data, folder):
    rows = fit(data, folder, schedule="step", decay_epochs=1, min_lr=0.03)["history"]
    assert [row["lr"] for row in rows] == [0.1, 0.05, 0.03, 0.03]


def with_its_own_rate(groups):
    return optim.SGD(groups, 0.5)


def undefined(output, target):
    return float("nan")


class Forgetful(torch.nn.Module):
    def update(self, output, target):
        self.worst = (output - target).max()

    def compute(self):
        return self.worst

    reset = compute


class Awkward(optim.Optimizer):
    """It keeps state in float64 and as NumPy's numbers, draws noise, and replaces the gradients."""

    def __init__(self, params, lr, keeps=None):
        super().__init__(params, {"lr": lr})
        self.keeps = keeps

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            state["sum"] = state.get("sum", 0) / 3 + p.grad.double() * torch.rand(()).double()
            state["count"] = np.ones(1) if self.keeps else state.get("count", np.int64(0)) + 1
            p -= self.param_groups[0]["lr"] * state["sum"].sign() * (state["sum"] * 1e9 % 1)
            p.grad = None


def halves(output, target):
    return {"sides": torch.stack([(output < target).sum(), (output >= target).sum()])}


METRICS = {
    "worst": "tests.training.toys:worst_error",
    "count": f"{HERE}:halves",
    "pearson": "torchmetrics:PearsonCorrCoef",
    "spearman": "torchmetrics:SpearmanCorrCoef",
}


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        (Plain, {"optimizer": f"{HERE}:Awkward"}),
        (Counting, {}),
        (Noisy, {"metrics": METRICS, "ema_decay": 0.5, "precision": "fp16", "clip_grad_norm": 1}),
    ],
)
def test_all_other_state_outlasts_a_stop(data, apart, kind, recipe):
    assert in_allocations(data, apart(), kind, 3, **recipe) == fit(
        data, apart(), build(kind), **recipe
    )


def test_metrics_are_those_of_the_whole_split(data, folder):
    row = fit(data, folder, model := build(Plain), metrics=METRICS, micro_batch_size=2)["history"][
        -1
    ]
    val = tensors(Dataset(data, "val").read(slice(None)))
    model.loss(val)
    found, truth = model.output.detach().numpy(), val["y"].numpy()
    assert row["val_worst"] == pytest.approx(np.abs(found - truth).max())
    assert row["val_pearson"] == pytest.approx(np.corrcoef(found, truth)[0, 1], abs=1e-3)
    assert [row["val_count_sides_0"], row["val_count_sides_1"]] == [0, 7]


def mean_output(output, target):
    return output.mean()


RISING = {"metrics": {"level": f"{HERE}:mean_output"}, "monitor": "level", "schedule": "constant"}


def test_the_monitored_metric_picks_the_best_epoch_and_stops_the_run(data, apart):
    levels = [r["val_level"] for r in fit(data, apart(), mode="max", **RISING)["history"]]
    assert levels[0] < levels[1] < levels[2]
    reached = fit(data, apart(), mode="max", target=levels[2], **RISING)
    assert reached["best_epoch"] == len(reached["history"]) == 3
    stalled = fit(data, apart(), mode="min", patience=1, **RISING)
    assert (stalled["best_epoch"], len(stalled["history"])) == (1, 2)


def test_the_time_to_a_target_adds_up_all_allocations_and_no_wait_between_them(
    data, folder, monkeypatch
):
    now_s = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now_s[0])

    class OneSecondAStep(Plain):
        def loss(self, batch):
            now_s[0] += 1
            return super().loss(batch)

    for steps in (3, 6, None):
        with suppress(Paused):
            fit(data, folder, build(OneSecondAStep), Allocation(steps), epochs=2)
        now_s[0] += 100
    state = read_sealed(folder / "work" / "checkpoint.pt")["state"]["standing"]
    assert [times["elapsed_s"] for times in state["epoch_times"]] == [STEPS, 2 * STEPS]


def logged(folder, watching):
    with (folder / "history.csv").open() as stream:
        rows = list(csv.DictReader(stream))
    boards = watching.Reload(), EventAccumulator(str(folder / "tensorboard")).Reload()
    for board, name in product(boards, ("train_loss", "val_loss", "lr", "val_level")):
        assert [(each.step, each.value) for each in board.Scalars(name)] == [
            (int(row["epoch"]), pytest.approx(float(row[name]))) for row in rows
        ]
    return [int(row["epoch"]) for row in rows]


def test_the_history_and_its_events_grow_as_it_runs_and_repeat_no_epoch(data, folder):
    class Dying(Plain):
        def loss(self, batch):
            if self.position.epoch == 3:
                raise KeyboardInterrupt
            return super().loss(batch)

    recipe = RISING | {"mode": "max", "logs": True}
    watching = EventAccumulator(str(folder / "tensorboard"))
    with pytest.raises(Paused):
        fit(data, folder, build(Plain), Allocation(STEPS + 1), **recipe)
    assert logged(folder, watching) == [1]
    with pytest.raises(KeyboardInterrupt):
        fit(data, folder, build(Dying), **recipe)
    assert logged(folder, watching) == [1, 2, 3]
    with (folder / "history.csv").open("a") as stream:
        stream.write("4,0.")
    fit(data, folder, build(Plain), **recipe)
    assert logged(folder, watching) == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"optimizer": {"name": "SGD", "params": {"momentun": 1}}}, "Did you mean momentum"),
        (
            {"optimizer": {"name": "SGD", "params": {"momentum": -1}}},
            "SGD failed.*Invalid momentum",
        ),
        ({"optimizer": {"name": "SGD", "match": "layers.0"}}, "leaves out layers.3.weight"),
        ({"optimizer": [{"name": "SGD", "match": "*"}, "Adam"]}, r"optimizer\[1\] has no param"),
        (
            {"optimizer": "builtins:len", "lr": 1e-3},
            "len is called with|gave something of type int",
        ),
        ({"optimizer": "Rprop", "weight_decay": 0.1}, "Rprop takes none"),
        ({"optimizer": f"{HERE}:with_its_own_rate"}, "lr is set, and .* takes none"),
        ({"drop_last": True, "batch_size": 27}, "leaves no batch of the 26"),
        ({"param_groups": {"max_ndim": 0}}, "Raise max_ndim"),
        ({"metrics": {"m": f"{HERE}:Forgetful"}}, "empty state_dict"),
        (
            {"metrics": {"m": f"{HERE}:undefined"}, "monitor": "m", "mode": "max"},
            "not finite in any epoch",
        ),
        ({"optimizer": "LBFGS", "precision": "fp16"}, "needs a closure"),
        (
            {"optimizer": {"name": f"{HERE}:Awkward", "params": {"keeps": 1}}},
            "ndarray in its state",
        ),
        ({"param_groups": {"match": "head"}}, "head, which matches no weight"),
        ({"param_groups": [{"match": "*"}, {"match": "*.bias"}]}, "move it up"),
        ({"param_groups": {"match": "*", "params": {"beta": 1}}}, "Did you mean betas"),
        ({"schedule": "StepLR"}, "missing a required argument: 'step_size'"),
        (
            {"metrics": {"m": "torch:allclose"}, "monitor": "m_1", "mode": "max"},
            "metrics are val_m\\.",
        ),
        ({"metrics": {"m": "builtins:print"}}, "returned something None"),
        ({"metrics": {"m": "torch.nn:Identity"}}, "Identity failed.*an output of 7 float32"),
    ],
)
def test_a_recipe_that_does_not_fit_the_model_gets_one_message(data, folder, recipe, message):
    with pytest.raises(LonghaulError, match=message):
        fit(data, folder, build(Plain), epochs=1, **recipe)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ({"optimizer": "Adamm"}, r"Did you mean Adam\?"),
        ({"optimizer": ["SGD", "Adam"]}, "under match"),
        ({"optimizer": {"name": "SGD", "momentum": 1}}, "write params: {momentum"),
        ({"optimizer": {"name": "SGD", "params": {"lr": 1}}, "lr": 2}, "has lr, and so do"),
        ({"schedule": {"name": "CosineLR"}}, "not in torch.optim.lr_scheduler"),
        ({"schedule": "milestones"}, "lists none"),
        ({"milestones": [1]}, "Add schedule: milestones"),
        ({"milestones": [1], "schedule": "step"}, "Add schedule: milestones"),
        ({"min_lr": 1e-5, "schedule": "CosineAnnealingLR"}, "Use that scheduler's params"),
        ({"schedule": {"name": "ReduceLROnPlateau", "interval": "step"}}, "has no interval"),
        ({"lr": 0.2, "schedule": {"name": "OneCycleLR", "params": {"max_lr": 1}}}, "Remove max_lr"),
        ({"param_groups": {"lr": 1}}, "by match or max_ndim"),
        ({"warmup_steps": 1, "warmup_epochs": 1}, "Remove one"),
        ({"metrics": {"loss": "a:b"}}, "Rename it"),
        ({"metrics": {"iou": "a:b"}, "monitor": "io"}, "Choose from val_loss, val_iou"),
        ({"metrics": {"iou": "a:b"}, "monitor": "iou"}, "Add mode: max"),
        ({"mode": "max"}, "monitors the loss"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused_at_planning(recipe, message):
    with pytest.raises(ValidationError, match=message):
        TrainSettings(**recipe)


def test_two_ways_to_write_a_recipe_give_one_key_and_a_job_reads_it_back():
    short = {"optimizer": "sgd", "lr": 0.5, "metrics": {"a": "m:f"}, "monitor": "a", "mode": "min"}
    long = {"optimizer": [{"name": "torch.optim:SGD", "params": {"lr": "5e-1"}}], "warmup_steps": 0}
    long |= {"metrics": {"a": {"name": "m:f"}}, "monitor": "val_a", "mode": "min", "min_lr": 0}
    assert key_settings(TrainSettings(**short)) == key_settings(TrainSettings(**long))
    assert key_settings(TrainSettings(monitor="loss", mode="min")) == key_settings(TrainSettings())
    for recipe in (short, *RECIPES.values()):
        assert TrainSettings(**key_settings(TrainSettings(**recipe))) == TrainSettings(**recipe)
