"""Adapts a user's `nn.Module` to the trainer's `Model` interface."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import torch
from torch import nn

from longhaul.errors import LonghaulError
from longhaul.loader.transforms import Transform
from longhaul.models.custom import lightning
from longhaul.models.custom.collate import Collator
from longhaul.models.custom.losses import (
    Tensors,
    UsersLoss,
    built_in_loss,
    check_target,
    checked_loss,
    described,
    highest_target,
    named_outputs,
    paired,
    refuse_trainable_weights,
)
from longhaul.models.custom.settings import CustomModelSettings
from longhaul.models.custom.trial import is_repeatable, is_samplewise, watching_draws
from longhaul.shards import Dataset, Ragged
from longhaul.training.model import Model
from longhaul.training.settings import TrainSettings
from longhaul.usercode import running
from longhaul.usercode.seeding import seeded

TRIAL_SAMPLES = 4
# The keyword arguments that a user's step may take: the fields of `Position`.
STEP_KEYWORDS = ("epoch", "step", "optimizer_idx")


def build(settings: CustomModelSettings, shapes: Mapping[str, tuple[int, ...]]) -> "CustomModel":
    module = running.build(settings, shapes=dict(shapes))
    if not isinstance(module, nn.Module):
        raise LonghaulError(
            f"{settings.name} gave {described(module)}. Name a subclass of torch.nn.Module, or a "
            "function that returns one."
        )
    return CustomModel(settings, module, shapes)


class CustomModel(Model):
    """Its parameters and buffers have the same names as in the user's module."""

    def __init__(
        self,
        settings: CustomModelSettings,
        module: nn.Module,
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        super().__init__()
        self.settings, self.module, self.shapes = settings, module, shapes
        self.inputs, self.targets = (settings.chosen(key, shapes) for key in ("input", "target"))
        self.collator = Collator(settings, (*self.inputs, *self.targets), shapes)
        self.fields = self.collator.fields
        loss = settings.loss
        self._loss = loss if isinstance(loss, str) else UsersLoss(loss, self.targets)
        # By target, the highest value that the loader lets through. `set_up` finds them.
        self._highest: dict[str, int] = {}
        running.require_arguments(settings, module, self.inputs)

    def forward(self, *inputs: torch.Tensor) -> Any:
        tensors = list(map(self._as_input, self.inputs, inputs))

        def given() -> str:
            return f"It was given {described(dict(zip(self.inputs, tensors, strict=True)))}."

        with running.user_errors(self.settings.name, given):
            return self.module(*tensors)

    def transforms(self, training: bool) -> Sequence[Transform]:
        return [self.collator.check, self._check_targets]

    def loss(self, batch: Tensors) -> torch.Tensor | None:
        return self._loss_of_collated(self.collator(batch))

    def _loss_of_collated(self, batch: Tensors) -> torch.Tensor | None:
        if self.settings.step:
            return self._loss_by_step(batch, self.settings.step.reference)
        targets, inputs = self.targets_in(batch), [batch[name] for name in self.inputs]
        output = self._forward_without_draws(inputs) if self.samplewise else self(*inputs)
        output, *values = self.loss_inputs(output, *targets.values())
        return self.loss_of(output, dict(zip(targets, values, strict=True)))

    def test_loss(self, output: Any, targets: Tensors, batch: Tensors) -> torch.Tensor | None:
        """None where there is nothing to compare with, or it depends on the training's position."""
        if not self.settings.step:
            return self.loss_of(output, targets) if targets else None
        if self._step_keywords or not batch.keys() >= {*self.targets}:
            return None
        return self._loss_by_step(batch, self.settings.step.reference)

    def targets_in(self, batch: Tensors) -> dict[str, torch.Tensor]:
        """A target that is also an input is copied, since the module may change it in place."""
        return {name: _as_target(batch[name], copy=name in self.inputs) for name in self.targets}

    def loss_of(self, output: Any, targets: Tensors) -> torch.Tensor:
        if isinstance(self._loss, UsersLoss):
            return self._loss(output, *targets.values())
        name = self.settings.name
        return built_in_loss(self._loss, name, named_outputs(output, name), targets, self._highest)

    def outputs_of(
        self, output: Any, samples: int, rows: Collection[int] = ()
    ) -> dict[str, torch.Tensor]:
        """The outputs with a row for each sample, or one of those numbers of `rows`, as of nodes.

        Any other is only for the loss.
        """
        outputs = named_outputs(output, self.settings.name)
        kept = {
            name: each
            for name, each in outputs.items()
            if each.ndim and len(each) in (samples, *rows)
        }
        if not kept:
            raise LonghaulError(
                f"{self.settings.name} returned {described(output)} for {samples} samples. Keep "
                "the samples on the first axis."
            )
        return kept

    @property
    def input_fields(self) -> tuple[str, ...]:
        return self.inputs

    def predict_batch(
        self, *inputs: torch.Tensor, valid: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        return tuple(self.outputs_of(self(*inputs), len(inputs[0])).values())

    def unwrapped(self) -> nn.Module:
        return self.module

    def set_up(
        self, train: Dataset, settings: TrainSettings, device: torch.device, ranks: int
    ) -> None:
        """Tries the module, to size its lazy layers and report its errors early."""
        lightning.refuse_unused_hooks(
            self.settings.name,
            lightning.methods_of(self.module),
            has_step=bool(self.settings.step),
            has_optimizer=bool(settings.optimizer),
        )

        def batch_at(rows: slice) -> Tensors:
            return self.collator.tensors(train.read(rows, self.fields), device)

        def inputs_at(rows: slice) -> list[torch.Tensor]:
            batch = batch_at(rows)
            return [batch[name] for name in self.inputs]

        size = min(settings.micro_batch_size or settings.batch_size, len(train))
        samples = min(TRIAL_SAMPLES, size)
        sizes = self.collator.sizes(train.read(slice(samples), list(self.collator.axes)))
        with torch.no_grad():
            output = self.to(device).eval()(*inputs_at(slice(samples)))
        self.outputs_of(output, samples, [each.sum() for each in sizes.values()])
        self._check_weights()
        self._highest = self._highest_targets(output, train)
        if ranks > 1 and any(isinstance(each, nn.SyncBatchNorm) for each in self.modules()):
            raise LonghaulError(
                f"{self.settings.name} has a SyncBatchNorm, whose statistics would depend on the "
                "number of ranks. Use BatchNorm, and train.micro_batch_size for its group."
            )
        if not is_repeatable(
            self, lambda: self._loss_of_collated(batch_at(slice(samples))), device
        ):
            raise LonghaulError(
                f"{self.settings.name} had two different losses for the same samples, weights and "
                "seed, so a resumed run would differ. In it and in its loss or step, keep counters "
                "and running values in the model's buffers (register_buffer), and draw random "
                "numbers from the global generators."
            )
        if step := self.settings.step:
            self.has_loss_per_optimizer = "optimizer_idx" in self._step_keywords
            if self.has_loss_per_optimizer and len(settings.optimizer or ()) < 2:
                raise LonghaulError(
                    f"{step.reference} takes optimizer_idx, and there is only one optimizer. List "
                    "one for each loss under train.optimizer, each with its match."
                )
        # With a micro-batch for each rank, the cut is the same as on one, and needs no trial.
        # Ragged samples always need that, since ranks exchange outputs by sample.
        elif not sizes and math.ceil(min(settings.batch_size, len(train)) / size) < ranks:
            stride = len(train) // samples
            spread = inputs_at(slice(0, samples * stride, stride))
            self.samplewise = is_samplewise(self, spread, self.settings.name)
            # No trial can show that a user's loss is a plain mean: a rare class may be weighted.
            self.separable = self.samplewise and isinstance(self._loss, str)

    def to(self, *arguments: Any, **options: Any) -> Self:
        """Through the module's own `to`, by which a LightningModule learns its `device`."""
        self.module.to(*arguments, **options)
        return self

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        yield from self.module.named_modules(*arguments, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.module.state_dict(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        with running.user_errors(self.settings.name, lambda: "It was given the trained weights."):
            return self.module.load_state_dict(*arguments, **options)

    def _highest_targets(self, output: Any, train: Dataset) -> dict[str, int]:
        if self.settings.step or not isinstance(self._loss, str):
            return {}
        outputs = named_outputs(output, self.settings.name)
        kinds = "biuf" if self._loss == "bce" else "biu"  # The loss itself refuses others.
        limits = {
            target: highest_target(self._loss, outputs[name])
            for target, name in paired(outputs, self.targets).items()
            # Node indices are shifted after loading.
            if target in self.fields and target not in self.collator.nodes
            if train.fields[target].dtype.kind in kinds
        }
        return {target: highest for target, highest in limits.items() if highest is not None}

    def _check_targets(self, batch: Mapping[str, Any], _: object) -> dict[str, Any]:
        """A loader transform, since the loss would have to wait for the GPU to look."""
        for name, highest in self._highest.items():
            values = batch[name].values if isinstance(batch[name], Ragged) else batch[name]
            check_target(str(self._loss), self.settings.name, name, values, highest)
        return dict(batch)

    def _as_input(self, name: str, values: torch.Tensor) -> torch.Tensor:
        if self.collator.keeps_integers(name):
            return values if values.dtype == torch.bool else _as_target(values, copy=False)
        return values.to(torch.complex64 if values.is_complex() else torch.float32)

    def _forward_without_draws(self, inputs: list[torch.Tensor]) -> Any:
        """The trial may have missed a module that draws random numbers only now and then."""
        output, has_drawn = watching_draws(lambda: self(*inputs), inputs[0].device)
        if has_drawn:
            raise LonghaulError(
                f"{self.settings.name} has begun to draw random numbers, so its result would "
                "depend on how the ranks cut a batch. Set train.micro_batch_size, so that each "
                "rank gets a micro-batch."
            )
        return output

    @cached_property
    def _step(self) -> Callable[..., Any]:
        """Imported on first use, so that a trained model can be loaded without it."""
        spec = self.settings.step
        assert spec
        step = seeded(lambda: running.function(spec, ("model", "batch"), *STEP_KEYWORDS), 0)
        refuse_trainable_weights(step, spec.reference)
        return step

    @cached_property
    def _step_keywords(self) -> list[str]:
        given = self.settings.step.params if self.settings.step else {}
        return [n for n in STEP_KEYWORDS if running.takes(self._step, n) and n not in given]

    def _loss_by_step(self, batch: Tensors, reference: str) -> torch.Tensor | None:
        if self.loss_inputs_hook:
            output = self(*(batch[name].clone() for name in self.inputs))
            self.loss_inputs(output, *self.targets_in(batch).values())
        # Copies, since the step may change them, and is called once for each optimizer.
        given = self.targets_in(batch) | {n: self._as_input(n, batch[n]) for n in self.inputs}
        given = {name: values.clone() for name, values in given.items()}
        keywords = {name: getattr(self.position, name) for name in self._step_keywords}
        if isinstance(self._step, nn.Module):
            self._step.to(given[self.inputs[0]].device)
        # Also in validation, for a loss that differentiates the output by the inputs.
        with (
            torch.enable_grad(),
            running.user_errors(reference, lambda: f"It was given {described(given)}."),
        ):
            loss = self._step(self.module, given, **keywords)
        loss = loss.get("loss", loss) if isinstance(loss, Mapping) else loss
        if loss is None and "optimizer_idx" in keywords:
            return None
        loss = checked_loss(loss, reference, needs_grad=self.training)
        return loss if self.training else loss.detach()

    def _check_weights(self) -> None:
        model = self.settings.name
        trained = {name: p for name, p in self.named_parameters() if p.requires_grad}
        if not trained:
            raise LonghaulError(
                f"{model} has no weights to train. Keep its layers as attributes, and lists of "
                "them as nn.ModuleList."
            )
        for name, values in trained.items():
            if nn.parameter.is_lazy(values):
                raise LonghaulError(
                    f"{model} has the lazy weight {name}, which its forward does not use. Give "
                    "that layer its input size."
                )
            if values.dtype not in (torch.float32, torch.complex64):
                raise LonghaulError(
                    f"{model} has the weight {name} of {values.dtype}, and weights are trained in "
                    "float32 or complex64. Use one of those, and set train.precision for less."
                )
        for name, values in self.state_dict().items():
            if not isinstance(values, torch.Tensor):
                raise LonghaulError(
                    f"{model} has {name} in its state_dict, which is no tensor. Make it a buffer."
                )


def _as_target(values: torch.Tensor, *, copy: bool) -> torch.Tensor:
    real = torch.float32 if values.is_floating_point() else torch.int64
    return values.to(torch.complex64 if values.is_complex() else real, copy=copy)
