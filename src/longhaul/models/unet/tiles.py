"""Cuts an image into overlapping tiles, and stitches their predictions together."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Tiling:
    """Each pixel comes from the tile whose centre is nearest.

    An image that is smaller than a tile is centred and zero-padded, as in training.
    """

    def __init__(self, shape: Sequence[int], tile: Sequence[int], overlap: float) -> None:
        self.shape, self._tile = tuple(shape), tuple(tile)
        axes = (_along(*sides, overlap) for sides in zip(shape, tile, strict=True))
        self._places = list(itertools.product(*axes))

    def __len__(self) -> int:
        return len(self._places)

    def cut(self, image: NDArray[Any], number: int) -> NDArray[Any]:
        """One tile of an image (..., H, W)."""
        tile = np.zeros((*image.shape[:-2], *self._tile), image.dtype)
        (top, _), (left, _) = self._places[number]
        height, width = self._tile
        seen = image[..., max(top, 0) : top + height, max(left, 0) : left + width]
        tile[..., max(-top, 0) :, max(-left, 0) :][..., : seen.shape[-2], : seen.shape[-1]] = seen
        return tile

    def paste(self, tile: NDArray[Any], number: int, image: NDArray[Any]) -> None:
        """Writes into `image` the pixels for which this tile is the nearest."""
        (top, rows), (left, columns) = self._places[number]
        image[..., rows, columns] = tile[
            ..., rows.start - top : rows.stop - top, columns.start - left : columns.stop - left
        ]


def _along(length: int, side: int, overlap: float) -> list[tuple[int, slice]]:
    """Each tile's start on one axis, and the pixels that are taken from it."""
    if length <= side:
        return [(-((side - length) // 2), slice(0, length))]
    steps = math.ceil((length - side) / max(side - math.ceil(side * overlap), 1))
    starts = [(length - side) * step // steps for step in range(steps + 1)]
    seams = [0, *((one + side + other) // 2 for one, other in itertools.pairwise(starts)), length]
    return list(zip(starts, itertools.starmap(slice, itertools.pairwise(seams)), strict=True))
