"""The physics layer: a differentiable map from a crystal to its far-field magnitude."""

import math
from typing import Any

import torch
from torch import nn


class FarField(nn.Module):
    """Computes abs(fftshift(fftn(crystal))), for a crystal zero-padded to twice its side.

    The transform is a real matrix product along each axis. That skips the padding and the shift,
    and avoids torch's complex kernels, which are slow on a CPU.
    """

    def __init__(self, side: int) -> None:
        super().__init__()
        frequencies = torch.arange(-side, side, dtype=torch.float64)
        angles = torch.outer(frequencies, torch.arange(side)) * (math.pi / side)
        cos, sin = angles.cos(), angles.sin()
        # (frequency, real or imaginary out, real or imaginary in × position)
        transform = torch.stack([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)], 1)
        self.transform: torch.Tensor
        self.register_buffer("transform", transform.float(), persistent=False)

    def forward(self, amplitude: torch.Tensor, phase: torch.Tensor) -> torch.Tensor:
        """Maps two float32 (n, s, s, s) to (n, 2s, 2s, 2s), with the zero frequency at [s, s,
        s]."""
        count, side = len(amplitude), amplitude.shape[-1]
        values = torch.stack([amplitude * phase.cos(), amplitude * phase.sin()], 1)
        both = self.transform.flatten(0, 1)
        values = both @ values.reshape(count, 2 * side, side * side)
        values = both @ values.view(-1, 2 * side, side)
        values = values.view(-1, 2 * side)
        real, imaginary = (values @ self.transform[:, part].T for part in (0, 1))
        modulus: torch.Tensor = _Modulus.apply(real, imaginary)  # type: ignore[no-untyped-call]
        return modulus.view(count, 2 * side, 2 * side, 2 * side)


class _Modulus(torch.autograd.Function):
    """Like torch.hypot, but its gradient at zero is 0 instead of NaN."""

    @staticmethod
    def forward(context: Any, real: torch.Tensor, imaginary: torch.Tensor) -> torch.Tensor:
        modulus = real.square().addcmul_(imaginary, imaginary).sqrt_()
        context.save_for_backward(real, imaginary, modulus)
        return modulus

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        real, imaginary, modulus = context.saved_tensors
        share = gradient / modulus.clamp(min=1e-12)
        return share * real, share.mul_(imaginary)
