import pytest

from longhaul.preemption import Paused
from tests.training.toys import STEPS, Allocation, fit


def test_the_best_weights_and_the_count_towards_an_early_stop_outlast_allocations(
    data, folder, apart
):
    chosen = {"epochs": 50, "patience": 2}
    unbroken = fit(data, apart(), **chosen)
    assert unbroken["best_epoch"] + 2 == len(unbroken["history"]) < 50
    # The last of these ends after the first epoch that was no better.
    for steps in (1, *[STEPS] * (unbroken["best_epoch"] + 1)):
        with pytest.raises(Paused):
            fit(data, folder, preemption=Allocation(steps), **chosen)
    assert fit(data, folder, **chosen) == unbroken
