"""UNet's ONNX graph: `predict` rewritten in torch, for images of one size."""

import numpy as np
import torch
from torch import nn

from longhaul.models.graph import Graph, Shapes
from longhaul.models.unet.network import CLASSES, CONFIDENCE, UNet
from longhaul.models.unet.settings import TiledInference
from longhaul.models.unet.tiles import Tiling
from longhaul.prepare.samples import IMAGE
from longhaul.prepare.step import describe


def graph(network: UNet, shapes: Shapes) -> Graph:
    shape = shapes[IMAGE]
    rows, columns = shape[-2:]  # None, if it was trained on images of several sizes
    image = (rows, columns) if rows and columns else network.settings.image_shape
    notes = [f"Normalising and tiling are in the graph, for images of {describe(image)}."]
    if network.settings.normalise != "standard_score":
        notes.append("Divide 16-bit images by 257 first.")
    inputs: Shapes = {IMAGE: (network.channels, *image) if len(shape) == 3 else image}
    module = Segmenting(network, image)
    return Graph(module, inputs, (CLASSES, CONFIDENCE), notes=notes, is_traceable=True)


class Segmenting(nn.Module):
    def __init__(self, network: UNet, image: tuple[int, ...]) -> None:
        super().__init__()
        self.network, self.image, self.tile = network, image, network.settings.image_shape
        self.loss, self.normalise = network.settings.loss, network.settings.normalise
        self.down, self.across = map(_Axis, image, self.tile)

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """(n, H, W) or (n, C, H, W) → classes and confidence, each (n, H, W)."""
        channels, (height, width) = self.network.channels, self.tile
        down, across = self.down, self.across
        values = self._normalised(images.reshape(-1, channels, *self.image))
        values = nn.functional.pad(values, (1, 0, 1, 0))
        values = values.index_select(2, down.cut).index_select(3, across.cut)
        values = values.reshape(-1, channels, down.tiles, height, across.tiles, width)
        logits = self.network(values.permute(0, 2, 4, 1, 3, 5).reshape(-1, channels, height, width))
        classes, confidence = map(self._pasted, self._classified(logits))
        return classes.byte(), confidence

    def _normalised(self, images: torch.Tensor) -> torch.Tensor:
        if self.normalise == "zero_centered":
            return images / 127.5 - 1
        if self.normalise == "zero_one":
            return images / 255
        # Less one of its pixels first, so that rounding gives a blank image no spread.
        images = images - images[:, :1, :1, :1]
        images = images - _mean(images)
        count = self.network.channels * self.image[0] * self.image[1]
        spread = (_mean(images * images) * (count / max(count - 1, 1))).sqrt()
        return images / spread.masked_fill(spread == 0, 1)

    def _classified(self, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.loss == "bce":
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        chances = logits.sigmoid() if self.loss == "multilabel_bce" else logits.softmax(1)
        return logits.argmax(1), chances.amax(1)

    def _pasted(self, tiles: torch.Tensor) -> torch.Tensor:
        down, across, (height, width) = self.down, self.across, self.tile
        values = tiles.reshape(-1, down.tiles, across.tiles, height, width).transpose(2, 3)
        values = values.reshape(-1, down.tiles * height, across.tiles * width)
        return values.index_select(1, down.paste).index_select(2, across.paste)


class _Axis(nn.Module):
    """The tiles along one axis, laid end to end.

    `cut` numbers the pixel at each of their places from 1, with 0 for padding. `paste` is the
    place that each pixel's result comes from.
    """

    def __init__(self, length: int, side: int) -> None:
        super().__init__()
        tiling = Tiling((1, length), (1, side), TiledInference().overlap)
        pixels, paste = np.arange(1, length + 1)[None], np.zeros((1, length), np.int64)
        self.tiles = len(tiling)
        for number in range(self.tiles):
            tiling.paste(number * side + np.arange(side)[None], number, paste)
        cut = np.concatenate([tiling.cut(pixels, number)[0] for number in range(self.tiles)])
        self.cut, self.paste = nn.Buffer(torch.tensor(cut)), nn.Buffer(torch.tensor(paste[0]))


def _mean(images: torch.Tensor) -> torch.Tensor:
    """Row by row, since a runtime may sum a whole image in float32."""
    return images.mean(3, keepdim=True).mean((1, 2), keepdim=True)
