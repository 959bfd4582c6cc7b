"""config/examples/schnet.yaml, in miniature."""

import json

import numpy as np
import pytest
import torch
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from tests.project import Project
from tests.recipes import Example

TRAIN = "experiments.schnet.train"
MINIATURE = {
    "datasets.schnet.python.params": {"count": 20, "conformers": 2},
    "experiments.schnet.model.params": {"features": 8, "interactions": 2},
    f"{TRAIN}.epochs": 3,
    f"{TRAIN}.batch_size": 10,
    f"{TRAIN}.micro_batch_size": 5,
    f"{TRAIN}.lr": 0.02,
    f"{TRAIN}.ema_decay": 0.7,
}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return Example("schnet", tmp_path_factory.mktemp("schnet"), MINIATURE)


def test_it_trains_as_a_plain_pytorch_script_on_single_molecules_does(example):
    code = example.code("schnet/molecules.py")
    molecules = code["Molecules"](20, 2)

    def loss(model, indices):
        """With no batching of graphs at all, and none of the stored samples."""
        found, true = [], []
        for sample in (molecules[int(index)] for index in indices):
            z, pos = torch.from_numpy(sample["z"]), torch.from_numpy(sample["pos"])
            edges = torch.from_numpy(code["neighbours"](sample["pos"], 5.0))
            found.append(model(z, pos, edges, torch.zeros_like(z), [0, len(z)]))
            true.append(float(sample["energy"]))
        return mse_loss(torch.cat(found), torch.tensor(true))

    train, val, test = (example.samples[name].indices for name in ("train", "val", "test"))
    assert len({*train // 2}) + len({*val // 2}) + len({*test // 2}) == 20
    torch.manual_seed(0)
    model = example.code("schnet/network.py")["SchNet"](8, 2, 5.0)
    average = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.7))
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    scheduler, history, on_test = CosineAnnealingLR(optimizer, 3 * 4), [], []
    for epoch in range(3):
        total = 0
        for rows in example.batch_indices(epoch, 10):
            optimizer.zero_grad()
            (batch_loss := loss(model, train[rows])).backward()
            optimizer.step()
            scheduler.step()
            average.update_parameters(model)
            total += batch_loss.item() * len(rows)
        history.append({"train_loss": total / len(train), "val_loss": loss(average, val).item()})
        on_test.append(loss(average, test).item())
    example.assert_matches(average.module.state_dict(), history, tolerance=1e-4)
    best = np.argmin([row["val_loss"] for row in history])
    metrics = json.loads((example.results / "metrics.json").read_text())
    assert metrics["mse"] == pytest.approx(on_test[best], rel=1e-4)


def test_killed_in_training_and_in_validation_it_resumes_to_the_same_bits(example):
    example.assert_resumes_to_the_bit(saves=[4, 3, 5])


def test_two_ranks_give_the_same_result(example):
    example.assert_same_on_two_ranks(tolerance=1e-4)


@pytest.mark.acceptance
def test_it_survives_a_real_kill(example):
    example.assert_survives_sigkill()


@pytest.mark.acceptance
def test_as_shipped_it_learns_the_energies_of_unseen_molecules(tmp_path):
    project = Project.create(tmp_path / "project")
    project.run("infer_schnet", files=["config/examples/schnet.yaml"])
    assert project.metrics("schnet")["correlation"] > 0.99
