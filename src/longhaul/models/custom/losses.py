"""The built-in losses for a user's model, and the wrapper of a user's loss for any model."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import torch
from torch.nn import functional

from longhaul.errors import LonghaulError
from longhaul.training.buffers import changed_buffers, copy_buffers
from longhaul.usercode import running
from longhaul.usercode.seeding import seeded
from longhaul.usercode.settings import Named
from longhaul.usercode.values import describe_array

Tensors = Mapping[str, torch.Tensor]


class UsersLoss:
    """The loss is imported on first use, so that a trained model can be loaded without it."""

    def __init__(self, spec: Named, targets: tuple[str, ...]) -> None:
        self._spec, self._targets = spec, targets
        self._calls = 0

    def __call__(self, output: Any, *targets: torch.Tensor) -> torch.Tensor:
        function, name = self._function, self._spec.reference
        self._calls += 1
        before = None
        if isinstance(function, torch.nn.Module):
            function.to(targets[0].device)
            # Comparing waits for the GPU, so it is done ever more seldom.
            before = copy_buffers(function) if self._calls.bit_count() == 1 else None

        def given() -> str:
            fields = dict(zip(self._targets, targets, strict=True))
            return f"It was given an output of {described(output)}, and {described(fields)}."

        with running.user_errors(name, given):
            loss = function(output, *targets)
        if before and isinstance(function, torch.nn.Module) and changed_buffers(function, before):
            raise LonghaulError(
                f"{name} changes its buffers, and a checkpoint holds only the model's. Keep that "
                "state in the model, and compute the loss in a model.step."
            )
        # In validation too an output has a graph if `forward` differentiates, as for forces.
        has_graph = any(each.requires_grad for each in _tensors_in(output))
        return checked_loss(loss, name, needs_grad=has_graph and torch.is_grad_enabled())

    @cached_property
    def _function(self) -> Callable[..., Any]:
        # Seeded apart, or what its constructor draws would shift the first step's random numbers.
        function: Callable[..., Any] = seeded(
            lambda: running.function(_with_tensors(self._spec), ("output", *self._targets)), 0
        )
        refuse_trainable_weights(function, self._spec.reference)
        return function


def _with_tensors(loss: Named) -> Named:
    """Torch's own losses take their class weights as tensors, which a config cannot hold."""
    if not loss.name.startswith("torch.nn:"):
        return loss
    names = [name for name in ("weight", "pos_weight") if loss.params.get(name) is not None]
    with running.user_errors(loss.name):
        tensors = {name: torch.tensor(loss.params[name], dtype=torch.float32) for name in names}
    return loss.model_copy(update={"params": loss.params | tensors})


def refuse_trainable_weights(function: object, name: str) -> None:
    """For a loss or a step that is a module. It is also put in eval mode."""
    weights = function.eval().parameters() if isinstance(function, torch.nn.Module) else ()
    if any(each.requires_grad for each in weights):
        raise LonghaulError(
            f"{name} has weights, and only a model's are trained and saved. Move them there, or "
            "fix them with requires_grad_(False)."
        )


def checked_loss(loss: Any, name: str, *, needs_grad: bool) -> torch.Tensor:
    """What the user's function `name` returned, as a scalar tensor."""
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        raise LonghaulError(
            f"{name} returned {described(loss)}. Return one real number as a tensor: the loss of "
            "the batch."
        )
    if needs_grad and not loss.requires_grad:
        raise LonghaulError(
            f"{name} returned a loss that has no gradient. Compute it from the output with "
            "torch, and without detach(), item() or NumPy."
        )
    return loss.reshape(())


def described(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return describe_array(value)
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
    if isinstance(output, (tuple, list)):  # torch 2.6 cannot export a union.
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
    """Matches targets to outputs: by name if each target has one, and otherwise by position."""
    if all(target in outputs for target in targets):
        return {target: target for target in targets}
    return dict(zip(targets, outputs, strict=False))


def squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A batch's shape, without its samples' axes of length 1."""
    return (*shape[:1], *(side for side in shape[1:] if side != 1))


def are_alike(output: Any, target: Any) -> bool:
    return squeezed(output.shape) == squeezed(target.shape)


def are_classes(output: Any, target: Any) -> bool:
    """Whether the output has a score of each class, on its second axis, for each target value."""
    shape = tuple(output.shape)
    has_scores = len(shape) > 1 and shape[1] > 1
    return has_scores and squeezed(shape[:1] + shape[2:]) == squeezed(target.shape)


def highest_target(loss: str, output: torch.Tensor) -> int | None:
    """A target of this loss must lie from 0 to this, if it has such a limit."""
    if loss == "cross_entropy" and output.ndim > 1 and output.shape[1] > 1:
        return output.shape[1] - 1
    return 1 if loss == "bce" else None


def check_target(loss: str, model: str, field: str, values: Any, highest: int) -> None:
    """`values` is an array or a tensor. On a GPU, this waits for it."""
    if ((values < 0) | (values > highest)).any():
        fix = f"{model} scores {highest + 1} classes: number them from 0, and score each"
        raise LonghaulError(
            f"{field} has values from {values.min().item():g} to {values.max().item():g}, which "
            f"the loss {loss} cannot take. "
            f"{'Scale the target to lie from 0 to 1' if loss == 'bce' else fix}, or set another "
            "model.loss."
        )


def built_in_loss(
    loss: str, model: str, outputs: Tensors, targets: Tensors, checked: Mapping[str, int]
) -> torch.Tensor:
    """The sum of the losses of all targets.

    `checked` has the targets that have passed `check_target`, each with its `highest`.
    """
    if len(outputs) < len(targets):
        raise LonghaulError(
            f"{model} returned {described(outputs)}, for the targets {', '.join(targets)}. Return "
            "a tensor for each."
        )
    pairs = paired(outputs, tuple(targets))
    losses = [_loss(loss, model, outputs[pairs[name]], name, t) for name, t in targets.items()]
    for name, target in targets.items():
        highest = highest_target(loss, outputs[pairs[name]])
        if highest is not None and highest != checked.get(name):
            check_target(loss, model, name, target, highest)
    return torch.stack(losses).sum()


def _loss(
    loss: str, model: str, output: torch.Tensor, field: str, target: torch.Tensor
) -> torch.Tensor:
    def mismatch(fix: str) -> LonghaulError:
        return LonghaulError(
            f"{model} returned {describe_array(output)} where {field} is "
            f"{describe_array(target)}, which the loss {loss} cannot compare. {fix}, or set "
            "another model.loss."
        )

    if not output.is_complex():
        output = output.float()
    if loss == "cross_entropy":
        if not are_classes(output, target) or target.dtype != torch.int64:
            raise mismatch(
                "Return the classes' scores on the second axis, for a target of integers"
            )
        target = target.reshape(len(output), 1, *output.shape[2:])
        classes = torch.arange(output.shape[1], device=output.device)
        # Torch's own has no deterministic kernel for CUDA.
        truth = target == classes.reshape(-1, *[1] * (output.ndim - 2))
        return -torch.where(truth, output.log_softmax(1), 0).sum(1).mean()
    if not are_alike(output, target):
        raise mismatch("Return the target's shape")
    if output.is_complex() != target.is_complex() or (output.is_complex() and loss == "bce"):
        raise mismatch("Make both real, or for mse and l1 both complex")
    target = target.reshape(output.shape).to(output.dtype)
    if loss == "bce":
        return functional.binary_cross_entropy_with_logits(output, target)
    error = (output - target).abs()
    return (error.square() if loss == "mse" else error).mean()
