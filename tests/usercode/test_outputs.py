import json

import h5py
import pytest
from PIL import Image

DATA = """
import numpy as np

def lines():
    draw = np.random.default_rng(0)
    return [
        {
            "input": draw.poisson(50, (1, 6, 8, 8)).astype("uint16"),
            "wave": np.exp(1j * draw.random((8, 8))),
            "curve": np.sin(np.arange(12) / 2 + n),
            "kind": n % 3,
            "size": n / 24,
        }
        for n in range(24)
    ]
"""
MODEL = """
import torch

class Net(torch.nn.Module):
    def __init__(self, shapes):
        super().__init__()
        self.layer = torch.nn.Linear(torch.Size(shapes["input"]).numel(), 144)

    def forward(self, volume):
        real, imaginary, curve, kind, size = self.layer(volume.flatten(1) / 50).split([64, 64, 12, 3, 1], 1)
        wave = torch.complex(real, imaginary).reshape(-1, 8, 8)
        return {"size": size, "kind": kind, "wave": wave, "curve": curve, "penalty": size.mean()}

def loss(outputs, wave, curve, kind, size):
    return (outputs["wave"] - wave).abs().mean() + outputs["penalty"]
"""  # noqa: E501


def test_outputs_of_any_kind_are_stored_scored_and_drawn(study):
    study.write({"data.py": DATA, "model.py": MODEL})
    model = {"target": ["wave", "curve", "kind", "size"], "loss": "model.py:loss"}
    study.stages(over={"experiments.e.model": model, "experiments.e.infer.batch_size": 3})
    metrics = json.loads(study.result("metrics.json").read_text())
    with h5py.File(study.result("predictions.h5")) as file:
        assert set(file) == {"index", "wave", "curve", "kind", "size"}
        index = file["index"][:]
        assert metrics["kind_accuracy"] == (file["kind"][:].argmax(1) == index % 3).mean()
        assert metrics["size_mae"] == pytest.approx(abs(file["size"][:, 0] - index / 24).mean())
    assert {"wave_mse", "curve_correlation"} < metrics.keys()
    assert Image.open(study.result("reconstruction.png")).convert("L").getextrema() == (0, 255)
