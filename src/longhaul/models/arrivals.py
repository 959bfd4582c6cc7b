"""Queues a scan's frames and positions, either of which may arrive first."""

from collections import deque
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from longhaul.errors import LonghaulError
from longhaul.prepare.step import describe


class _Queue:
    """Rows of arrays, first in and first out."""

    def __init__(self) -> None:
        self.pieces: deque[NDArray[Any]] = deque()
        self.count = 0

    def first(self, count: int) -> NDArray[Any]:
        found = []
        for piece in self.pieces:
            found.append(piece[:count])
            if not (count := count - len(found[-1])):
                break
        return found[0] if len(found) == 1 else np.concatenate(found)

    def drop(self, count: int) -> None:
        self.count -= count
        while count:
            piece = self.pieces.popleft()
            if len(piece) > count:
                self.pieces.appendleft(piece[count:])
            count -= min(count, len(piece))


class Arrivals:
    def __init__(self, frame_shape: tuple[int, ...]) -> None:
        """Frames must have this shape or, if it is empty, the first one's."""
        self._queues, self._frame_shape = (_Queue(), _Queue()), frame_shape

    def __len__(self) -> int:
        """The number of frames that have their position."""
        return min(queue.count for queue in self._queues)

    def add(self, frames: ArrayLike | None, positions: ArrayLike | None) -> None:
        """Takes copies, since a detector may reuse its buffer. After an error, it takes neither."""
        stack = None if frames is None else _stack("frames", frames, self._frame_shape, 2)
        pairs = None if positions is None else _stack("positions", positions, (2,), 1).astype(float)
        self._frame_shape = self._frame_shape if stack is None else stack.shape[1:]
        for queue, rows in zip(self._queues, (stack, pairs), strict=True):
            if rows is not None and len(rows):
                queue.pieces.append(rows)
                queue.count += len(rows)

    def first(self, count: int) -> tuple[NDArray[Any], NDArray[np.float64]]:
        return self._queues[0].first(count), self._queues[1].first(count)

    def drop(self, count: int) -> None:
        for queue in self._queues:
            queue.drop(count)

    def put_back(self, frames: NDArray[Any], positions: NDArray[np.float64]) -> None:
        for queue, rows in zip(self._queues, (frames, positions), strict=True):
            queue.pieces.appendleft(rows)
            queue.count += len(rows)


def _stack(name: str, given: ArrayLike, shape: tuple[int, ...], rank: int) -> NDArray[Any]:
    values = np.array(given, ndmin=rank + 1)
    is_misshapen = values.ndim != rank + 1 or values.shape[1:] != (shape or values.shape[1:])
    if is_misshapen or values.dtype.kind not in "iuf":
        wanted = describe(shape) if shape else "rows × columns"
        raise LonghaulError(
            f"The model takes {name} of {wanted} real numbers each, and these are {values.dtype} "
            f"of {describe(values.shape)}. Give it such {name}, one or a stack."
        )
    return values
