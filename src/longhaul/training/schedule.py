"""The learning rate is a pure function of the step, so it has no state to save."""

import math

from longhaul.training.settings import TrainSettings

CYCLIC_FLOOR = 0.1
ONE_CYCLE_START = 0.04
ONE_CYCLE_RISE = 0.15


def learning_rate(settings: TrainSettings, epochs_done: float) -> float:
    """The rate after `epochs_done` epochs, a fraction included. Its peak is `settings.lr`."""
    if settings.schedule == "cyclic":
        # Smith's triangular2: each triangle is half as tall as the one before.
        cycle, phase = divmod(epochs_done / settings.half_cycle_epochs, 2)
        height = (1 - abs(phase - 1)) * 0.5 ** int(cycle)
        return settings.lr * (CYCLIC_FLOOR + (1 - CYCLIC_FLOOR) * height)
    if settings.schedule == "one_cycle":
        share = epochs_done / settings.epochs
        if share < ONE_CYCLE_RISE:
            return settings.lr * (ONE_CYCLE_START + (1 - ONE_CYCLE_START) * share / ONE_CYCLE_RISE)
        fallen = (share - ONE_CYCLE_RISE) / (1 - ONE_CYCLE_RISE)
        return settings.lr * (1 + math.cos(math.pi * fallen)) / 2
    return settings.lr
