"""The PtychoNN network, in its published, fast and separable designs."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from longhaul.errors import LonghaulError
from longhaul.loader.order import shuffled_order
from longhaul.models.custom.losses import UsersLoss
from longhaul.models.ptychonn.canvas import central
from longhaul.models.ptychonn.layers import DoubledConv, Residual, Separable, blockwise
from longhaul.models.ptychonn.loss import phase_error, wrapped
from longhaul.models.ptychonn.settings import FRAME_MULTIPLE, PtychoNNSettings
from longhaul.prepare.samples import FRAMES, LABELS, VALID
from longhaul.shards import Dataset
from longhaul.training.model import Model, Weights

CALIBRATION_BATCH = 256
CALIBRATION_SAMPLES = 16384
TINY = 1e-12

MIXING_PER_WIDTH = 8
# The fast design's initial weight gains for the stem, each residual branch's end and the head.
STEM_GAIN, BRANCH_GAIN, HEAD_GAIN = 0.4, 0.2, 0.1


class PtychoNN(Model):
    # Statistics of the training frames, over valid pixels only. Images are (rows, columns).
    seen: torch.Tensor  # 1 where any frame was valid. The network ignores the other pixels.
    shares: torch.Tensor  # each pixel's fraction of the mean frame's counts
    root_mean: torch.Tensor  # the mean of √counts
    root_spread: torch.Tensor  # the standard deviation of √counts, over all pixels
    flux: torch.Tensor  # the sum of the mean frame
    # The outputs' offset and scale: the labels' mean phase, and their amplitude if it exceeds 1.
    phase_offset: torch.Tensor
    amplitude_scale: torch.Tensor

    def __init__(
        self, settings: PtychoNNSettings, frame_shape: tuple[int, ...], *, has_masks: bool = False
    ) -> None:
        super().__init__()
        self.fields = (FRAMES, LABELS, VALID) if has_masks else (FRAMES, LABELS)
        self._input, self._is_relative = settings.input, settings.phase == "relative"
        self._own_loss = settings.loss and UsersLoss(settings.loss, (LABELS,))
        self.separable = not settings.loss
        for name, values in _uncalibrated(frame_shape).items():
            self.register_buffer(name, values)
        self._add_layers(settings, *(n // FRAME_MULTIPLE for n in frame_shape))
        # Convolutions run about twice as fast in this layout.
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(
        self, frames: torch.Tensor, valid: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Maps frames (n, rows, columns) to amplitude and phase. Missing pixels take their mean."""
        frames, gain = frames.float(), torch.ones_like(self.amplitude_scale)
        weights = self.seen if valid is None else self.seen * valid
        if self._input == "normalised":
            flux = self._flux_of(frames, weights)
            frames, gain = frames / flux, 2 * flux.sqrt()
        if self._input == "counts":
            frames = frames * weights + self.flux * self.shares * (1 - weights)
        else:
            frames = (frames.clamp(min=0).sqrt() - self.root_mean) * (weights / self.root_spread)
        amplitude, phase = (x.float() for x in self._logits(frames[..., None].permute(0, 3, 1, 2)))
        phase = math.pi * (phase if self._is_relative else phase.tanh())
        amplitude = amplitude.sigmoid() * (gain * self.amplitude_scale)
        return amplitude, wrapped(phase + self.phase_offset)

    def predict_batch(
        self, *inputs: torch.Tensor, valid: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        return tuple(self(*inputs)) if valid is None else self.predicted(inputs[0], valid)

    def predicted(self, frames: torch.Tensor, valid: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Like `forward`, but returns NaN for a frame with no valid pixel."""
        is_blank = valid.float().sum((-2, -1), keepdim=True) == 0
        return tuple(each.masked_fill(is_blank, math.nan) for each in self(frames, valid))

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        amplitude, phase = self(batch[FRAMES], batch.get(VALID))
        labels = central(batch[LABELS], phase.shape[1:]).to(torch.complex64)
        (amplitude, phase), labels = self.loss_inputs((amplitude, phase), labels)
        if self._own_loss:
            return self._own_loss((amplitude, phase), labels)
        amplitude_error = nn.functional.l1_loss(amplitude, labels.abs()) / self.amplitude_scale
        return amplitude_error + phase_error(phase, labels.angle(), relative=self._is_relative)

    def calibrate(self, train: Dataset) -> None:
        if train.fields[LABELS].dtype.kind != "c" or train.fields[FRAMES].dtype.kind == "c":
            raise LonghaulError(
                "ptychonn needs real frames, and complex labels (amplitude × exp(i × phase)), but "
                f"they are {train.fields[FRAMES].dtype} and {train.fields[LABELS].dtype}. Check "
                "the dataset's fields."
            )
        some = train.read(slice(None, None, len(train) // CALIBRATION_BATCH + 1), [LABELS])[LABELS]
        self.phase_offset.fill_(float(np.angle(some.sum(dtype=np.complex128))))
        bright = float(np.percentile(np.abs(some), 99))
        self.amplitude_scale.fill_(1.0 if 0.5 < bright < 1.05 or not bright else bright)
        seen, counts, roots, squares = np.zeros((4, *self.root_mean.shape))
        chosen = np.sort(shuffled_order(len(train), 0, 0)[:CALIBRATION_SAMPLES])
        for frames, valid in self._batches(train, chosen):
            seen += valid.sum(axis=0)
            counts += frames.sum(axis=0, dtype=np.float64)
        self.seen.copy_(torch.from_numpy(seen > 0))
        mean_frame = counts / seen.clip(min=1)
        self.flux.fill_(mean_frame.sum())
        self.shares.copy_(torch.from_numpy(mean_frame / max(mean_frame.sum(), TINY)))
        for frames, valid in self._batches(train, chosen):
            if self._input == "normalised":
                expected = (valid * mean_frame).sum(axis=(1, 2), keepdims=True)
                frames *= expected / frames.sum(axis=(1, 2), keepdims=True).clip(min=TINY)
            roots += np.sqrt(frames).sum(axis=0, dtype=np.float64)
            squares += frames.sum(axis=0, dtype=np.float64)
        mean = roots / seen.clip(min=1)
        variance = (squares - seen * mean**2).sum() / max(seen.sum(), 1)
        self.root_mean.copy_(torch.from_numpy(mean))
        self.root_spread.fill_(math.sqrt(max(variance, 1e-12)))

    def _flux_of(self, frames: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Returns (n, 1, 1): each frame's counts over the mean frame's, in pixels valid in both."""
        counts, expected = (
            (each * weights).sum((-2, -1), keepdim=True).clamp(min=TINY)
            for each in (frames.clamp(min=0), self.flux * self.shares)
        )
        return counts / expected

    def _batches(
        self, train: Dataset, chosen: NDArray[np.int64]
    ) -> Iterator[tuple[NDArray[np.float32], NDArray[np.bool_]]]:
        names = [name for name in self.fields if name != LABELS]
        for start in range(0, len(chosen), CALIBRATION_BATCH):
            batch = train.read(chosen[start : start + CALIBRATION_BATCH], names)
            valid = batch.get(VALID, np.ones(batch[FRAMES].shape, bool))
            yield batch[FRAMES].astype(np.float32).clip(min=0) * valid, valid

    def _add_layers(self, settings: PtychoNNSettings, rows: int, columns: int) -> None:
        """Adds the layers for a grid of this size, in which each cell covers 8×8 pixels of a
        frame."""
        raise NotImplementedError

    def _logits(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError


class PublishedPtychoNN(PtychoNN):
    """The published architecture. Its state_dict keys are those that plain layers would have."""

    def _add_layers(self, settings: PtychoNNSettings, rows: int, columns: int) -> None:
        width, self.encoder = settings.width, nn.Sequential()
        for before, after in ((1, width), (width, 2 * width), (2 * width, 4 * width)):
            self.encoder.extend([*_pair(nn.Conv2d(before, after, 3, padding=1)), nn.MaxPool2d(2)])
        self.amplitude, self.phase = (_decoder(width, rows, columns) for _ in range(2))
        if settings.init == "he":
            # With torch's default, the signal fades over 13 layers, and the loss stalls for epochs.
            for layer in (*self.encoder, *list(self.amplitude)[:-1], *list(self.phase)[:-1]):
                if isinstance(layer, nn.Conv2d):
                    _init_he(layer)

    def _logits(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        code = self.encoder(images)
        return self.amplitude(code)[:, 0], self.phase(code)[:, 0]


class FastPtychoNN(PtychoNN):
    """Works only on the coarse grid, and predicts only the central half of each side.

    Every far-field pixel depends on every object pixel, so dense layers mix the whole grid.
    """

    MIXING_BLOCKS = 2

    def _add_layers(self, settings: PtychoNNSettings, rows: int, columns: int) -> None:
        def initialised(layer: nn.Conv2d, gain: float = 1.0) -> nn.Conv2d:
            if settings.init == "he":
                _init_he(layer)
            layer.weight.data *= gain
            return layer

        width, narrow = settings.width, math.ceil(settings.width / 2)
        dense, cell = MIXING_PER_WIDTH * width, FRAME_MULTIPLE // 2
        self.stem = initialised(nn.Conv2d(1, width, FRAME_MULTIPLE, FRAME_MULTIPLE), STEM_GAIN)
        self.mixing = Residual(
            nn.Conv2d(width, narrow, 1),
            nn.Flatten(),
            nn.Linear(narrow * rows * columns, dense),
            *(_dense_block(dense) for _ in range(self.MIXING_BLOCKS)),
            nn.Linear(dense, narrow * rows * columns),
            nn.Unflatten(1, (narrow, rows, columns)),
            nn.Conv2d(narrow, width, 1),
        )
        self.local = Residual(
            nn.ReLU(),
            initialised(nn.Conv2d(width, width, 3, padding=1)),
            nn.ReLU(),
            initialised(nn.Conv2d(width, width, 3, padding=1), BRANCH_GAIN),
        )
        self.head = nn.Sequential(
            nn.ReLU(),
            initialised(nn.Conv2d(width, 2 * cell**2, 3, padding=1), HEAD_GAIN),
            nn.PixelShuffle(cell),
        )

    def _logits(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        both = self.head(self.local(self.mixing(self.stem(images))))
        return both[:, 0], both[:, 1]


class SeparablePtychoNN(FastPtychoNN):
    """The fast design, after a linear transform of the frame's rows and columns.

    With a defocused probe a frame is a hologram, which that transform learns to bring into focus
    and onto the output's grid. Fine detail then need not pass through the narrow dense layers.
    """

    MIXING_BLOCKS = 0

    def _add_layers(self, settings: PtychoNNSettings, rows: int, columns: int) -> None:
        super()._add_layers(settings, rows, columns)
        self.transform = Separable(FRAME_MULTIPLE * rows, FRAME_MULTIPLE * columns)

    def _logits(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        both = self.head(self.local(self.mixing(blockwise(self.stem, self.transform(images)))))
        return both[:, 0], both[:, 1]


def _uncalibrated(frame_shape: tuple[int, ...]) -> Weights:
    return {
        "seen": torch.ones(frame_shape),
        "shares": torch.ones(frame_shape) / math.prod(frame_shape),
        "flux": torch.ones(()),
        "root_mean": torch.zeros(frame_shape),
        "root_spread": torch.ones(()),
        "phase_offset": torch.zeros(()),
        "amplitude_scale": torch.ones(()),
    }


def from_version_1(model: dict[str, Any], weights: Weights) -> tuple[dict[str, Any], Weights]:
    """Upgrades a version 1 model file's settings and weights, so that it predicts the same."""
    weights = _uncalibrated(tuple(weights["root_mean"].shape)) | weights
    shares = weights["root_mean"].square()
    weights["shares"] = shares / shares.sum().clamp(min=TINY)
    return model | {"phase": "absolute"}, weights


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
    back.weight.data *= BRANCH_GAIN
    return Residual(nn.LayerNorm(size), wider, nn.GELU(), back)


def _init_he(layer: nn.Conv2d) -> None:
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.get_parameter("bias"))


def build(settings: PtychoNNSettings, shapes: Mapping[str, tuple[int, ...]]) -> PtychoNN:
    designs = {"fast": FastPtychoNN, "separable": SeparablePtychoNN, "published": PublishedPtychoNN}
    return designs[settings.design](settings, shapes[FRAMES], has_masks=VALID in shapes)
