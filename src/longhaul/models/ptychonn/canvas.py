"""Places images and patches in a scan's coordinates.

A position is (row, column), rounded to the nearest pixel. It corresponds to pixel size // 2 of its
patch, which is where a centred Fourier transform has its origin.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import torch

Size = tuple[int, ...]
Patches = TypeVar("Patches", NDArray[Any], "torch.Tensor")


def nearest(positions: NDArray[np.float64]) -> NDArray[np.int64]:
    # Not np.round, whose ties go to even and would space half-pixel rasters unevenly.
    return np.floor(positions + 0.5).astype(np.int64)


def corners_of(positions: NDArray[np.float64], size: Size) -> NDArray[np.int64]:
    """The position (n, 2) of each patch's pixel [0, 0]."""
    return np.asarray(nearest(positions) - np.array(size) // 2)


def central(patches: Patches, size: Size) -> Patches:
    """Crops patches (…, rows, columns) to the central `size` pixels."""
    top, left = np.array(patches.shape[-2:]) // 2 - np.array(size) // 2
    return patches[..., top : top + size[0], left : left + size[1]]


@dataclass(frozen=True)
class Canvas:
    """A rectangle of pixels. `origin` is the position of its pixel [0, 0]."""

    origin: tuple[int, int]
    shape: tuple[int, int]

    @classmethod
    def around(cls, positions: NDArray[np.float64], size: Size) -> Self:
        """Returns the smallest canvas that holds a patch at each of the positions (n, 2)."""
        corners = corners_of(positions, size)
        (top, left), (bottom, right) = corners.min(axis=0), corners.max(axis=0) + size
        return cls((int(top), int(left)), (int(bottom - top), int(right - left)))

    def joined(self, other: "Canvas") -> "Canvas":
        """Returns the smallest canvas that holds both."""
        top, left = np.minimum(self.origin, other.origin).tolist()
        bottom, right = np.maximum(self.end, other.end).tolist()
        return Canvas((top, left), (bottom - top, right - left))

    def overlap(self, other: "Canvas") -> "Canvas":
        """Returns the part that both hold, which may be empty."""
        top, left = low = np.maximum(self.origin, other.origin).tolist()
        rows, columns = (np.minimum(self.end, other.end) - low).clip(min=0).tolist()
        return Canvas((top, left), (rows, columns))

    def window_of(self, part: "Canvas") -> tuple[slice, slice]:
        top, left = part.origin[0] - self.origin[0], part.origin[1] - self.origin[1]
        return slice(top, top + part.shape[0]), slice(left, left + part.shape[1])

    @property
    def end(self) -> NDArray[np.int64]:
        """The position just past its last pixel."""
        return np.asarray(np.add(self.origin, self.shape))

    def windows(self, positions: NDArray[np.float64], size: Size) -> list[tuple[slice, slice]]:
        corners = corners_of(positions, size) - self.origin
        return [(slice(r, r + size[0]), slice(c, c + size[1])) for r, c in corners.tolist()]

    def holds(self, positions: NDArray[np.float64], size: Size) -> NDArray[np.bool_]:
        corners = corners_of(positions, size) - self.origin
        return np.asarray(((corners >= 0) & (corners + size <= self.shape)).all(axis=1))

    def covered(self, positions: NDArray[np.float64], size: Size) -> NDArray[np.bool_]:
        """Returns a mask of the pixels under any patch. Patches may overhang the canvas."""
        mask = np.zeros(self.shape, bool)
        for window in self.windows(positions, size):
            mask[tuple(slice(max(w.start, 0), max(w.stop, 0)) for w in window)] = True
        return mask

    def take(self, image: NDArray[Any], source_canvas: "Canvas", fill: float = 0) -> NDArray[Any]:
        """Copies an image from `source_canvas` onto this one, with `fill` where they do not
        overlap."""
        taken, shared = np.full(self.shape, fill, image.dtype), self.overlap(source_canvas)
        taken[self.window_of(shared)] = image[source_canvas.window_of(shared)]
        return taken
