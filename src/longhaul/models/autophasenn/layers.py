"""The layers of AutoPhaseNN that torch does not provide.

Upsampling uses matrix products, since torch's trilinear mode has no deterministic gradient on CUDA.
"""

import torch
from torch import nn


def _doubling(side: int) -> torch.Tensor:
    """Returns the (2 × side, side) matrix of linear interpolation, with aligned corners."""
    lines = torch.eye(side)[None]
    doubled = nn.functional.interpolate(lines, scale_factor=2, mode="linear", align_corners=True)
    return doubled[0].T.contiguous()


class Doubling(nn.Module):
    """Equals nn.Upsample(scale_factor=2, mode="trilinear", align_corners=True), on cubes."""

    def __init__(self, side: int) -> None:
        super().__init__()
        self.matrix: torch.Tensor
        self.register_buffer("matrix", _doubling(side), persistent=False)

    def forward(self, cubes: torch.Tensor) -> torch.Tensor:
        count, channels, side = cubes.shape[:3]
        values = cubes.permute(0, 2, 3, 4, 1)
        for axes_left in (2, 1, 0):
            values = self.matrix @ values.reshape(-1, side, side**axes_left * channels)
        return values.view(count, 2 * side, 2 * side, 2 * side, channels).permute(0, 4, 1, 2, 3)


class DoubledOutput(nn.Conv3d):
    """Equals `Doubling` followed by a 3³ convolution to one channel, with the same weights.

    Both are linear, so the channels can be mixed first, on an eighth of the voxels.
    """

    def __init__(self, channels: int, side: int) -> None:
        super().__init__(channels, 1, 3, padding=1)
        padded = nn.functional.pad(_doubling(side), (0, 0, 1, 1))
        # (doubled position, tap × position)
        taps = torch.cat([padded[tap : tap + 2 * side] for tap in range(3)], 1)
        self.taps: torch.Tensor
        self.register_buffer("taps", taps, persistent=False)

    def forward(self, cubes: torch.Tensor) -> torch.Tensor:
        count, channels, side = cubes.shape[:3]
        assert self.bias is not None
        values = cubes.permute(0, 2, 3, 4, 1).reshape(count, -1, channels)
        values = self.weight.reshape(channels, 27).T @ values.mT
        # Put each axis's tap next to its position.
        values = values.view(count, 3, 3, 3, side, side, side).permute(0, 1, 4, 2, 5, 3, 6)
        values = values.reshape(-1, 3 * side) @ self.taps.T
        values = self.taps @ values.view(-1, 3 * side, 2 * side)
        values = self.taps @ values.view(count, 3 * side, -1)
        return values.view(count, 1, 2 * side, 2 * side, 2 * side) + self.bias


class Mixing(nn.Module):
    """A residual MLP over the whole flattened cube."""

    def __init__(self, values: int, hidden: int, leak: float) -> None:
        super().__init__()
        self.dense = nn.Sequential(
            nn.Linear(values, hidden), nn.LeakyReLU(leak), nn.Linear(hidden, values)
        )

    def forward(self, cubes: torch.Tensor) -> torch.Tensor:
        change: torch.Tensor = self.dense(cubes.flatten(1))
        return cubes + change.view(cubes.shape)
