import sys
import textwrap
from pathlib import Path

import pytest

from tests.planned import Planned

LINES = """
import numpy as np

def lines(count=24):
    slopes = np.linspace(-1, 1, count)
    return [(slope * np.arange(6.0), slope) for slope in slopes]
"""
NET = """
from torch import nn

class Net(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.layers = nn.Sequential(nn.LazyLinear(width), nn.Dropout(0.2), nn.Linear(width, 1))

    def forward(self, values):
        return self.layers(values)
"""
CONFIG = {
    "datasets": {
        "d": {
            "python": "data.py:lines",
            "split": {"by": "range", "train": [0, 16], "val": [16, 20], "test": [20, 24]},
            "samples_per_part": 10,
        }
    },
    "experiments": {
        "e": {
            "dataset": "d",
            "model": {"name": "model.py:Net"},
            "train": {"epochs": 2, "batch_size": 8, "device": "cpu"},
        }
    },
}


class Study(Planned):
    def write(self, files):
        for name, text in files.items():
            Path(self.folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(self.folder, name).write_text(textwrap.dedent(text).lstrip("\n"))

    def stages(self, target="infer", over=None):
        return [receipt.stage for receipt in self.run(target, "e", over)]

    def result(self, name):
        return self.folder / "results" / "e" / name


@pytest.fixture
def study(tmp_path, monkeypatch):
    """A project with a tiny dataset and model of its own, as the current folder."""
    study = Study(tmp_path / "study", CONFIG)
    study.write({"data.py": LINES, "model.py": NET})
    monkeypatch.chdir(study.folder)
    yield study
    # `load_model` imports as Python does, for good.
    for name, module in list(sys.modules.items()):
        if str(tmp_path) in str(getattr(module, "__dict__", {}).get("__file__")):
            del sys.modules[name]
