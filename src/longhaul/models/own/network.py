"""The user's module, dressed as the trainer asks."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from longhaul.errors import LonghaulError
from longhaul.models.own.losses import Tensors, UsersLoss, built_in_loss, described, named_outputs
from longhaul.models.own.settings import OwnModel
from longhaul.own import running
from longhaul.own.seeding import with_draws
from longhaul.training.model import Model, running_statistics

SEPARABLE_WITHIN = 1e-5


def build(settings: OwnModel, shapes: Mapping[str, tuple[int, ...]]) -> "OwnNetwork":
    module = running.build(settings, shapes=dict(shapes))
    if not isinstance(module, nn.Module):
        raise LonghaulError(
            f"{settings.name} gave {described(module)}. Name a subclass of torch.nn.Module, or a "
            "function that returns one."
        )
    return OwnNetwork(settings, module, shapes)


class OwnNetwork(Model):
    """Its weights go by the names that they have in the user's module."""

    def __init__(
        self, settings: OwnModel, module: nn.Module, shapes: Mapping[str, tuple[int, ...]]
    ) -> None:
        super().__init__()
        self.settings, self.module, self.shapes = settings, module, shapes
        self.inputs, self.targets = (settings.chosen(key, shapes) for key in ("input", "target"))
        self.fields = tuple(dict.fromkeys((*self.inputs, *self.targets)))
        loss = settings.loss
        self._loss = loss if isinstance(loss, str) else UsersLoss(loss, self.targets)
        running.require_arguments(settings, module, self.inputs)

    def forward(self, *inputs: torch.Tensor) -> Any:
        tensors = [t.to(torch.complex64 if t.is_complex() else torch.float32) for t in inputs]

        def given() -> str:
            return f"It was given {described(dict(zip(self.inputs, tensors, strict=True)))}."

        with running.faults_of(self.settings.name, given):
            return self.module(*tensors)

    def loss(self, batch: Tensors) -> torch.Tensor:
        targets = self.targets_in(batch)
        return self.loss_of(self(*(batch[name] for name in self.inputs)), targets)

    def targets_in(self, batch: Tensors) -> dict[str, torch.Tensor]:
        """Copies, where a module could change them as its inputs."""
        return {name: _as_target(batch[name], copy=name in self.inputs) for name in self.targets}

    def loss_of(self, output: Any, targets: Tensors) -> torch.Tensor:
        if isinstance(self._loss, UsersLoss):
            return self._loss(output, *targets.values())
        name = self.settings.name
        return built_in_loss(self._loss, name, named_outputs(output, name), targets)

    def outputs_of(self, output: Any, samples: int) -> dict[str, torch.Tensor]:
        """Those with a row for each sample. Any other serves only the loss."""
        outputs = named_outputs(output, self.settings.name)
        kept = {name: each for name, each in outputs.items() if each.shape[:1] == (samples,)}
        if not kept:
            raise LonghaulError(
                f"{self.settings.name} returned {described(output)} for {samples} samples. Keep "
                "the samples on the first axis."
            )
        return kept

    def try_on(self, batch: Tensors, ranks: int) -> None:
        """Meet its faults before the first step, size its lazy layers, and find `separable`."""
        samples = len(batch[self.fields[0]])
        with torch.no_grad():
            self.outputs_of(self.eval()(*(batch[n].clone() for n in self.inputs)), samples)
        self._check_weights()
        before = {name: buffer.clone() for name, buffer in self.module.named_buffers()}
        if ranks > 1:
            self.separable = self.train()._is_separable(batch, samples)
        buffers = dict(self.module.named_buffers())
        changed = {n for n, was in before.items() if not _are_same(buffers[n], was)}
        for name in changed:
            buffers[name].resize_as_(before[name]).copy_(before[name])
        self.separable &= not changed
        if unshared := changed - running_statistics(self).keys():
            raise LonghaulError(
                f"{self.settings.name} changes its buffer {min(unshared)} as it trains, which each "
                "rank would do for itself, so the result would depend on the ranks and on any "
                "stop. Train it on one rank."
            )

    def named_modules(self, *arguments: Any, **options: Any) -> Iterator[tuple[str, nn.Module]]:
        yield from self.module.named_modules(*arguments, **options)

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return self.module.state_dict(*arguments, **options)

    def load_state_dict(self, *arguments: Any, **options: Any) -> Any:
        with running.faults_of(self.settings.name, lambda: "It was given the trained weights."):
            return self.module.load_state_dict(*arguments, **options)

    @torch.no_grad()
    def _is_separable(self, batch: Tensors, samples: int) -> bool:
        """Whether it draws no random number, and a batch's loss is the mean of its samples'."""
        if samples < 2 or any(isinstance(layer, _BatchNorm) for layer in self.modules()):
            return False

        def loss(rows: slice) -> float:
            return float(self.loss({name: t[rows].clone() for name, t in batch.items()}))

        device = batch[self.fields[0]].device
        on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
        whole, has_drawn = with_draws(lambda: loss(slice(None)))
        if has_drawn or (on_gpu is not None and not on_gpu.equal(torch.cuda.get_rng_state(device))):
            return False
        try:
            mean = sum(loss(slice(row, row + 1)) for row in range(samples)) / samples
        except LonghaulError:  # It may need several.
            return False
        return math.isclose(whole, mean, rel_tol=SEPARABLE_WITHIN)

    def _check_weights(self) -> None:
        model = self.settings.name
        trained = {name: p for name, p in self.named_parameters() if p.requires_grad}
        if not trained:
            raise LonghaulError(
                f"{model} has no weights to train. Keep its layers as attributes, and lists of "
                "them as nn.ModuleList."
            )
        for name, values in trained.items():
            if values.dtype != torch.float32:
                cure = (
                    "Keep it as pairs of reals, and use torch.view_as_complex"
                    if values.is_complex()
                    else "Leave it so, and set train.precision for another"
                )
                raise LonghaulError(
                    f"{model} has the weight {name} of {values.dtype}, and weights are trained in "
                    f"float32. {cure}."
                )
        for name, values in self.state_dict().items():
            if not isinstance(values, torch.Tensor):
                raise LonghaulError(
                    f"{model} has {name} in its state_dict, which is no tensor. Make it a buffer."
                )


def _as_target(values: torch.Tensor, *, copy: bool) -> torch.Tensor:
    real = torch.float32 if values.is_floating_point() else torch.int64
    return values.to(torch.complex64 if values.is_complex() else real, copy=copy)


def _are_same(values: torch.Tensor, was: torch.Tensor) -> bool:
    return values.shape == was.shape and bool(((values == was) | (was != was)).all())
