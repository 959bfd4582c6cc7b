"""The learning rate follows from the step and the losses so far, and has no state to save."""

import math

from longhaul.training.settings import TrainSettings
from longhaul.training.standing import stalls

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
    if settings.schedule == "step":
        return settings.lr * settings.decay_factor ** int(epochs_done // settings.decay_epochs)
    return settings.lr


def plateau_factor(settings: TrainSettings, val_losses: list[float]) -> float:
    """What that rate is multiplied by, after epochs with these losses."""
    cuts = len(stalls(val_losses, settings.decay_epochs)) if settings.schedule == "plateau" else 0
    return settings.decay_factor**cuts
