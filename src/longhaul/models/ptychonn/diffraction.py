"""Measured frames, as the iterative solver reads them.

In this module a frame holds √counts, with its zero frequency in the corner.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

Indices = NDArray[np.int64]
# A magnitude cannot be negative, so this marks a missing pixel.
MISSING = -1.0


def magnitudes_of(counts: NDArray[Any], valid: NDArray[np.bool_] | None) -> torch.Tensor:
    """Converts centred counts (n, rows, columns) to float32 magnitudes in this module's layout."""
    roots = np.sqrt(counts.astype(np.float32).clip(min=0))
    if valid is not None:
        roots[~valid] = MISSING
    return torch.from_numpy(np.fft.ifftshift(roots, axes=(1, 2)))


def filled(values: NDArray[Any], gaps: NDArray[np.bool_]) -> NDArray[Any]:
    """Fills each pixel in `gaps` with the nearest value outside them."""
    nearest = ndimage.distance_transform_edt(gaps, return_distances=False, return_indices=True)
    return np.asarray(values[tuple(nearest)])


def is_in_corners(mean_frame: NDArray[Any]) -> bool:
    """Returns whether frames that were assumed to be centred had their beam in the corners."""
    middle = tuple(slice(n // 4, n - n // 4) for n in mean_frame.shape)
    return bool(mean_frame[middle].sum() > 1.5 * np.fft.fftshift(mean_frame)[middle].sum())


def uploaded(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copies to the device without waiting for it, which takes pinned memory."""
    return (values.pin_memory() if device.type == "cuda" else values).to(device, non_blocking=True)


@dataclass(frozen=True)
class Frames:
    """A view of measured frames, in memory or on disk.

    `read` returns magnitudes by frame number.
    """

    read: Callable[[Indices], torch.Tensor]
    numbers: Indices
    shape: tuple[int, int]
    device: torch.device

    @classmethod
    def held(cls, magnitudes: torch.Tensor, device: torch.device) -> Self:
        count, rows, columns = magnitudes.shape
        return cls(
            lambda numbers: magnitudes.index_select(0, torch.from_numpy(numbers)),
            np.arange(count),
            (rows, columns),
            device,
        )

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, rows: Indices | slice) -> torch.Tensor:
        return uploaded(self.read(self.numbers[rows]), self.device)

    def only(self, rows: Indices) -> Self:
        return replace(self, numbers=self.numbers[rows])

    def in_memory(self) -> "Frames":
        return Frames.held(self.read(self.numbers), self.device)


def validity(magnitudes: torch.Tensor) -> torch.Tensor:
    """Returns 1 at valid pixels and 0 at missing ones. Arithmetic is faster than a comparison."""
    return magnitudes.clamp(max=0).add_(1)
