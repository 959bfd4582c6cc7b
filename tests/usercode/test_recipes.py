"""A user's step, metrics and augmentation, from the config to the results."""

import csv
import json
import runpy
import shutil

import h5py
import numpy as np
import pytest
import torch

from longhaul.errors import LonghaulError
from longhaul.loader import Loader
from longhaul.models.custom.losses import UsersLoss
from longhaul.models.custom.network import CustomModel
from longhaul.models.custom.settings import CustomModelSettings
from longhaul.preemption import Paused
from longhaul.prepare.origin import Origin
from longhaul.trained import load_model
from longhaul.training.settings import TrainSettings
from longhaul.training.tensors import read_sealed, write_sealed
from longhaul.usercode.running import running_from
from longhaul.usercode.settings import Named
from tests.preemptions import StopAt

MODEL, TRAIN = "experiments.e.model", "experiments.e.train"
SGD = {f"{TRAIN}.optimizer": "SGD", f"{TRAIN}.lr": 0.01, f"{TRAIN}.schedule": "constant"}
CODE = """
import torch
from torch import nn
from torch.nn.functional import softplus

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.critic = nn.Linear(6, 1), nn.Linear(1, 1)
    def forward(self, values):
        return self.generator(values)

def adversarial(model, batch, optimizer_idx, step):
    fake, real = model(batch["input"]), batch["target"][:, None]
    if optimizer_idx == 0:
        return (softplus(model.critic(fake)) + softplus(-model.critic(real))).mean()
    return softplus(-model.critic(fake)).mean() if step % 2 else None

class Fourier(nn.Module):
    def __init__(self):
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(1))
        self.modes = nn.Parameter(torch.randn(4, dtype=torch.cfloat))
    def forward(self, values):
        return torch.fft.irfft(torch.fft.rfft(values) * self.modes)[:, :1].tanh() + self.bias

def flat(model, batch):
    values = batch["input"].requires_grad_()
    output = model(values)
    (slope,) = torch.autograd.grad(output.sum(), values, create_graph=True)
    return (output[:, 0] - batch["target"]).square().mean() + slope.square().mean()

class Base(Pair):
    def training_step(self, batch, batch_idx):
        return {"loss": (self(batch[0])[:, 0] - batch[1]).abs().mean()}

class Lit(Base):
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)

def make():
    return Lit()

def lit(model, batch):
    return model.training_step((batch["input"], batch["target"]), 0)

def clearing(model, batch):
    model.zero_grad()
    return model(batch["input"]).mean()

def worst(output, target):
    return (output[:, 0] - target).abs().max()

class Slope(Fourier):
    def forward(self, values):
        with torch.enable_grad():
            energy = super().forward(values.requires_grad_()).sum()
            return torch.autograd.grad(energy, values, create_graph=True)[0][:, :1]

class Annealed(Pair):
    calls = 0
    def forward(self, values):
        self.calls += self.training
        return self.generator(values) * min(1, self.calls / 1000)

def private_noise(output, target, generator=torch.Generator()):
    return (output + torch.randn((), generator=generator)).square().mean()

class Lazy(Pair):
    def __init__(self):
        super().__init__()
        self.critic = nn.LazyLinear(1)

def swapped(model, batch, optimizer_idx):
    return model.critic(model(batch["input"]).detach()).mean()

class Placed(Pair):
    def to(self, device):
        self.device = device
        return super().to(device)
    def forward(self, values):
        return self.generator(values) + torch.zeros(1, device=self.device)

class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(()))
    def forward(self, output, target):
        self.seen += 1
        return output.mean() / self.seen
"""


@pytest.fixture
def code(study):
    study.write({"own.py": CODE})
    return runpy.run_path("own.py")


def batches(study):
    loader = Loader(study.samples("e")["train"], 8, shuffle=True, fields=["input", "target"])
    every = [batch for epoch in range(2) for batch in loader.epoch(epoch)]
    torch.manual_seed(0)
    return [{name: torch.tensor(each).float() for name, each in b.items()} for b in every]


def assert_trained_as(study, model):
    torch.testing.assert_close(
        load_model(study.result("last.pt")).weights, dict(model.state_dict())
    )


def metrics(study, place=""):
    return json.loads(study.result(f"{place}metrics.json").read_text())


def test_a_step_gives_each_optimizer_its_own_loss_or_none(study, code):
    optimizers = [{"name": "SGD", "match": "critic"}, "SGD"]
    model = {"name": "own.py:Pair", "step": "own.py:adversarial"}
    study.stages("infer", SGD | {MODEL: model, f"{TRAIN}.optimizer": optimizers})
    steps, model = batches(study), code["Pair"]()
    for step, batch in enumerate(steps):
        for index, part in enumerate((model.critic, model.generator)):
            model.zero_grad()
            if (loss := code["adversarial"](model, batch, index, step)) is not None:
                loss.backward()
                torch.optim.SGD(part.parameters(), 0.01).step()
    assert_trained_as(study, model)
    assert "mse" in metrics(study)
    assert "loss" not in metrics(study)


def test_complex_weights_train_by_a_loss_that_differentiates_by_the_inputs(study, code):
    over = {
        MODEL: {"name": "own.py:Fourier", "step": "own.py:flat"},
        f"{TRAIN}.schedule": "constant",
    }
    study.stages("infer", over | {f"{TRAIN}.metrics": {"worst": "own.py:worst"}})
    steps, model = batches(study), code["Fourier"]()
    optimizer = torch.optim.Adam(model.parameters())
    for batch in steps:
        optimizer.zero_grad()
        code["flat"](model, batch).backward()
        optimizer.step()
    assert_trained_as(study, model)
    assert metrics(study)["loss"] > metrics(study)["mse"]
    assert metrics(study)["worst"] > metrics(study)["mae"]


@pytest.mark.parametrize("name", ["Lit", "make"])
def test_lightnings_hooks_are_never_ignored_in_silence(study, code, name):
    over = {f"{MODEL}.name": f"own.py:{name}"}
    with pytest.raises(LonghaulError, match=r"training_step and configure_opt.*Set model\.step"):
        study.stages("train", over)
    assert bool(study.ran) == (name == "make")  # A class is refused at planning.
    over[f"{MODEL}.step"] = "own.py:lit"
    with pytest.raises(LonghaulError, match=r"has configure_optimizers, .*optimizer: {name: SGD"):
        study.stages("train", over)
    assert study.stages("train", over | SGD)[-1] == "train"


@pytest.mark.parametrize(
    ("model", "message"),
    [
        ({"step": "own.py:worst"}, "own.py:worst failed at own.py, line .* input of 8×6"),
        ({"step": "own.py:make"}, r"called with \(model, batch\)"),
        ({"step": "builtins:print"}, "returned None. Return one real number"),
        ({"step": "own.py:clearing"}, r"Remove its zero_grad\(\)"),
        ({"step": "own.py:flat", "loss": "l1"}, "both a loss and a step"),
        ({"loss": "own.py:Remembering"}, "changes its buffers"),
        ({"name": "own.py:Annealed"}, "Annealed had two different losses"),
        ({"loss": "own.py:private_noise"}, "had two different losses"),
        ({"name": "own.py:Lazy"}, "lazy weight critic.weight"),
        ({"step": "own.py:adversarial"}, "there is only one optimizer"),
    ],
)
def test_a_faulty_step_or_loss_gets_one_message(study, code, model, message):
    with pytest.raises(LonghaulError, match=message):
        study.stages("train", {MODEL: {"name": "own.py:Pair"} | model})


def test_a_loss_that_misses_its_optimizers_parameters_is_refused(study, code):
    over = {MODEL: {"name": "own.py:Pair", "step": "own.py:swapped"}}
    over[f"{TRAIN}.optimizer"] = [{"name": "SGD", "match": "generator"}, "SGD"]
    with pytest.raises(LonghaulError, match=r"optimizer\[0\] depends on none of its parameters"):
        study.stages("train", over)


@pytest.mark.parametrize("name", ["Slope", "Placed"])
def test_forward_may_differentiate_by_its_input_or_read_its_device(study, code, name):
    study.stages("infer", {MODEL: {"name": f"own.py:{name}", "loss": "own.py:worst"}})
    assert metrics(study)["loss"] >= metrics(study)["mae"]


def test_torchs_losses_take_class_weights_from_the_config():
    spec = Named(name="torch.nn:CrossEntropyLoss", params={"weight": [1, 9]})
    logits, labels = torch.tensor([[0.0, 1.0], [2.0, 0.0]]), torch.tensor([0, 1])
    with running_from(None):
        loss = UsersLoss(spec, ("target",))(logits, labels)
    assert loss == torch.nn.functional.cross_entropy(logits, labels, torch.tensor([1.0, 9.0]))


def test_synchronised_batch_norm_is_refused_on_several_ranks(study):
    layers = torch.nn.Sequential(torch.nn.Linear(6, 1), torch.nn.SyncBatchNorm(1))
    settings = CustomModelSettings(name="own.py:Net")
    model = CustomModel(settings, layers, {"input": (6,), "target": ()})
    with pytest.raises(LonghaulError, match="has a SyncBatchNorm"):
        model.set_up(study.samples("e")["train"], TrainSettings(), torch.device("cpu"), ranks=2)


def test_metrics_reach_the_history_and_the_test_scores_across_stops(study, code):
    chosen = {"worst": "own.py:worst", "l1": "torchmetrics:MeanAbsoluteError"}
    over = {f"{TRAIN}.metrics": chosen, f"{TRAIN}.micro_batch_size": 3}
    study.stages("train", over)
    with pytest.raises(Paused):
        study.run("infer", "e", over, preemption=StopAt(1))
    study.stages("infer", over)
    with h5py.File(study.result("predictions.h5")) as file:
        errors = file["output"][:, 0] - np.linspace(-1, 1, 24)[20:]
    assert metrics(study)["worst"] == pytest.approx(np.abs(errors).max())
    assert metrics(study)["l1"] == pytest.approx(np.abs(errors).mean())
    rows = list(csv.DictReader(study.result("history.csv").read_text().splitlines()))
    assert all(float(row["val_worst"]) ** 2 > float(row["val_loss"]) for row in rows)


def test_the_recipes_code_and_packages_are_in_the_key(study):
    over = {
        f"{TRAIN}.optimizer": "a.py:f",
        f"{TRAIN}.schedule": "b.py:f",
        f"{TRAIN}.metrics": {"m": "c.py:f", "n": "torchmetrics:R2Score"},
        f"{MODEL}.step": "d.py:f",
    }
    study.write({f"{name}.py": "def f(*_): pass\n" for name in "abcd"})
    keys = {study.plan(over).experiments["e"].train.key}
    for name in "abcd":
        study.write({f"{name}.py": "def f(*_): return\n"})
        keys.add((task := study.plan(over).experiments["e"].train).key)
    assert len(keys) == 5
    assert task.settings["train"]["metrics"]["n"]["version"]


def test_only_results_that_were_wrong_have_new_versions(study, code):
    def versions(over):
        tasks = study.plan(over).experiments["e"]
        return tasks.train.version, tasks.infer(".").version

    step = {"step": "own.py:worst", "field": "input"}
    assert versions({f"{MODEL}.loss": "bce", "experiments.e.while_loading": [step]}) == (2, 1)
    assert versions({}) == (2, 2)
    assert versions({f"{MODEL}.loss": "own.py:worst"}) == (3, 2)
    assert versions({"experiments.e.while_loading": [step | {"fresh": True}]}) == (4, 2)
    over = {f"{MODEL}.loss": "own.py:worst"}
    sizes = ({}, {"experiments.e.infer.batch_size": 32}, {"experiments.e.infer.batch_size": 2})
    assert len({study.plan(over | each).experiments["e"].infer(".").key for each in sizes}) == 2


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_released_run_with_a_users_loss_is_continued_only_if_it_had_one_rank(
    study, code, ranks, caplog
):
    over = {f"{MODEL}.loss": "own.py:worst"}
    study.stages("train", over)
    (folder,) = study.store.glob("train/*")
    released = folder.rename(folder.with_name(f"old-{'0' * 16}"))
    record = read_sealed(released / "state.pt") | {"format_version": 1}
    record["state"]["optimiser"] = record["state"].pop("optimizers")[0]
    record["state"]["standing"]["rank_counts"] = [ranks]
    (released / "state.pt").unlink()
    write_sealed(released / "state.pt", record)
    shutil.rmtree(study.folder / "results")
    with caplog.at_level("INFO"):
        assert study.stages("train", over) == ["train"]
    assert ("Continuing from old-" in caplog.text) == (ranks == 1)


def test_augmentation_reaches_no_sample_that_is_evaluated(study):
    study.write({"shift.py": "def shift(values, rng): return values + 1 + rng.random()"})
    fresh = {"step": "shift.py:shift", "field": "input", "fresh": True}
    over = {"experiments.e.while_loading": [fresh], "experiments.e.infer.datasets": ["later"]}
    over["datasets.later"] = {"python": "data.py:lines"}
    with running_from(study.folder):
        plain, augmented = study.samples("e"), study.samples("e", over)
        for split in ("train", "val", "test"):
            found, stored = (each[split].read(slice(None))["input"] for each in (augmented, plain))
            assert np.array_equal(found, stored) == (split != "train")

    # With no other split, the training samples are scored.
    everything = {"by": "range", "train": [0, 24], "val": None, "test": None}
    study.stages("infer", over | {"datasets.d.split": everything})
    inputs = np.linspace(-1, 1, 24)[:, None] * np.arange(6.0)
    (expected,) = load_model(study.result("model.pt"), "model.py:Net").predict(inputs)
    for place in ("", "later/"):
        with h5py.File(study.result(f"{place}predictions.h5")) as file:
            np.testing.assert_array_equal(file["output"], expected)
    assert Origin(grid=(1,), frame_steps=[fresh | {"field": "frames"}]).frame_steps == ()


def test_a_fresh_step_that_adds_a_field_gives_it_to_every_split(study):
    study.write({"add.py": "def one(v, rng): return v + rng.random()\ndef two(v): return v, v"})
    step = {"step": "add.py:one", "field": "input", "into": "noisy", "fresh": True}
    with running_from(study.folder):
        assert "noisy" in study.samples("e", {"experiments.e.while_loading": [step]})["val"].fields
    step |= {"step": "add.py:two", "into": ["input", "noisy"]}
    with pytest.raises(LonghaulError, match="would lack its field noisy"):
        study.stages("train", {"experiments.e.while_loading": [step]})
