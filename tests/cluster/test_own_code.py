"""The user's own model on the cluster."""

import shutil

import pytest
import torch

from tests.cluster.study import RESOURCES, TRAIN

MODEL = """
import multiprocessing
import torch
from torch import nn
import gain

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            self.gain = pool.apply(gain.of_frames)
        self.layers = nn.Sequential(
            nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 2, 1)
        )

    def forward(self, frames):
        return torch.complex(*self.layers(self.gain * frames[:, None].log1p()).unbind(1))
"""
OVER = {
    "experiments.star.model": {"name": "model.py:Net"},
    f"{TRAIN}.micro_batch_size": 4,
    f"{RESOURCES}.nodes": 2,
}


@pytest.mark.acceptance
def test_an_edit_between_allocations_reaches_no_rank_and_no_spawned_process(study):
    (study.folder / "model.py").write_text(MODEL)
    (study.folder / "gain.py").write_text("def of_frames(): return 0.5")
    study.speed_up()
    run = study.train(OVER).end()
    assert run.code == 0, run.output
    last = study.project.results / "star" / "last.pt"
    unbroken = torch.load(last, weights_only=True)["weights"]
    for folder in (study.project.store / "train", study.project.results):
        shutil.rmtree(folder)

    study.slow_down()
    command = study.train(OVER)
    study.new_steps(command)
    (study.folder / "gain.py").write_text("def of_frames(): return 2.0")
    (study.folder / "model.py").unlink()
    study.cluster.run("scancel", "--batch", "--signal=USR1", study.running_job())
    study.new_steps(command)
    study.speed_up()
    run = command.end()
    assert run.code == 0, run.output
    assert study.endings == ["SIGUSR1", "finished"]
    torch.testing.assert_close(torch.load(last)["weights"], unbroken, rtol=0, atol=0)
