"""Stitches a scan whose extent is not known yet, into tiles.

Tiles are added as the scan grows, and shared with snapshots until they are next written to. So no
step copies the whole image. The sums are those of a `Stitcher`, bit for bit.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn.canvas import Canvas, Size, corners_of
from longhaul.models.ptychonn.stitching import SUMS, Picture, Stitcher, terms_of

TILE_PX = 256

# A tile's row and column. Tile (0, 0) starts at the position (0, 0).
Index = tuple[int, int]
Tile = NDArray[np.complex64]
Window = tuple[slice, slice]


class TiledStitcher:
    def __init__(self, size: Size) -> None:
        self._size = size
        # The smallest that holds all the patches.
        self.canvas: Canvas | None = None
        # Those that a snapshot shares are read-only.
        self._tiles: dict[Index, Tile] = {}

    def canvas_with(self, positions: NDArray[Any]) -> Canvas:
        added = Canvas.around(positions, self._size)
        return self.canvas.joined(added) if self.canvas else added

    def add(self, amplitude: NDArray[Any], phase: NDArray[Any], positions: NDArray[Any]) -> None:
        if not len(positions):
            return
        self.canvas, corners = self.canvas_with(positions), corners_of(positions, self._size)
        terms = terms_of(amplitude, phase, self._size)
        for each, corner in zip(terms, corners.tolist(), strict=True):
            for index, in_tile, in_patch in _parts(corner, self._size):
                self._writable(index)[:, *in_tile] += each[:, *in_patch]

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Undoes what is added within the block."""
        before = self.canvas, self._snapshot()
        try:
            yield
        finally:
            self.canvas, self._tiles = before

    def on(self, canvas: Canvas) -> Stitcher:
        """Returns a copy on that canvas, which may be smaller or larger."""
        copy = Stitcher(canvas, self._size)
        self._fill(copy.sums, canvas, 1)
        return copy

    def thumbnail(self, step: int) -> Picture:
        """Averages the patches at every `step`th pixel. The phase is wrapped around its mean."""
        assert self.canvas
        totals, units = sums = np.zeros((2, *(-(-n // step) for n in self.canvas.shape)), "c8")
        self._fill(sums, self.canvas, step)
        counts = np.where(totals.imag > 0, totals.imag, np.float32(np.nan))
        mean = np.angle(units.sum())
        return Picture(
            totals.real / counts, np.angle(units * np.exp(-1j * mean)) + mean + 0 * counts
        )

    def state(self) -> dict[str, NDArray[Any]]:
        """Returns arrays that later additions do not change."""
        assert self.canvas
        tiles = self._snapshot()
        return {f"tile_{number}": tile for number, tile in enumerate(tiles.values())} | {
            "tiles": np.array(list(tiles)),
            "canvas": np.array([self.canvas.origin, self.canvas.shape]),
        }

    @classmethod
    def restored(cls, size: Size, state: Mapping[str, NDArray[Any]]) -> Self:
        stitcher = cls(size)
        stitcher.canvas = Canvas(*map(tuple, state["canvas"].tolist()))
        for number, (row, column) in enumerate(state["tiles"].tolist()):
            stitcher._tiles[row, column] = state[f"tile_{number}"]
        stitcher._snapshot()  # The state still shares them.
        return stitcher

    def _snapshot(self) -> dict[Index, Tile]:
        for tile in self._tiles.values():
            tile.flags.writeable = False
        return dict(self._tiles)

    def _writable(self, index: Index) -> Tile:
        if (tile := self._tiles.get(index)) is None:
            tile = self._tiles[index] = np.zeros((SUMS, TILE_PX, TILE_PX), np.complex64)
        elif not tile.flags.writeable:
            tile = self._tiles[index] = tile.copy()
        return tile

    def _fill(self, sums: NDArray[np.complex64], canvas: Canvas, step: int) -> None:
        """Copies the first `len(sums)` sums at every `step`th pixel of the canvas."""
        for index, in_tile, in_sums in _parts(canvas.origin, canvas.shape, step):
            if (tile := self._tiles.get(index)) is not None:
                sums[:, *in_sums] = tile[: len(sums), *in_tile]


def _parts(origin: Size, shape: Size, step: int = 1) -> Iterator[tuple[Index, Window, Window]]:
    """Yields each tile under a rectangle. With it come the rectangle's every `step`th pixel, as
    windows of the tile and of an array of those pixels."""
    (top, down), (left, across) = divmod(origin[0], TILE_PX), divmod(origin[1], TILE_PX)
    for row, tile_rows, rows in _spans(down, shape[0], step):
        for column, tile_columns, columns in _spans(across, shape[1], step):
            yield (top + row, left + column), (tile_rows, tile_columns), (rows, columns)


@lru_cache(4 * TILE_PX)
def _spans(start: int, length: int, step: int) -> list[tuple[int, slice, slice]]:
    """`_parts`, along one axis."""
    spans, done, total = [], 0, -(-length // step)
    while done < total:
        number, first = divmod(start + done * step, TILE_PX)
        count = min(-(-(TILE_PX - first) // step), total - done)
        spans.append((number, slice(first, first + count * step, step), slice(done, done + count)))
        done += count
    return spans
