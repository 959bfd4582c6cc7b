"""The UNet of Ronneberger, Fischer and Brox (MICCAI 2015), with padding and batch norm."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from longhaul.errors import LonghaulError
from longhaul.loader.transforms import (
    Brightness,
    CropOrPad,
    Draws,
    FlipAndTurn,
    Labels,
    Transform,
)
from longhaul.models.custom.losses import UsersLoss
from longhaul.models.unet.inputs import class_indices, normalised, one_sample
from longhaul.models.unet.losses import loss_of, masked_loss_of
from longhaul.models.unet.settings import IGNORED, TiledInference, UNetSettings
from longhaul.models.unet.tiles import Tiling
from longhaul.prepare.samples import IMAGE, LABEL, MEMBER, Batch
from longhaul.prepare.step import describe
from longhaul.training.model import Model

CLASSES, CONFIDENCE = "classes", "confidence"
VALUES_AT_ONCE = 2**20


def build(settings: UNetSettings, shapes: Mapping[str, tuple[int, ...]]) -> "UNet":
    network = UNet(settings, channels_of(shapes[IMAGE]))
    network.fields = tuple(field for field in (IMAGE, LABEL, MEMBER) if field in shapes)
    return network


def channels_of(shape: Sequence[int]) -> int:
    return shape[0] if len(shape) == 3 else 1


def _loss_function(settings: UNetSettings) -> Callable[[torch.Tensor, torch.Tensor], torch.Tensor]:
    if not isinstance(settings.loss, str):
        return UsersLoss(settings.loss, (LABEL,))
    if settings.ignore_label is None:
        return partial(loss_of, settings.loss)
    return partial(masked_loss_of, settings.loss, settings.ignore_label)


def _with_ignore_label(ignore_label: int, batch: Batch, _: Draws) -> Batch:
    """The labels as a loss takes them: int64, with the configured value for `IGNORED`."""
    labels = batch[LABEL].astype(np.int64)
    return batch | {LABEL: np.where(labels == IGNORED, ignore_label, labels)}


def _block(channels: int, width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for given in (channels, width):
        convolution = nn.Conv2d(given, width, 3, padding=1, bias=False)
        layers += [convolution, nn.BatchNorm2d(width), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers)


class UNet(Model):
    def __init__(self, settings: UNetSettings, channels: int) -> None:
        super().__init__()
        self.settings, self.channels = settings, channels
        self._loss = _loss_function(settings)
        widths = [settings.width * 2**level for level in range(settings.depth + 1)]
        rising = list(pairwise(reversed(widths)))
        self.down = nn.ModuleList(_block(*pair) for pair in pairwise([channels, *widths]))
        self.double_size = nn.ModuleList(nn.ConvTranspose2d(*pair, 2, stride=2) for pair in rising)
        self.up = nn.ModuleList(_block(*pair) for pair in rising)
        self.head = nn.Conv2d(widths[0], 1 if settings.loss == "bce" else settings.num_classes, 1)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        """Normalised images (n, C, H, W) → logits (n, K, H, W). Under bce, K is 1."""
        values, skipped = images.contiguous(memory_format=torch.channels_last), []
        for level, block in enumerate(self.down):
            values = block(nn.functional.max_pool2d(values, 2) if level else values)
            skipped.append(values)
        for double, block, skip in zip(self.double_size, self.up, skipped[-2::-1], strict=True):
            values = block(torch.cat([skip, double(values)], 1))
        logits: torch.Tensor = self.head(values)
        return logits

    def transforms(self, training: bool) -> Sequence[Transform]:
        settings, fit = self.settings, CropOrPad(self.settings.image_shape, random=training)

        def cropped(batch: Batch, draws: Draws) -> Batch:
            # The whole image is normalised, since inference does so too.
            images = normalised(batch[IMAGE], settings.normalise)
            labels = class_indices(batch, settings.num_classes, settings.ignore_label)
            if settings.ignore_label is None:
                return fit({IMAGE: images, LABEL: labels}, draws)
            # `fit` pads with 0, which this shift of the uint8 labels turns into IGNORED.
            crops = fit({IMAGE: images, LABEL: labels - IGNORED}, draws)
            return crops | {LABEL: crops[LABEL] + IGNORED}

        def fitted(batch: Batch, draws: Draws) -> Batch:
            """Crops one image at a time, to bound memory, unless they are small and of one size."""
            count = len(draws.samples)  # which is 0 for a rank with no share of a last batch
            is_dense = all(isinstance(batch[name], np.ndarray) for name in (IMAGE, LABEL))
            if count and is_dense and batch[IMAGE].size <= VALUES_AT_ONCE:
                return cropped(batch, draws)
            crops: Batch = {
                IMAGE: np.empty((count, self.channels, *settings.image_shape), np.float32),
                LABEL: np.empty((count, *settings.image_shape), np.uint8),
            }
            for row in range(count):
                own = replace(draws, samples=draws.samples[row : row + 1])
                for name, (crop,) in cropped(one_sample(batch, row), own).items():
                    crops[name][row] = crop
            return crops

        chosen: list[Transform] = [fitted]
        if training and settings.augment:
            chosen.append(FlipAndTurn())
        if training and settings.brightness:
            chosen.append(Brightness(settings.brightness))
        if settings.ignore_label is not None:
            return [*chosen, partial(_with_ignore_label, settings.ignore_label)]
        loss = settings.loss if isinstance(settings.loss, str) else "ssce"
        return [*chosen, Labels(loss, settings.num_classes)]

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        return self._loss(*self.loss_inputs(self(batch[IMAGE]), batch[LABEL]))

    @torch.inference_mode()
    def classify(self, tiles: NDArray[np.float32]) -> dict[str, NDArray[Any]]:
        """Normalised (n, C, H, W) → each pixel's likeliest class, and its probability."""
        logits = self(torch.from_numpy(tiles).to(self.head.weight.device)).contiguous()
        if self.settings.loss == "bce":
            logits = torch.cat([torch.zeros_like(logits), logits], 1)
        highest, classes = logits.max(1)
        if self.settings.loss != "multilabel_bce":
            confidence = (highest - logits.logsumexp(1)).exp()
        else:
            confidence = highest.sigmoid()
        return {CLASSES: classes.byte().cpu().numpy(), CONFIDENCE: confidence.half().cpu().numpy()}

    def predict(self, images: NDArray[Any]) -> tuple[NDArray[Any], ...]:
        """A stack of images of any size → classes and confidence, each (n, H, W)."""
        images = np.asarray(images)
        is_stack = images.ndim in (3, 4) and images.size
        if not is_stack or channels_of(images.shape[1:]) != self.channels:
            raise LonghaulError(
                f"The model takes images×{self.channels}×rows×columns, and these are "
                f"{describe(images.shape)}. Pass such a stack."
            )
        tiling = Tiling(images.shape[-2:], self.settings.image_shape, TiledInference().overlap)
        outputs = blank_outputs((len(images), *tiling.shape))
        for row in range(len(images)):
            (image,) = normalised(images[row : row + 1], self.settings.normalise)
            for number in range(len(tiling)):
                for name, (tile,) in self.classify(tiling.cut(image, number)[None]).items():
                    tiling.paste(tile, number, outputs[name][row])
        return tuple(outputs.values())


def blank_outputs(shape: tuple[int, ...]) -> dict[str, NDArray[Any]]:
    return {CLASSES: np.zeros(shape, np.uint8), CONFIDENCE: np.zeros(shape, np.float16)}
