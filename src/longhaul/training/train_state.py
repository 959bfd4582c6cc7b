"""How far a training has come, and when it stops. A checkpoint stores these fields by name."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from longhaul.training.model import Weights
from longhaul.training.settings import VAL_LOSS, TrainSettings


@dataclass
class TrainState:
    epoch: int = 0  # epochs finished
    step: int = 0  # steps finished in this epoch: its training batches, then its validation batches
    done: int = 0  # the same, over all epochs
    samples: int = 0  # trained on in this epoch
    seconds: float = 0.0  # of this epoch's training steps
    waited_s: float = 0.0  # for batches to train on, over all epochs
    elapsed_s: float = 0.0  # wall-clock time in the loop, over all allocations
    loss_sums: list[float] = field(default_factory=lambda: [0.0, 0.0])  # training, validation
    learning_rates: list[float] = field(default_factory=list)  # of the last step, by group
    history: list[dict[str, Any]] = field(default_factory=list)
    best_epoch: int = 0
    best_weights: Weights = field(default_factory=dict)
    rank_counts: list[int] = field(default_factory=list)  # every world size that has taken part
    continued_from: str | None = None  # the folder of the shorter run that this one continues
    # Unix times at which training and validation began, and the epoch ended.
    times: dict[str, float] = field(default_factory=dict)  # of this epoch
    epoch_times: list[dict[str, float]] = field(default_factory=list)  # of all earlier ones

    def note_time(self, event: str) -> None:
        self.times[event] = round(time.time(), 3)

    def finish_epoch(self, val_samples: int, metrics: Mapping[str, Any]) -> dict[str, Any]:
        """Adds the epoch's row to the history, and returns it."""
        self.note_time("end")
        self.times["elapsed_s"] = round(self.elapsed_s, 3)
        self.epoch_times, self.times = [*self.epoch_times, self.times], {}
        self.epoch += 1
        self.history.append(
            {
                "epoch": self.epoch,
                "train_loss": self.loss_sums[0] / self.samples,
                VAL_LOSS: self.loss_sums[1] / val_samples if val_samples else None,
                "samples": self.samples,
                "seconds": round(self.seconds, 4),
                **{f"lr_{n}" if n else "lr": rate for n, rate in enumerate(self.learning_rates)},
                **metrics,
            }
        )
        self.step, self.samples, self.seconds, self.loss_sums = 0, 0, 0.0, [0.0, 0.0]
        return self.history[-1]

    def scores(self, settings: TrainSettings) -> list[float]:
        """The monitored value of each validated epoch, signed so that lower is better."""
        validated = (row for row in self.history if row[VAL_LOSS] is not None)
        values = (row.get(settings.monitor or VAL_LOSS) for row in validated)
        return [math.inf if value is None else _signed(value, settings) for value in values]

    def is_best(self, settings: TrainSettings) -> bool:
        """Whether the last epoch is the best so far. Without validation, it always is."""
        scores = self.scores(settings)
        return len(scores) < 2 or scores[-1] < min(scores[:-1])

    def target_epoch(self, settings: TrainSettings) -> int | None:
        """The first epoch whose monitored value reached `target`."""
        if settings.target is None:
            return None
        goal = _signed(settings.target, settings)
        return next((n for n, score in enumerate(self.scores(settings), 1) if score <= goal), None)

    def last_epoch(self, settings: TrainSettings) -> int:
        """The epoch at which these settings stop the run, as far as the history can tell."""
        early = plateaus(self.scores(settings), settings.patience) if settings.patience else []
        return min(settings.epochs, self.target_epoch(settings) or settings.epochs, *early)

    def lies_within(self, settings: TrainSettings) -> bool:
        """Whether a run with these stop conditions would have come this far."""
        return (self.epoch, self.step) <= (self.last_epoch(settings), 0)


def plateaus(scores: list[float], patience: int) -> list[int]:
    """The epochs that end `patience` epochs in a row without a new best. The count restarts."""
    found, lowest, waited = [], math.inf, 0
    for epoch, score in enumerate(scores, 1):
        lowest, waited = (score, 0) if score < lowest else (lowest, waited + 1)
        if waited == patience:
            found.append(epoch)
            waited = 0
    return found


def _signed(value: float, settings: TrainSettings) -> float:
    return -value if settings.mode == "max" else value
