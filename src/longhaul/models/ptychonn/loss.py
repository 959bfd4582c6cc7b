"""The loss on a predicted phase, which must allow for wrapping."""

import math

import torch

# A frame does not determine a patch's mean phase, but a network can often infer it from content.
ABSOLUTE_WEIGHT = 0.2


def wrapped(phase: torch.Tensor) -> torch.Tensor:
    """Wraps into [-π, π], with a gradient of 1."""
    return phase - 2 * math.pi * (phase.detach() / (2 * math.pi)).round()


def phase_error(predicted: torch.Tensor, true: torch.Tensor, *, relative: bool) -> torch.Tensor:
    """Returns the mean absolute circular distance between patches (n, rows, columns)."""
    difference = predicted - true
    absolute = wrapped(difference).abs().mean()
    if not relative:
        return absolute
    with torch.no_grad():
        offset = torch.atan2(
            *(each.sum((1, 2), keepdim=True) for each in (difference.sin(), difference.cos()))
        )
    within = wrapped(difference - offset).abs().mean()
    return ABSOLUTE_WEIGHT * absolute + (1 - ABSOLUTE_WEIGHT) * within
