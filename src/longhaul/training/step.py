"""One training or validation step, put together from the parts of a recipe.

The optimizers, schedules, clipping, weight average and metrics all meet here, so that the loop in
`loop.py` needs to know none of them.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from longhaul.errors import LonghaulError
from longhaul.loader.pytree import tree_map
from longhaul.training import buffers
from longhaul.training.convolutions import keep_small_inputs_in_float32
from longhaul.training.devices import autocast, precision_on
from longhaul.training.distributed import ProcessGroup
from longhaul.training.ema import WeightAverage
from longhaul.training.gradients import GradientBuffer
from longhaul.training.lr_scheduler import build_schedule
from longhaul.training.metrics import Metrics
from longhaul.training.micro_batches import MicroBatches, Piece
from longhaul.training.model import (
    LossInputs,
    Model,
    Position,
    Weights,
    running_statistics,
    weights_of,
)
from longhaul.training.optimizers import Optimizer, build_optimizers
from longhaul.training.seeding import reseed
from longhaul.training.settings import TrainSettings
from longhaul.training.train_state import TrainState

Batch = Mapping[str, torch.Tensor]
# In place of a micro-batch's number, when the generators are seeded for an optimizer.
OPTIMIZER_SEED = -1


@dataclass(frozen=True)
class _Objective:
    """One loss, and the optimizers that minimise it. A GAN has two."""

    index: int
    optimizers: Sequence[Optimizer]
    gradients: GradientBuffer


class TrainStep:
    """Each method that takes a batch takes this rank's share, and the whole batch's `samples`."""

    def __init__(
        self,
        name: str,
        model: Model,
        settings: TrainSettings,
        device: torch.device,
        ranks: ProcessGroup,
        train_samples: int,
    ) -> None:
        self.name, self.model, self.device = name, model.to(device), device
        self._label, self.settings, self.ranks = f"experiments.{name}", settings, ranks
        steps = math.ceil(settings.samples_per_epoch(train_samples) / settings.batch_size)
        if not steps:
            raise LonghaulError(
                f"{self._label}.train.drop_last leaves no batch of the {train_samples} training "
                "samples. Lower batch_size."
            )
        self._steps_per_epoch = steps
        if device.type == "cpu" and precision_on(device, settings.precision) == "bf16":
            keep_small_inputs_in_float32(model)
        self.micro_batches = MicroBatches(model, settings.micro_batch_size, ranks)
        self.micro_batches.check(min(settings.batch_size, train_samples), f"{self._label}.train")

        self._optimizers = build_optimizers(model, settings, f"{self._label}.train")
        self._schedules = [build_schedule(o.inner, settings, steps) for o in self._optimizers]
        self._ema = WeightAverage(model, settings.ema_decay) if settings.ema_decay else None
        self._metrics = Metrics(settings.metrics or {}, device, ranks)
        self._scaler = torch.GradScaler(device.type, enabled=settings.precision == "fp16")
        # The scaler starts when it first scales, and a rank may have no sample in its first step.
        self._scaler.scale(torch.zeros((), device=device))

        groups = [self._optimizers]
        if model.has_loss_per_optimizer:
            groups = [[each] for each in self._optimizers]
        new_buffer = partial(
            GradientBuffer,
            statistics=list(running_statistics(model).values()),
            device=device,
            # The default optimizer updates every parameter, as its stored runs did.
            tracks_use=bool(settings.optimizer),
        )
        self._objectives = [
            _Objective(index, group, new_buffer(_parameters_of(group)))
            for index, group in enumerate(groups)
        ]
        self._unsynced: buffers.UnsyncedState | None = None

    def train(self, batch: Batch, samples: int, state: TrainState) -> torch.Tensor:
        """Updates the weights, and returns the whole batch's loss."""
        if not self._unsynced and self.ranks.count > 1:
            self._unsynced = buffers.UnsyncedState(self.model, f"{self._label}.model")
        with ExitStack() as stack:
            rates = [stack.enter_context(each.applied(state)) for each in self._schedules]
            losses = [self._minimise(each, batch, samples, state) for each in self._objectives]
        state.learning_rates = [float(rate) for of_one in rates for rate in of_one]
        for schedule in self._schedules:
            schedule.after_update()
        if self._ema:
            self._ema.update(is_first=state.done == 0)
        if not (taken := [loss for loss in losses if loss is not None]):
            raise LonghaulError(
                f"{self._label}.model.step returned None for every optimizer. Return a loss."
            )
        self._scaler.update()
        return sum(taken[1:], taken[0])

    @torch.no_grad()
    def evaluate(self, batch: Batch, samples: int, state: TrainState) -> torch.Tensor:
        """Updates the metrics, and returns the whole batch's loss."""
        total = torch.zeros((), device=self.device)
        with self._evaluated_weights():
            for objective in self._objectives:
                for piece, loss in self._losses(objective.index, batch, samples, state):
                    if loss is not None and _reports_loss(piece):
                        total += loss
        self.ranks.sum(total)
        if self._metrics and (whole := self._metrics.take_recorded()):
            reseed(self.device, self.settings.seed, state.done, OPTIMIZER_SEED)
            self._metrics.update(whole)
        return total

    def finish_epoch(self, state: TrainState, val_samples: int) -> None:
        """Adds the epoch to the history, keeps its weights if they are the best, and steps on."""
        if self.ranks.count > 1:
            buffers.refuse_diverged_ranks(self.model, self.ranks, f"{self._label}.model")
        # A metric may draw on the GPU, and a resumed run may start just here.
        reseed(self.device, self.settings.seed, state.done, OPTIMIZER_SEED)
        scores = self._metrics.compute() if self._metrics and val_samples else {}
        row = state.finish_epoch(val_samples, {f"val_{n}": value for n, value in scores.items()})
        if (monitor := self.settings.monitor) and monitor not in row:
            raise LonghaulError(
                f"{self._label}.train.monitor is {monitor}, and the metrics are "
                f"{', '.join(f'val_{name}' for name in scores)}. Choose one of those."
            )
        if state.is_best(self.settings):
            state.best_epoch, state.best_weights = state.epoch, self.weights()
        for schedule in self._schedules:
            schedule.after_epoch(row)

    def weights(self) -> Weights:
        """A copy of the weights that are validated and published: the average, if one is kept."""
        with self._evaluated_weights():
            return weights_of(self.model)

    def check_buffers(self) -> None:
        """It waits for the GPU, so it is not part of every step."""
        if self._unsynced:
            self._unsynced.refuse_changes()

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.model.state_dict(),
            "buffers": buffers.non_persistent_buffers(self.model),
            "optimizers": [each.state_dict() for each in self._optimizers],
            "schedulers": [each.state_dict() for each in self._schedules],
            "scaler": self._scaler.state_dict(),
            "ema": self._ema and self._ema.state_dict(),
            "metrics": self._metrics.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.model.load_state_dict(state["weights"])
        buffers.set_buffers(self.model, state["buffers"], self.device)
        for schedule, stored in zip(self._schedules, state["schedulers"], strict=True):
            schedule.load_state_dict(stored)
        for optimizer, stored in zip(self._optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(stored)
        self._scaler.load_state_dict(state["scaler"])
        if self._ema:
            self._ema.load_state_dict(state["ema"])
        self._metrics.load_state_dict(state["metrics"])

    def _minimise(
        self, objective: _Objective, batch: Batch, samples: int, state: TrainState
    ) -> torch.Tensor | None:
        """One update by the objective's optimizers. Returns None if the model skips it."""
        losses = []

        def closure() -> torch.Tensor:
            if self._backward(objective, batch, samples, state):
                losses.append(objective.gradients.loss.clone())
                self._clip(objective)
            return objective.gradients.loss.clone()

        if not objective.optimizers[0].needs_closure:
            closure()
            if not losses:
                return None
        for optimizer in objective.optimizers:
            if optimizer.reference:  # If it draws random numbers, all ranks must draw the same.
                reseed(self.device, self.settings.seed, state.done, OPTIMIZER_SEED)
            optimizer.step(self._scaler, closure)
        return losses[0] if losses else None

    def _backward(
        self, objective: _Objective, batch: Batch, samples: int, state: TrainState
    ) -> bool:
        """Computes the whole batch's gradients. Returns whether there was a loss."""
        gradients, has_loss = objective.gradients, False
        gradients.zero(is_one_pass=self.ranks.count == self.micro_batches.count(samples) == 1)
        inputs = gradients.parameters if self._objectives[1:] else None
        for piece, loss in self._losses(objective.index, batch, samples, state):
            if loss is not None:
                has_loss = True
                self._scaler.scale(loss).backward(inputs=inputs)  # type: ignore[no-untyped-call]
                if _reports_loss(piece):
                    gradients.loss += loss.detach()
            gradients.collect_statistics((piece.rows.stop - piece.rows.start) / samples)
        if not gradients.is_attached:
            raise LonghaulError(
                f"{self._label}.model clears or replaces its gradients in a step, which longhaul "
                "accumulates. Remove its zero_grad() and backward(), and return the loss."
            )
        gradients.all_reduce(self.ranks)
        if self.model.has_loss_per_optimizer and not self.ranks.any(has_loss):
            return False
        if all(each.grad is None for each in gradients.parameters):
            raise LonghaulError(
                f"{self._label}: the loss for train.optimizer[{objective.index}] depends on none "
                "of its parameters. Check the optimizers' order, their match, and any detach()."
            )
        return True

    def _losses(
        self, index: int, batch: Batch, samples: int, state: TrainState
    ) -> Iterator[tuple[Piece, torch.Tensor | None]]:
        """Each forward pass's loss, weighted by its micro-batch's share of the samples."""
        model, first = self.model, self.micro_batches.share(samples).start
        step = state.epoch * self._steps_per_epoch + min(state.step, self._steps_per_epoch)
        model.position = Position(state.epoch, step, index)
        is_recorded = bool(self._metrics) and not model.training and not index
        for piece in self.micro_batches.pieces(samples):
            rows = slice(piece.rows.start - first, piece.rows.stop - first)
            hook = partial(self._on_loss_inputs, piece, samples, is_recorded)
            model.loss_inputs_hook = hook if is_recorded or piece.is_shared else None
            reseed(
                self.device, self.settings.seed, state.done, piece.number, *[index] * bool(index)
            )
            with autocast(self.device, self.settings.precision):
                loss = model.loss({name: values[rows] for name, values in batch.items()})
            weight = (piece.micro_batch.stop - piece.micro_batch.start) / samples
            yield piece, None if loss is None else loss.float() * weight

    def _on_loss_inputs(
        self, piece: Piece, samples: int, is_recorded: bool, inputs: LossInputs
    ) -> LossInputs:
        if is_recorded:
            self._metrics.record(inputs)
        if piece.is_shared:
            inputs = tree_map(
                lambda own: self.micro_batches.all_gather(own, piece, samples), inputs
            )
        return inputs

    def _clip(self, objective: _Objective) -> None:
        settings, parameters = self.settings, objective.gradients.parameters
        if settings.clip_grad_value or settings.clip_grad_norm:
            for optimizer in objective.optimizers:
                self._scaler.unscale_(optimizer.inner)
        if limit := settings.clip_grad_value:
            for gradient in (p.grad for p in parameters if p.grad is not None):
                real = torch.view_as_real(gradient) if gradient.is_complex() else gradient
                real.clamp_(-limit, limit)
        if settings.clip_grad_norm:
            torch.nn.utils.clip_grad_norm_(parameters, settings.clip_grad_norm)

    @contextmanager
    def _evaluated_weights(self) -> Iterator[None]:
        with ExitStack() as stack:
            for optimizer in self._optimizers:
                stack.enter_context(optimizer.in_eval_mode())
            if self._ema:
                stack.enter_context(self._ema.swapped_in())
            yield


def _parameters_of(optimizers: Sequence[Optimizer]) -> list[torch.Tensor]:
    return [parameter for optimizer in optimizers for parameter in optimizer.parameters]


def _reports_loss(piece: Piece) -> bool:
    """Ranks that share a micro-batch all compute its loss, and only the first of them counts it."""
    return bool(piece.rows.start == piece.micro_batch.start)
