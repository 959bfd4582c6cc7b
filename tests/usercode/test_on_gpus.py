"""Users' code on a GPU, and with operations that have no deterministic kernel."""

import json
import socket

import pytest

from longhaul.preemption import Paused
from longhaul.training.loop import Trainer
from tests.maintenance.site import Site
from tests.simulated_gpu import simulated_gpu
from tests.usercode.conftest import CONFIG, LINES

pytestmark = pytest.mark.slow

NET = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(6, 8), nn.Linear(8, 1)

    def forward(self, values):
        values = self.first(values)
        return self.last({})

def worst(output, target):
    return (output[:, 0] - target).abs().max().numpy()

class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("weights", torch.ones(1))

    def forward(self, model, batch):
        return (self.weights * (model(batch["input"])[:, 0] - batch["target"]) ** 2).mean()
"""
# Torch refuses this one on a CPU too.
PUT = "values.put(torch.tensor([0]), values.new_zeros(1))"
POOL = "nn.functional.avg_pool3d(values.view(-1, 1, 2, 2, 2), 1).flatten(1)"
E = "experiments.e"


@pytest.fixture
def site(tmp_path):
    def create(hidden, edits):
        site = Site.create(tmp_path, CONFIG)
        (tmp_path / "data.py").write_text(LINES)
        (tmp_path / "model.py").write_text(NET.format(hidden))
        site.edit(edits)
        site.make("shard_d")
        return site

    return create


def notes(site):
    return [site.receipts(stage)[0]["run"].get("nondeterministic") for stage in ("train", "infer")]


def test_a_model_whose_gradient_is_nondeterministic_on_cuda_trains_and_says_so(site, caplog):
    metrics = {"error": "torchmetrics:MeanSquaredError", "worst": "model.py:worst"}
    edits = {"train.device": "cuda", "train.metrics": metrics, "model.step": "model.py:Step"}
    site = site(POOL, {f"{E}.{key}": value for key, value in edits.items()})
    with simulated_gpu():
        site.make("infer_e")
    trained, inferred = notes(site)
    assert "for avg_pool3d_backward, so a resumed or repeated run is equal only to round" in trained
    assert trained in caplog.text
    assert inferred is None


def test_a_later_attempt_remembers_the_operation_and_inference_reports_its_own(site, monkeypatch):
    site = site(PUT, {})
    fits, fit = [], Trainer.fit

    def stopping_once(*arguments):
        fits.append(fit(*arguments))
        if len(fits) == 1:
            raise Paused
        return fits[-1]

    monkeypatch.setattr(Trainer, "fit", stopping_once)
    with pytest.raises(Paused):
        site.make("train_e")
    # This attempt has no step left in which to meet it.
    monkeypatch.setattr("longhaul.models.custom.network.CustomModel.set_up", lambda *_: None)
    site.make("infer_e")
    assert all("no deterministic kernel for put_," in note for note in notes(site))


@pytest.mark.acceptance
def test_ranks_start_again_for_such_an_operation_on_the_sites_port(site):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    noting = f"(print(__import__('os').environ['MASTER_PORT']), {PUT})[1]"
    site = site(noting, {f"{E}.resources.ranks": 2, f"{E}.train.micro_batch_size": 4})
    output = site.run("train_e", env={"MASTER_PORT": port}).output
    assert (output.count("equal only to rounding"), "Traceback" in output) == (1, False)
    assert port in output.splitlines()
    run = json.loads((site.task("train") / "receipt.json").read_text())["run"]
    assert (run["ranks"], "put_" in run["nondeterministic"]) == (2, True)
