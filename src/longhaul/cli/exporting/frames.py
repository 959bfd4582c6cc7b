"""The general steps on frames, rewritten as float32 torch modules so that they can be exported."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from longhaul.prepare.detector import SENTINELS, Detector
from longhaul.prepare.images import MIN_VALID_FRACTION, Bin, Cast, Crop, FftShift, Resize, Threshold
from longhaul.prepare.resampling import resize
from longhaul.prepare.step import FieldStep

LARGEST = float(np.finfo(np.float32).max)


def can_trace(step: FieldStep) -> bool:
    if isinstance(step, Cast):
        return np.dtype(step.dtype).kind != "c"
    return isinstance(step, Crop | Bin | Resize | FftShift | Threshold)


class FrameSteps(nn.Module):
    """Maps a batch of raw frames of `shape` to prepared frames and a mask of their valid pixels."""

    def __init__(
        self, steps: Sequence[FieldStep], shape: tuple[int, ...], detector: Detector | None
    ) -> None:
        super().__init__()
        self.screen = detector and _Screened(detector, shape)
        self.layers = nn.ModuleList()
        frames = np.zeros((1, *shape), np.float32)
        for step in steps:
            after = step.apply(frames)
            self.layers.append(_layer(step, frames.shape[1:], frames.dtype))
            frames = after

    def forward(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        frames, valid = self.screen(frames) if self.screen else (frames, None)
        for layer in self.layers:
            before, frames = frames, layer(frames)
            if valid is not None and isinstance(layer, _Thresholded):
                valid = valid & (before <= layer.high)
            elif valid is not None and not isinstance(layer, _Rounded):
                shares = 1 - layer((~valid).float()) / layer(torch.ones(1, *valid.shape[1:]))
                valid = shares >= MIN_VALID_FRACTION
                frames = (frames / shares.clamp(min=MIN_VALID_FRACTION)).masked_fill(~valid, 0)
        return frames, valid


class _Screened(nn.Module):
    """As `Detector.screened`."""

    def __init__(self, detector: Detector, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.good = nn.Buffer(torch.from_numpy(detector.valid(np.zeros((1, *shape)))))
        self.lowest = 0.0 if detector.marks_by_sign else -LARGEST
        self.saturation = min(detector.saturation or LARGEST, LARGEST)

    def forward(self, frames: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # NaN passes no comparison.
        valid = self.good & (frames >= self.lowest) & (frames < self.saturation)
        for first, last in SENTINELS:
            valid = valid & ((frames < float(first)) | (frames > float(last)))
        valid = valid & (frames.masked_fill(~valid, 0).amax((-2, -1), keepdim=True) > 0)
        return frames.masked_fill(~valid, 0), valid


def _layer(step: FieldStep, shape: tuple[int, ...], dtype: np.dtype[Any]) -> nn.Module:
    image = shape[-2:]
    match step:
        case Crop() | FftShift():
            return _Picked(step, image)
        case Bin():
            return _Binned(shape, step.factor)
        case Resize():
            return _Resized(image, step.size)
        case Threshold():
            return _Thresholded(step, dtype)
        case Cast():
            return _Rounded(np.dtype(step.dtype))
    raise NotImplementedError(step.step)


class _Picked(nn.Module):
    """A step that only selects rows and columns. Applying it to their indices shows which."""

    def __init__(self, step: FieldStep, image: tuple[int, ...]) -> None:
        super().__init__()
        rows, columns = step.apply(np.indices(image))
        self.rows = nn.Buffer(torch.tensor(rows[:, 0]))
        self.columns = nn.Buffer(torch.tensor(columns[0]))

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return frames.index_select(-2, self.rows).index_select(-1, self.columns)


class _Binned(nn.Module):
    def __init__(self, shape: tuple[int, ...], factor: tuple[int, int]) -> None:
        super().__init__()
        (*others, rows, columns), (down, across) = shape, factor
        self.blocks = (*others, rows // down, down, columns // across, across)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return frames.reshape(-1, *self.blocks).sum((-3, -1))


class _Resized(nn.Module):
    """Resizing is linear, so resizing an identity matrix gives its matrix for that axis."""

    def __init__(self, image: tuple[int, ...], size: tuple[int, int]) -> None:
        super().__init__()
        rows, columns = image
        self.down = nn.Buffer(torch.tensor(resize(np.eye(rows), (size[0], rows))).float())
        self.across = nn.Buffer(torch.tensor(resize(np.eye(columns), (columns, size[1]))).float())

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.down @ frames @ self.across


class _Thresholded(nn.Module):
    def __init__(self, step: Threshold, dtype: np.dtype[Any]) -> None:
        super().__init__()
        limits = [
            -np.inf if step.below is None else step.below,
            np.inf if step.above is None else step.above,
        ]
        # NumPy compares in the frames' own precision.
        with np.errstate(over="ignore"):
            rounded = np.array(limits, np.float16 if dtype == np.float16 else np.float32)
        self.low, self.high = map(float, rounded)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return frames.masked_fill((frames < self.low) | (frames > self.high), 0)


class _Rounded(nn.Module):
    """`cast`. A graph cannot raise an error for a value out of range, so it clamps the value."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        super().__init__()
        self.is_whole, self.is_half = dtype.kind in "iu", bool(dtype == np.float16)
        limits = np.iinfo(dtype) if self.is_whole else np.finfo(np.float16)
        self.low, self.high = float(limits.min), float(limits.max)

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        if not (self.is_whole or self.is_half):
            return frames
        frames = frames.clamp(self.low, self.high)
        return frames.round() if self.is_whole else frames.half().float()
