"""The built-in frame steps again, in torch, where they can be traced. All work in float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from longhaul.prepare.images import Bin, Cast, Crop, FftShift, Resize, Threshold
from longhaul.prepare.resampling import resize
from longhaul.prepare.step import FieldStep


def can_trace(step: FieldStep) -> bool:
    if isinstance(step, Cast):
        return np.dtype(step.dtype).kind != "c"
    return isinstance(step, Crop | Bin | Resize | FftShift | Threshold)


def traceable(steps: Sequence[FieldStep], shape: tuple[int, ...]) -> nn.Sequential:
    """What those steps do to a stack of frames, each of that shape."""
    layers = nn.Sequential()
    frames = np.zeros((1, *shape), np.float32)
    for step in steps:
        after = step.apply(frames)
        layers.append(_layer(step, frames.shape[1:], frames.dtype))
        frames = after
    return layers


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
    """A step that only moves rows and columns. Running it on their numbers shows where to."""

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
    """Resizing is linear, so what it does to an identity matrix is its matrix for that axis."""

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
    """A graph cannot refuse a value that the type does not hold, so it takes the nearest."""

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
