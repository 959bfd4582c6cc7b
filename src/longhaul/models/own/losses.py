"""The losses for a model of the user's, and a loss of the user's for any model."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from longhaul.errors import LonghaulError
from longhaul.own import running
from longhaul.own.seeding import seeded
from longhaul.own.settings import Named
from longhaul.own.values import in_words

Tensors = Mapping[str, torch.Tensor]


class UsersLoss:
    """It is imported only when it is first called, so a trained model can do without it."""

    def __init__(self, own: Named, targets: tuple[str, ...]) -> None:
        self._own, self._targets = own, targets

    def __call__(self, output: Any, *targets: torch.Tensor) -> torch.Tensor:
        function, name = self._function, self._own.reference
        if isinstance(function, torch.nn.Module):
            function.to(targets[0].device)

        def given() -> str:
            fields = dict(zip(self._targets, targets, strict=True))
            return f"It was given an output of {described(output)}, and {described(fields)}."

        with running.faults_of(name, given):
            loss = function(output, *targets)
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
            raise LonghaulError(
                f"{name} returned {described(loss)}. Return one real number as a tensor: the mean "
                "over the batch."
            )
        if not loss.requires_grad and any(t.requires_grad for t in _tensors_in(output)):
            raise LonghaulError(
                f"{name} returned a loss that has no gradient. Compute it from the output with "
                "torch, and without detach(), item() or NumPy."
            )
        return loss.reshape(())

    @cached_property
    def _function(self) -> Callable[..., Any]:
        # Or what it draws as it starts would shift the numbers of an attempt's first step.
        function: Callable[..., Any] = seeded(
            lambda: running.function(self._own, ("output", *self._targets)), 0
        )
        weights = function.eval().parameters() if isinstance(function, torch.nn.Module) else ()
        if any(each.requires_grad for each in weights):
            raise LonghaulError(
                f"{self._own.reference} has weights, and only a model's are trained and saved. "
                "Move them there, or fix them with requires_grad_(False)."
            )
        return function


def described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return in_words(value)
    if isinstance(value, Mapping):
        return " and ".join(f"{name} of {described(item)}" for name, item in value.items())
    if isinstance(value, tuple | list):
        return f"({', '.join(map(described, value))})"
    return "None" if value is None else f"something {running.kind_of(value)}"


def _tensors_in(value: Any) -> list[torch.Tensor]:
    items = value.values() if isinstance(value, Mapping) else value
    if isinstance(value, Mapping | tuple | list):
        return [tensor for item in items for tensor in _tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def named_outputs(output: Any, model: str) -> dict[str, torch.Tensor]:
    if isinstance(output, tuple | list):
        names = getattr(output, "_fields", None) or [f"output_{n}" for n in range(len(output))]
        output = dict(zip(names, output, strict=True))
    outputs = dict(output) if isinstance(output, Mapping) else {"output": output}
    if not outputs or not all(isinstance(each, torch.Tensor) for each in outputs.values()):
        raise LonghaulError(
            f"{model} returned {described(outputs.get('output', outputs)) or 'nothing'}. Return a "
            "tensor, or a tuple or dict of tensors."
        )
    return {str(name): tensor for name, tensor in outputs.items()}


def paired(outputs: Mapping[str, Any], targets: tuple[str, ...]) -> dict[str, str]:
    """Each target's output: its namesake, or else the one in its place."""
    if all(target in outputs for target in targets):
        return {target: target for target in targets}
    return dict(zip(targets, outputs, strict=False))


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A batch's shape, less the axes of one that its samples have."""
    return (*shape[:1], *(side for side in shape[1:] if side != 1))


def are_alike(output: Any, target: Any) -> bool:
    return squeezed(output.shape) == squeezed(target.shape)


def are_classes(output: Any, target: Any) -> bool:
    """Whether the output has a score of each class, on its second axis, for each target value."""
    shape = tuple(output.shape)
    has_scores = len(shape) > 1 and shape[1] > 1
    return has_scores and squeezed(shape[:1] + shape[2:]) == squeezed(target.shape)


def built_in_loss(loss: str, model: str, outputs: Tensors, targets: Tensors) -> torch.Tensor:
    """Summed over the targets."""
    if len(outputs) < len(targets):
        raise LonghaulError(
            f"{model} returned {described(outputs)}, for the targets {', '.join(targets)}. Return "
            "a tensor for each."
        )
    pairs = paired(outputs, tuple(targets))
    losses = [_loss(loss, model, outputs[pairs[name]], name, t) for name, t in targets.items()]
    return torch.stack(losses).sum()


def _loss(
    loss: str, model: str, output: torch.Tensor, field: str, target: torch.Tensor
) -> torch.Tensor:
    def unfit(cure: str) -> LonghaulError:
        return LonghaulError(
            f"{model} returned {in_words(output)} where {field} is {in_words(target)}, which the "
            f"loss {loss} cannot compare. {cure}, or set another model.loss."
        )

    if not output.is_complex():
        output = output.float()
    if loss == "cross_entropy":
        if not are_classes(output, target) or target.dtype != torch.int64:
            raise unfit("Return the classes' scores on the second axis, for a target of integers")
        target = target.reshape(len(output), 1, *output.shape[2:])
        classes = torch.arange(output.shape[1], device=output.device)
        # Torch's own has no deterministic kernel for CUDA.
        truth = target == classes.reshape(-1, *[1] * (output.ndim - 2))
        if not truth.any(1).all():
            raise unfit(f"It scores {len(classes)} classes: number them from 0, and score each")
        return -torch.where(truth, output.log_softmax(1), 0).sum(1).mean()
    if not are_alike(output, target):
        raise unfit("Return the target's shape")
    if output.is_complex() != target.is_complex() or (output.is_complex() and loss == "bce"):
        raise unfit("Make both real, or for mse and l1 both complex")
    target = target.reshape(output.shape).to(output.dtype)
    if loss == "bce":
        if ((target < 0) | (target > 1)).any():
            raise unfit("Scale the target to lie from 0 to 1")
        return functional.binary_cross_entropy_with_logits(output, target)
    error = (output - target).abs()
    return (error.square() if loss == "mse" else error).mean()
