"""The network in its two designs, and its loss."""

import logging
import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import nn

from longhaul.errors import LonghaulError
from longhaul.loader.order import shuffled_order
from longhaul.models.own.losses import UsersLoss
from longhaul.models.ptychonn.canvas import central
from longhaul.models.ptychonn.layers import DoubledConv, Residual
from longhaul.models.ptychonn.settings import FRAME_MULTIPLE, PtychoNNSettings
from longhaul.prepare.samples import FRAMES, LABELS, SYNTHETIC
from longhaul.shards import Dataset
from longhaul.training.model import Model

log = logging.getLogger(__name__)

CALIBRATION_BATCH = 256
CALIBRATION_SAMPLES = 16384

MIXING_PER_WIDTH = 8
MIXING_BLOCKS = 2
# In the fast design, these scale the first weights of the stem, of a branch's end and of the head.
STEM_START, BRANCH_START, HEAD_START = 0.4, 0.2, 0.1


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
        self.register_buffer("root_mean", torch.zeros(frame_shape))
        self.register_buffer("root_spread", torch.ones(()))
        self.register_buffer("flux", torch.ones(()))
        self._add_layers(settings, *(n // FRAME_MULTIPLE for n in frame_shape))
        # Convolutions run about twice as fast in this layout.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Frames (n, rows, columns) to amplitude in (0, 1) and phase in (-π, π)."""
        frames = frames.float()
        if self._standardise:
            frames = (frames.clamp(min=0).sqrt() - self.root_mean) / self.root_spread
        amplitude, phase = self._logits(frames[..., None].permute(0, 3, 1, 2))
        return amplitude.float().sigmoid(), math.pi * phase.float().tanh()

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        amplitude, phase = self(batch[FRAMES])
        labels = central(batch[LABELS], phase.shape[1:]).to(torch.complex64)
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

    def _add_layers(self, settings: PtychoNNSettings, rows: int, columns: int) -> None:
        """For a grid of that size, of which each cell stands for 8×8 pixels of a frame."""
        raise NotImplementedError

    def _logits(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError


class PublishedPtychoNN(PtychoNN):
    """Names and places of the weights are those that its plain layers would have."""

    def _add_layers(self, settings: PtychoNNSettings, rows: int, columns: int) -> None:
        width, self.encoder = settings.width, nn.Sequential()
        for before, after in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
            self.encoder.extend([*_pair(nn.Conv2d(before, after, 3, padding=1)), nn.MaxPool2d(2)])
        self.amplitude, self.phase = (_decoder(width, rows, columns) for _ in range(2))
        if settings.init == "he":
            # Under torch's default the signal fades over 13 layers, and the loss stalls for epochs.
            for layer in (*self.encoder, *list(self.amplitude)[:-1], *list(self.phase)[:-1]):
                if isinstance(layer, nn.Conv2d):
                    _start_by_he(layer)

    def _logits(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        code = self.encoder(images)
        return self.amplitude(code)[:, 0], self.phase(code)[:, 0]


class FastPtychoNN(PtychoNN):
    """It works on the grid alone, and gives only the middle half of each side.

    Every pixel of a far field bears on every pixel of the object, so dense layers mix the grid.
    """

    def _add_layers(self, settings: PtychoNNSettings, rows: int, columns: int) -> None:
        def started(layer: nn.Conv2d, gain: float = 1.0) -> nn.Conv2d:
            if settings.init == "he":
                _start_by_he(layer)
            layer.weight.data *= gain
            return layer

        width, narrow = settings.width, math.ceil(settings.width / 2)
        dense, cell = MIXING_PER_WIDTH * width, FRAME_MULTIPLE // 2
        self.stem = started(nn.Conv2d(1, width, FRAME_MULTIPLE, FRAME_MULTIPLE), STEM_START)
        self.mixing = Residual(
            nn.Conv2d(width, narrow, 1),
            nn.Flatten(),
            nn.Linear(narrow * rows * columns, dense),
            *(_dense_block(dense) for _ in range(MIXING_BLOCKS)),
            nn.Linear(dense, narrow * rows * columns),
            nn.Unflatten(1, (narrow, rows, columns)),
            nn.Conv2d(narrow, width, 1),
        )
        self.local = Residual(
            nn.ReLU(),
            started(nn.Conv2d(width, width, 3, padding=1)),
            nn.ReLU(),
            started(nn.Conv2d(width, width, 3, padding=1), BRANCH_START),
        )
        self.head = nn.Sequential(
            nn.ReLU(),
            started(nn.Conv2d(width, 2 * cell**2, 3, padding=1), HEAD_START),
            nn.PixelShuffle(cell),
        )

    def _logits(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        both = self.head(self.local(self.mixing(self.stem(images))))
        return both[:, 0], both[:, 1]


def _pair(first: nn.Conv2d) -> list[nn.Module]:
    second = nn.Conv2d(first.out_channels, first.out_channels, 3, padding=1)
    return [first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True)]


def _decoder(width: int, rows: int, columns: int) -> nn.Sequential:
    layers = _pair(nn.Conv2d(4 * width, 4 * width, 3, padding=1))
    layers += [nn.Identity(), *_pair(DoubledConv(4 * width, 2 * width, rows, columns))]
    layers += [nn.Identity(), *_pair(DoubledConv(2 * width, 2 * width, 2 * rows, 2 * columns))]
    return nn.Sequential(*layers, nn.Identity(), DoubledConv(2 * width, 1, 4 * rows, 4 * columns))


def _dense_block(size: int) -> Residual:
    wider, back = nn.Linear(size, 2 * size), nn.Linear(2 * size, size)
    back.weight.data *= BRANCH_START
    return Residual(nn.LayerNorm(size), wider, nn.GELU(), back)


def _start_by_he(layer: nn.Conv2d) -> None:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.get_parameter("bias"))


def build(settings: PtychoNNSettings, shapes: Mapping[str, tuple[int, ...]]) -> PtychoNN:
    design = FastPtychoNN if settings.design == "fast" else PublishedPtychoNN
    return design(settings, shapes[FRAMES])
