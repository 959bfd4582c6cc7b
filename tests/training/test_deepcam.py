"""config/examples/deepcam.yaml, in miniature."""

import json

import pytest
import torch
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR

from tests.project import Project
from tests.recipes import Example

TRAIN = "experiments.deepcam.train"
MINIATURE = {
    "datasets.deepcam.python.params": {"count": 36, "rows": 16, "columns": 24},
    "datasets.deepcam.split": {"by": "range", "train": [0, 24], "val": [24, 33], "test": [33, 36]},
    "experiments.deepcam.model.params.width": 4,
    f"{TRAIN}.epochs": 5,
    f"{TRAIN}.lr": 0.12,
    f"{TRAIN}.warmup_steps": 4,
    f"{TRAIN}.milestones": [3],
    f"{TRAIN}.target": 0.9,
}


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    return Example("deepcam", tmp_path_factory.mktemp("deepcam"), MINIATURE)


def tensors(samples, rows=slice(None)):
    batch = samples.read(rows)
    return torch.from_numpy(batch["input"]), torch.from_numpy(batch["target"]).long()


@torch.no_grad()
def mean_iou(model, samples):
    fields, labels = tensors(samples)
    found = model.eval()(fields).argmax(1)
    pairs = [(found == n, labels == n) for n in range(3)]
    return float(sum((a & b).sum() / (a | b).sum() for a, b in pairs) / 3)


def test_it_trains_as_a_plain_pytorch_script_does(tmp_path, monkeypatch):
    # A ReLU's gradient jumps if rounding changes its input's sign, and then the two runs part.
    monkeypatch.setattr(torch.nn, "ReLU", torch.nn.SiLU)
    example = Example("deepcam", tmp_path, MINIATURE)
    torch.manual_seed(0)
    model = example.code("deepcam/network.py")["DeepLab"](width=4)
    optimizer = example.code("deepcam/lamb.py")["Lamb"](model.parameters(), 0.12, 0.01)
    scheduler = LambdaLR(optimizer, lambda n: min(1, (n + 1) / 4) * (0.1 if n >= 3 * 3 else 1))
    weight, history, on_test = torch.tensor([0.94, 0.01, 0.05]) ** -0.5, [], []
    for epoch in range(5):
        losses = []
        for rows in example.batch_indices(epoch, 8):
            optimizer.zero_grad()
            # As two DistributedDataParallel ranks would, with their batch norm statistics averaged.
            start, ends = {name: each.clone() for name, each in model.named_buffers()}, []
            for half in (rows[:4], rows[4:]):
                model.train().load_state_dict(start, strict=False)
                fields, labels = tensors(example.samples["train"], half)
                losses.append(cross_entropy(model(fields), labels, weight))
                (losses[-1] / 2).backward()
                ends.append({name: each.clone() for name, each in model.named_buffers()})
            model.load_state_dict({n: (ends[0][n] + ends[1][n]) / 2 for n in start}, strict=False)
            rate = scheduler.get_last_lr()[0]
            optimizer.step()
            scheduler.step()
        loss, iou = torch.stack(losses).mean().item(), mean_iou(model, example.samples["val"])
        history.append({"train_loss": loss, "val_iou": iou, "lr": rate})
        on_test.append(mean_iou(model, example.samples["test"]))
    example.assert_matches(model.state_dict(), history)
    assert len({row["val_iou"] for row in history}) > 2
    best = max(range(5), key=lambda epoch: history[epoch]["val_iou"])
    metrics = json.loads((example.results / "metrics.json").read_text())
    assert metrics["iou"] == pytest.approx(on_test[best], rel=1e-3)


def test_killed_in_training_and_in_validation_it_resumes_to_the_same_bits(example):
    example.assert_resumes_to_the_bit(saves=[4, 3, 7])


def test_two_ranks_give_the_same_result(example):
    example.assert_same_on_two_ranks()


@pytest.mark.acceptance
def test_it_survives_a_real_kill(example):
    example.assert_survives_sigkill()


@pytest.mark.acceptance
def test_as_shipped_it_reaches_its_target(tmp_path):
    project = Project.create(tmp_path / "project")
    project.run("infer_deepcam", files=["config/examples/deepcam.yaml"])
    (receipt,) = project.receipts("train")
    assert receipt["facts"]["best_val_iou"] >= 0.82
    assert 0 < receipt["run"]["time_to_target_s"] < receipt["run"]["seconds"]
    assert project.metrics("deepcam")["iou"] > 0.8
