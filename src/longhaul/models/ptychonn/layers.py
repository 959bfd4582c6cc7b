"""The layers of PtychoNN that torch does not provide."""

import torch
from torch import nn


class Residual(nn.Sequential):
    def forward(self, values: torch.Tensor) -> torch.Tensor:
        branch: torch.Tensor = super().forward(values)  # type: ignore[no-untyped-call]
        return values + branch


class Separable(nn.Module):
    """Multiplies images (n, 1, rows, columns) by a learned matrix on each side, at first 1.

    Fresnel propagation has this form, and so has any change of scale.
    """

    # Adam's steps do not depend on the weights' scale, so this multiplies their learning rate.
    GAIN = 6.0

    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.down, self.across = (nn.Parameter(torch.eye(n) / self.GAIN) for n in (rows, columns))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        values = images[:, 0]
        for weights in (self.down, self.across):
            # One product for the whole batch is faster than one for each image.
            values = nn.functional.linear(values.transpose(1, 2).contiguous(), self.GAIN * weights)
        return values[..., None].permute(0, 3, 1, 2)


def blockwise(layer: nn.Conv2d, images: torch.Tensor) -> torch.Tensor:
    """Equals `layer(images)` for one channel and a stride of the kernel's size.

    As a matrix product, its gradient with respect to the images is several times as fast.
    """
    (rows, columns), side = images.shape[2:], layer.stride[0]
    blocks = images.reshape(-1, rows // side, side, columns // side, side).transpose(2, 3)
    cells = nn.functional.linear(blocks.flatten(3), layer.weight.flatten(1), layer.bias)
    return cells.permute(0, 3, 1, 2)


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
