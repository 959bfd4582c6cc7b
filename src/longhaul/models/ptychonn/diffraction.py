"""Far-field diffraction in torch: from an object and a probe to a batch of frames.

In this module a frame holds √counts, with its zero frequency in the corner. FFTs are orthonormal.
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
        return self.read(self.numbers[rows]).to(self.device)

    def only(self, rows: Indices) -> Self:
        return replace(self, numbers=self.numbers[rows])

    def in_memory(self) -> "Frames":
        return Frames.held(self.read(self.numbers), self.device)


def validity(magnitudes: torch.Tensor) -> torch.Tensor:
    """Returns 1 at valid pixels and 0 at missing ones. Arithmetic is faster than a comparison."""
    return magnitudes.clamp(max=0).add_(1)


def power(waves: torch.Tensor) -> torch.Tensor:
    """|waves|², in a third of the time that `abs` takes."""
    return torch.addcmul(waves.real.square(), waves.imag, waves.imag)


def over_modes(values: torch.Tensor) -> torch.Tensor:
    """Sums (n, modes, rows, columns) over the modes."""
    return values[:, 0] if values.shape[1] == 1 else values.sum(1)


def far_field(waves: torch.Tensor) -> torch.Tensor:
    spectrum: torch.Tensor = torch.fft.fft2(waves, norm="ortho")
    return spectrum


def near_field(spectra: torch.Tensor) -> torch.Tensor:
    waves: torch.Tensor = torch.fft.ifft2(spectra, norm="ortho")
    return waves


def phase_ramps(shifts: NDArray[np.float64], like: torch.Tensor) -> torch.Tensor:
    """Returns (n, 1, rows, columns) Fourier-space factors that shift a wave by `shifts` (n, 2)."""
    down, across = (
        torch.from_numpy(
            np.exp(-2j * math.pi * np.outer(shifts[:, axis], np.fft.fftfreq(side)))
        ).to(like)
        for axis, side in enumerate(like.shape[-2:])
    )
    return down[:, None, :, None] * across[:, None, None, :]
