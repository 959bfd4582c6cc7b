"""Keeps convolutions of very small inputs out of bf16 on a CPU.

Where an input is narrower than the kernel, as in a deep network's bottleneck, oneDNN's bf16 kernel
in torch 2.13 leaves part of the weights' gradient uninitialised.
"""

from typing import Any

import torch
from torch import nn


def keep_small_inputs_in_float32(model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            # Not `forward`, which a subclass may have replaced with other operations.
            layer._conv_forward = _Guarded(layer)  # type: ignore[method-assign,assignment]


class _Guarded:
    """A class and no closure, so that a deep copy of the layer refers to the copy."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def __call__(self, values: torch.Tensor, *weights: Any) -> Any:
        layer, kernel = self._layer, self._layer.kernel_size
        sides = values.shape[-len(kernel) :]
        if all(side >= size for side, size in zip(sides, kernel, strict=True)):
            return type(layer)._conv_forward(layer, values, *weights)
        with torch.autocast("cpu", enabled=False):
            return type(layer)._conv_forward(layer, values.float(), *weights)
