"""The Fourier transform of crystals that are zero-padded to twice their side, and its inverse."""

import math

import torch
from torch import Tensor


class PaddedDft:
    """Maps complex crystals, (n, s, s, s), to far fields, (n, 2, 2s, 2s, 2s), and back.

    A far field's second axis holds its real and imaginary parts, since torch's complex kernels are
    slow on a CPU. Its zero frequency is at [s, s, s], and its phases refer to the box's centre.

    Along each axis, the Fourier transform of x is the Hartley transform of a·x + conj(a)·flip(x),
    with a = (1 − i) / 2. So the complex arithmetic is done on the small array, and the rest is a
    product with a real matrix, which skips the padding. Unlike `FarField`, it has no use for a
    gradient.
    """

    def __init__(self, side: int, device: torch.device) -> None:
        frequencies = torch.arange(-side, side, dtype=torch.float64, device=device)
        angles = torch.outer(frequencies, frequencies[side:] - (side - 1) / 2) * (math.pi / side)
        self._forward = (angles.cos() + angles.sin()).float()
        self._inverse = (self._forward.T / (2 * side)).contiguous()

    def forward(self, crystals: Tensor) -> Tensor:
        parts = torch.view_as_real(_mixed_with_flips(crystals, 0.5 - 0.5j)).movedim(-1, 1)
        return along_each_axis(self._forward, parts)

    def inverse(self, waves: Tensor) -> Tensor:
        """Returns only the crystal's box."""
        parts = along_each_axis(self._inverse, waves)
        return _mixed_with_flips(torch.complex(*parts.unbind(1)), 0.5 + 0.5j)


def along_each_axis(matrix: Tensor, cubes: Tensor) -> Tensor:
    """Multiplies each line of `cubes` by `matrix`, along each of the last three axes."""
    after, before = matrix.shape
    values = cubes.reshape(-1, before) @ matrix.T
    values = matrix @ values.view(-1, before, after)
    values = matrix @ values.view(-1, before, after * after)
    return values.view(*cubes.shape[:-3], after, after, after)


def _mixed_with_flips(crystals: Tensor, weight: complex) -> Tensor:
    for axis in (1, 2, 3):
        crystals = crystals.flip(axis).mul_(weight.conjugate()).add_(crystals, alpha=weight)
    return crystals
