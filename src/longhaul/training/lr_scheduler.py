"""Learning rate schedules: the built-in ones, torch's schedulers, and warm-up on top of either."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from longhaul.errors import LonghaulError
from longhaul.training.optimizer_settings import SchedulerSettings
from longhaul.training.settings import VAL_LOSS, TrainSettings
from longhaul.training.tensors import plain_state
from longhaul.training.train_state import TrainState, plateaus
from longhaul.usercode import running

CYCLIC_FLOOR = 0.1
ONE_CYCLE_START = 0.04
ONE_CYCLE_RISE = 0.15


class Schedule:
    """A built-in schedule. It follows from the step and the history, so it has no state to save."""

    def __init__(self, optimizer: Any, settings: TrainSettings, steps_per_epoch: int) -> None:
        self._optimizer, self._settings, self._steps = optimizer, settings, steps_per_epoch
        self._base_rates = self._group_rates()
        self._warmup_steps = settings.warmup_steps or (settings.warmup_epochs or 0) * self._steps
        self._plateau = (-1, 1.0)  # An epoch, and its factor.

    @contextmanager
    def applied(self, state: TrainState) -> Iterator[list[float]]:
        """Sets each parameter group's learning rate for one update, and yields the rates."""
        scheduled, update = self._rates(state), state.epoch * self._steps + state.step
        ramp = min(1.0, (update + 1) / self._warmup_steps) if self._warmup_steps else 1.0
        self._set_group_rates(rates := [ramp * rate for rate in scheduled])
        yield rates
        # Many of torch's schedulers compute the next rate from the group's current one.
        self._set_group_rates(scheduled)

    def after_update(self) -> None:
        pass

    def after_epoch(self, row: dict[str, Any]) -> None:
        """`row` is the epoch's row of the history."""

    def state_dict(self) -> Any:
        return None

    def load_state_dict(self, state: Any) -> None:
        pass

    def _rates(self, state: TrainState) -> list[float]:
        settings, epochs_done = self._settings, state.epoch + state.step / self._steps
        if self._plateau[0] != state.epoch:
            self._plateau = (state.epoch, plateau_factor(settings, state.scores(settings)))
        warmup_epochs = self._warmup_steps / self._steps
        return [
            max(
                self._plateau[1] * learning_rate(settings, epochs_done, base, warmup_epochs),
                min(settings.min_lr or 0.0, base),
            )
            for base in self._base_rates
        ]

    def _group_rates(self) -> list[float]:
        return [group["lr"] for group in self._optimizer.param_groups]

    def _set_group_rates(self, rates: list[float]) -> None:
        for group, rate in zip(self._optimizer.param_groups, rates, strict=True):
            group["lr"] = rate


class TorchSchedule(Schedule):
    """One of torch's schedulers, or a user's with the same interface."""

    def __init__(
        self, optimizer: Any, settings: TrainSettings, steps_per_epoch: int, spec: SchedulerSettings
    ) -> None:
        super().__init__(optimizer, settings, steps_per_epoch)
        offered: dict[str, Any] = {}
        if "steps_per_epoch" not in spec.params:
            per_epoch = steps_per_epoch if spec.steps_every_update else 1
            offered["total_steps"] = settings.epochs * per_epoch
        if spec.torch_name:
            offered |= {"max_lr": self._base_rates}
        if spec.torch_name == "ReduceLROnPlateau":
            offered["mode"] = settings.mode or "min"
        self._spec, self._scheduler = spec, running.build(spec, optimizer, **offered)
        if not all(hasattr(self._scheduler, name) for name in ("step", "state_dict")):
            raise LonghaulError(
                f"{spec.name} gave something {running.kind_of(self._scheduler)}. Name a learning "
                "rate scheduler, or a function that takes the optimizer and returns one."
            )
        self._follows_metric = isinstance(self._scheduler, ReduceLROnPlateau)

    def after_update(self) -> None:
        if self._spec.steps_every_update and not self._follows_metric:
            self._step()

    def after_epoch(self, row: dict[str, Any]) -> None:
        if self._follows_metric:
            value = row[self._settings.monitor or VAL_LOSS]
            self._step(math.nan if value is None else value)
        elif not self._spec.steps_every_update:
            self._step()

    def state_dict(self) -> Any:
        with running.user_errors(self._spec.name):
            return plain_state(self._scheduler.state_dict(), self._spec.name)

    def load_state_dict(self, state: Any) -> None:
        with running.user_errors(self._spec.name):
            self._scheduler.load_state_dict(state)

    def _rates(self, state: TrainState) -> list[float]:
        return self._group_rates()

    def _step(self, *metric: float) -> None:
        with running.user_errors(self._spec.name), warnings.catch_warnings():
            # After a resume, torch cannot know that the optimizer has already stepped.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            self._scheduler.step(*metric)


def build_schedule(optimizer: Any, settings: TrainSettings, steps_per_epoch: int) -> Schedule:
    if isinstance(settings.schedule, str):
        return Schedule(optimizer, settings, steps_per_epoch)
    return TorchSchedule(optimizer, settings, steps_per_epoch, settings.schedule)


def learning_rate(
    settings: TrainSettings, epochs_done: float, peak: float, warmup_epochs: float = 0
) -> float:
    """A built-in schedule's rate after `epochs_done` epochs, which may be a fraction."""
    if settings.schedule == "cyclic":
        # Smith's triangular2: each triangle is half as tall as the one before.
        cycle, phase = divmod(epochs_done / settings.half_cycle_epochs, 2)
        height = (1 - abs(phase - 1)) * 0.5 ** int(cycle)
        return peak * (CYCLIC_FLOOR + (1 - CYCLIC_FLOOR) * height)
    if settings.schedule == "one_cycle":
        share = epochs_done / settings.epochs
        if share < ONE_CYCLE_RISE:
            return peak * (ONE_CYCLE_START + (1 - ONE_CYCLE_START) * share / ONE_CYCLE_RISE)
        fallen = (share - ONE_CYCLE_RISE) / (1 - ONE_CYCLE_RISE)
        return peak * (1 + math.cos(math.pi * fallen)) / 2
    if settings.schedule == "cosine" and epochs_done > warmup_epochs:
        fallen = (epochs_done - warmup_epochs) / (settings.epochs - warmup_epochs)
        floor = min(settings.min_lr or 0.0, peak)
        return floor + (peak - floor) * (1 + math.cos(math.pi * fallen)) / 2
    if settings.schedule == "step":
        return peak * settings.decay_factor ** int(epochs_done // settings.decay_epochs)
    if settings.schedule == "milestones":
        passed = sum(epochs_done >= epoch for epoch in settings.milestones or ())
        return peak * settings.decay_factor**passed
    return peak


def plateau_factor(settings: TrainSettings, scores: list[float]) -> float:
    """What `plateau` multiplies the rate by, after epochs with these scores. Lower is better."""
    cuts = len(plateaus(scores, settings.decay_epochs)) if settings.schedule == "plateau" else 0
    return settings.decay_factor**cuts
