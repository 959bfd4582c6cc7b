"""Far-field diffraction in torch: from an object and a probe to a batch of frames.

In here a frame has its zero frequency in the corner, and holds √counts. Transforms are orthonormal.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

Indices = NDArray[np.int64]
# A magnitude cannot be negative, so this marks a pixel that measured nothing.
MISSING = -1.0


def magnitudes_of(counts: NDArray[Any], valid: NDArray[np.bool_] | None) -> torch.Tensor:
    """From centred frames (n, rows, columns)."""
    roots = np.sqrt(counts.astype(np.float32).clip(min=0))
    if valid is not None:
        roots[~valid] = MISSING
    return torch.from_numpy(np.fft.ifftshift(roots, axes=(1, 2)))


def filled(values: NDArray[Any], gaps: NDArray[np.bool_]) -> NDArray[Any]:
    """Each pixel in a gap takes the value of the nearest that is not."""
    nearest = ndimage.distance_transform_edt(gaps, return_distances=False, return_indices=True)
    return np.asarray(values[tuple(nearest)])


def is_in_corners(mean_frame: NDArray[Any]) -> bool:
    """Whether the frames that were taken for centred had their beam in the corners instead."""
    middle = tuple(slice(n // 4, n - n // 4) for n in mean_frame.shape)
    return bool(mean_frame[middle].sum() > 1.5 * np.fft.fftshift(mean_frame)[middle].sum())


@dataclass(frozen=True)
class Frames:
    """Measured frames, wherever they lie. `read` gives their magnitudes by their numbers."""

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
        return self.read(self.numbers[rows]).to(self.device)

    def only(self, rows: Indices) -> Self:
        return replace(self, numbers=self.numbers[rows])

    def in_memory(self) -> "Frames":
        return Frames.held(self.read(self.numbers), self.device)


def validity(magnitudes: torch.Tensor) -> torch.Tensor:
    """1 at a valid pixel, and 0 at a missing one. Arithmetic is faster than a comparison."""
    return magnitudes.clamp(max=0).add_(1)


def power(waves: torch.Tensor) -> torch.Tensor:
    """|waves|², in a third of the time that `abs` takes."""
    return torch.addcmul(waves.real.square(), waves.imag, waves.imag)


def over_modes(values: torch.Tensor) -> torch.Tensor:
    """The sum of (n, modes, rows, columns) over its modes."""
    return values[:, 0] if values.shape[1] == 1 else values.sum(1)


def far_field(waves: torch.Tensor) -> torch.Tensor:
    spectrum: torch.Tensor = torch.fft.fft2(waves, norm="ortho")
    return spectrum


def near_field(spectra: torch.Tensor) -> torch.Tensor:
    waves: torch.Tensor = torch.fft.ifft2(spectra, norm="ortho")
    return waves


def phase_ramps(shifts: NDArray[np.float64], like: torch.Tensor) -> torch.Tensor:
    """(n, 1, rows, columns): the factors of a far field that move its wave by shifts (n, 2)."""
    down, across = (
        torch.from_numpy(
            np.exp(-2j * math.pi * np.outer(shifts[:, axis], np.fft.fftfreq(side)))
        ).to(like)
        for axis, side in enumerate(like.shape[-2:])
    )
    return down[:, None, :, None] * across[:, None, None, :]
