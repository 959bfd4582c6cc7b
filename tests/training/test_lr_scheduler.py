import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from longhaul.schema import key_settings
from longhaul.training.lr_scheduler import learning_rate, plateau_factor
from longhaul.training.settings import TrainSettings


def adam():
    return torch.optim.Adam([torch.zeros(1, requires_grad=True)], 1.0)


def test_the_cyclic_rate_is_torchs_triangular2():
    optimiser = adam()
    theirs = lr_scheduler.CyclicLR(
        optimiser, 1e-4, 1e-3, step_size_up=6 * 7, mode="triangular2", cycle_momentum=False
    )
    for step in range(60 * 7):
        assert learning_rate(TrainSettings(), step / 7, 1e-3) == pytest.approx(
            theirs.get_last_lr()[0]
        )
        optimiser.step()
        theirs.step()


@given(st.lists(st.integers(0, 9), min_size=1, max_size=20), st.integers(1, 4))
def test_a_plateau_is_torchs_with_one_epoch_less_of_patience(losses, epochs):
    theirs = lr_scheduler.ReduceLROnPlateau(adam(), factor=0.5, patience=epochs - 1, threshold=0)
    for loss in losses:
        theirs.step(loss)
    ours = TrainSettings(schedule="plateau", decay_epochs=epochs)
    assert plateau_factor(ours, losses) == theirs.get_last_lr()[0]


def test_a_setting_that_changes_nothing_is_in_no_key():
    idle = TrainSettings(decay_epochs=3, decay_factor=0.9, micro_batch_size=64)
    assert key_settings(idle) == key_settings(TrainSettings())
    for used in ({"decay_epochs": 3}, {"micro_batch_size": 63}, {"precision": "bf16"}):
        step = {"schedule": "step"}
        assert key_settings(TrainSettings(**step, **used)) != key_settings(TrainSettings(**step))
