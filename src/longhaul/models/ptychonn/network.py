"""The published network, with its width settable, and its loss."""

import logging
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from longhaul.errors import LonghaulError
from longhaul.loader.order import shuffled_order
from longhaul.models.own.losses import UsersLoss
from longhaul.models.ptychonn.settings import PtychoNNSettings
from longhaul.prepare.samples import FRAMES, LABELS, SYNTHETIC
from longhaul.shards import Dataset
from longhaul.training.model import Model

log = logging.getLogger(__name__)

CALIBRATION_BATCH = 256
CALIBRATION_SAMPLES = 16384


def _convolutions(before: int, after: int) -> list[nn.Module]:
    return [
        nn.Conv2d(before, after, 3, padding=1),
        nn.ReLU(inplace=True),
        nn.Conv2d(after, after, 3, padding=1),
        nn.ReLU(inplace=True),
    ]


def _encoder(width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [*_convolutions(before, after), nn.MaxPool2d(2)]
    return nn.Sequential(*layers)


def _decoder(width: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for before, after in ((4, 4), (4, 2), (2, 2)):
        layers += _convolutions(before * width, after * width)
        layers.append(nn.Upsample(scale_factor=2, mode="bilinear"))
    return nn.Sequential(*layers, nn.Conv2d(2 * width, 1, 3, padding=1))


class PtychoNN(Model):
    fields = (FRAMES, LABELS)

    root_mean: torch.Tensor  # (rows, columns): the mean of the training frames' square roots
    root_spread: torch.Tensor  # their standard deviation about it, over all pixels
    flux: torch.Tensor  # the mean sum of a measured training frame

    def __init__(self, settings: PtychoNNSettings, frame_shape: tuple[int, ...]) -> None:
        super().__init__()
        self._standardise = settings.input == "standardised"
        self._own_loss = settings.loss and UsersLoss(settings.loss, (LABELS,))
        self.separable = not settings.loss
        self.encoder = _encoder(settings.width)
        self.amplitude = _decoder(settings.width)
        self.phase = _decoder(settings.width)
        self.register_buffer("root_mean", torch.zeros(frame_shape))
        self.register_buffer("root_spread", torch.ones(()))
        self.register_buffer("flux", torch.ones(()))
        if settings.init == "he":
            # Under torch's default the signal fades over 13 layers, and the loss stalls for epochs.
            for layer in (*self.encoder, *list(self.amplitude)[:-1], *list(self.phase)[:-1]):
                if isinstance(layer, nn.Conv2d) and layer.bias is not None:
                    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
                    nn.init.zeros_(layer.bias)
        # Convolutions run about twice as fast in this layout.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Frames (n, rows, columns) to amplitude in (0, 1) and phase in (-π, π), each as large."""
        frames = frames.float()
        if self._standardise:
            frames = (frames.clamp(min=0).sqrt() - self.root_mean) / self.root_spread
        code = self.encoder(frames[..., None].permute(0, 3, 1, 2))
        amplitude, phase = (decoder(code)[:, 0].float() for decoder in (self.amplitude, self.phase))
        return amplitude.sigmoid(), math.pi * phase.tanh()

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        amplitude, phase = self(batch[FRAMES])
        labels = batch[LABELS].to(torch.complex64)
        if self._own_loss:
            return self._own_loss((amplitude, phase), labels)
        amplitude_error = nn.functional.l1_loss(amplitude, labels.abs())
        return amplitude_error + nn.functional.l1_loss(phase, labels.angle())

    def calibrate(self, train: Dataset) -> None:
        if train.fields[LABELS].dtype.kind != "c" or train.fields[FRAMES].dtype.kind == "c":
            raise LonghaulError(
                "ptychonn needs real frames, and complex labels (amplitude × exp(i × phase)), but "
                f"they are {train.fields[FRAMES].dtype} and {train.fields[LABELS].dtype}. Check "
                "the dataset's fields."
            )
        some = train.read(slice(None, None, len(train) // CALIBRATION_BATCH + 1), [LABELS])
        if (typical := np.percentile(np.abs(some[LABELS]), 90)) > 1.05:
            log.warning(
                "The labels' amplitude reaches %.3g, and ptychonn gives at most 1. Scale them.",
                typical,
            )
        roots, counts, fluxes, measured = np.zeros(self.root_mean.shape), 0.0, [], []
        chosen = np.sort(shuffled_order(len(train), 0, 0)[:CALIBRATION_SAMPLES])
        for start in range(0, len(chosen), CALIBRATION_BATCH):
            batch = train.read(chosen[start : start + CALIBRATION_BATCH], (FRAMES, SYNTHETIC))
            frames = batch[FRAMES].astype(np.float64).clip(min=0)
            roots += np.sqrt(frames).sum(axis=0)
            counts += frames.sum()
            fluxes.append(frames.sum(axis=(1, 2)))
            measured.append(~batch[SYNTHETIC])
        mean = roots / len(chosen)
        variance = counts / (len(chosen) * mean.size) - np.mean(mean**2)
        self.root_mean.copy_(torch.from_numpy(mean))
        self.root_spread.fill_(math.sqrt(max(variance, 1e-12)))
        flux, is_measured = np.concatenate(fluxes), np.concatenate(measured)
        self.flux.fill_(flux[is_measured].mean() if is_measured.any() else flux.mean())


def build(settings: PtychoNNSettings, shapes: Mapping[str, tuple[int, ...]]) -> PtychoNN:
    return PtychoNN(settings, shapes[FRAMES])
