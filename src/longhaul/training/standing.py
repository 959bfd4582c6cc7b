"""How far a training has come. With the learner's state, it is all that a checkpoint holds."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from longhaul.training.model import Model, Weights, weights_of
from longhaul.training.settings import TrainSettings


@dataclass
class Standing:
    epoch: int = 0  # epochs finished
    step: int = 0  # steps finished in this epoch; its batches of validation follow on
    done: int = 0  # the same, over all epochs
    samples: int = 0
    seconds: float = 0.0
    waited_s: float = 0.0  # for batches to train on, over all epochs
    loss_sums: list[float] = field(default_factory=lambda: [0.0, 0.0])  # training, validation
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: Weights = field(default_factory=dict)
    rank_counts: list[int] = field(default_factory=list)  # each that has had a part in it
    continued_from: str | None = None  # the folder of the training that began it
    # When an epoch's parts began and when it ended, in Unix time: this epoch's, and all earlier.
    times: dict[str, float] = field(default_factory=dict)
    epoch_times: list[dict[str, float]] = field(default_factory=list)

    @property
    def val_losses(self) -> list[float]:
        return [row["val_loss"] for row in self.history if row["val_loss"] is not None]

    def note_time(self, event: str) -> None:
        self.times[event] = round(time.time(), 3)

    def finish_epoch(self, model: Model, val_samples: int) -> dict[str, Any]:
        self.note_time("end")
        self.epoch_times, self.times = [*self.epoch_times, self.times], {}
        self.epoch += 1
        val_loss = self.loss_sums[1] / val_samples if val_samples else None
        # With nothing to validate on, the last weights are the best.
        if val_loss is None or val_loss < min(self.val_losses, default=math.inf):
            self.best_epoch, self.best_weights = self.epoch, weights_of(model)
        self.history.append(
            {
                "epoch": self.epoch,
                "train_loss": self.loss_sums[0] / self.samples,
                "val_loss": val_loss,
                "samples": self.samples,
                "seconds": round(self.seconds, 4),
            }
        )
        self.step, self.samples, self.seconds, self.loss_sums = 0, 0, 0.0, [0.0, 0.0]
        return self.history[-1]

    def last_epoch(self, settings: TrainSettings) -> int:
        """Where a training with these settings ends, as far as the losses so far can tell."""
        return min([settings.epochs, *stalls(self.val_losses, settings.patience)])

    def lies_within(self, settings: TrainSettings) -> bool:
        """Whether a training with this length and patience would have come so far."""
        return (self.epoch, self.step) <= (self.last_epoch(settings), 0)


def stalls(val_losses: list[float], patience: int | None) -> list[int]:
    """The epochs that end a run of `patience` without a new lowest loss. Runs do not overlap."""
    found, lowest, waited = [], math.inf, 0
    for epoch, loss in enumerate(val_losses, 1):
        lowest, waited = (loss, 0) if loss < lowest else (lowest, waited + 1)
        if waited == patience:
            found.append(epoch)
            waited = 0
    return found
