"""The layers of PtychoNN that torch does not provide."""

import torch
from torch import nn


class Residual(nn.Sequential):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        branch: torch.Tensor = super().forward(values)  # type: ignore[no-untyped-call]
        return values + branch


def _taps(side: int) -> torch.Tensor:
    """Returns (tap, output, input): 2× linear upsampling of a line, shifted for each kernel tap."""
    doubled = nn.functional.interpolate(torch.eye(side)[None], scale_factor=2, mode="linear")[0].T
    padded = nn.functional.pad(doubled, (0, 0, 1, 1))
    return torch.stack([padded[tap : tap + 2 * side] for tap in range(3)])


class DoubledConv(nn.Conv2d):
    """Equals 2× bilinear upsampling followed by a 3×3 convolution, with the same weights.

    Both are linear, so the channels can be mixed first, on a quarter of the pixels.
    """

    row_taps: torch.Tensor  # (doubled row, tap × row)
    column_taps: torch.Tensor  # (doubled column, column × tap)

    def __init__(self, before: int, after: int, rows: int, columns: int) -> None:
        super().__init__(before, after, 3, padding=1)
        self.register_buffer("row_taps", _taps(rows).transpose(0, 1).flatten(1), False)
        self.register_buffer("column_taps", _taps(columns).permute(1, 2, 0).flatten(1), False)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        (before, rows, columns), after = images.shape[1:], self.out_channels
        assert self.bias is not None
        pixels = images.permute(0, 2, 3, 1).reshape(-1, before)
        lines = []
        for weights in self.weight.permute(2, 1, 3, 0).flatten(2):
            values = (pixels @ weights).view(-1, 3 * columns, after)
            # With one channel, a single product is far faster than a batch of them.
            taps = self.column_taps
            values = values[..., 0] @ taps.T if after == 1 else taps @ values
            lines.append(values.view(-1, rows, 2 * columns * after))
        doubled = (self.row_taps @ torch.cat(lines, 1)).view(-1, 2 * rows, 2 * columns, after)
        return (doubled + self.bias.to(doubled.dtype)).permute(0, 3, 1, 2)
