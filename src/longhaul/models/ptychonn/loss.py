"""The error of a predicted phase, which is an angle."""

import math

import torch

# No frame shows a patch's mean phase, but a network can often guess it from what the patch holds.
ABSOLUTE_WEIGHT = 0.2


def wrapped(phase: torch.Tensor) -> torch.Tensor:
    """Into [-π, π]. Its gradient is 1."""
    return phase - 2 * math.pi * (phase.detach() / (2 * math.pi)).round()


def phase_error(found: torch.Tensor, true: torch.Tensor, *, relative: bool) -> torch.Tensor:
    """The mean distance around the circle, of patches (n, rows, columns)."""
    apart = found - true
    absolute = wrapped(apart).abs().mean()
    if not relative:
        return absolute
    with torch.no_grad():
        offset = torch.atan2(
            *(each.sum((1, 2), keepdim=True) for each in (apart.sin(), apart.cos()))
        )
    within = wrapped(apart - offset).abs().mean()
    return ABSOLUTE_WEIGHT * absolute + (1 - ABSOLUTE_WEIGHT) * within
