"""The eight possible orientations of a scan's axes relative to the detector's.

An orientation is written like `axes`: for the row and then the column, the stated axis that
supplies it, counted from 1, with its sign.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Orientation = tuple[int, int]

AS_STATED: Orientation = (1, 2)
REVERSED: Orientation = (-1, -2)
# Frames that fit one of these also fit its reverse, with the conjugate of the object and the probe.
UP_TO_REVERSAL: tuple[Orientation, ...] = (AS_STATED, (2, 1), (1, -2), (2, -1))


def reversal(orientation: Orientation) -> Orientation:
    return -orientation[0], -orientation[1]


ORIENTATIONS = (*UP_TO_REVERSAL, *map(reversal, UP_TO_REVERSAL))


def oriented(positions: NDArray[Any], orientation: Orientation) -> NDArray[np.float64]:
    return np.asarray(positions[:, np.abs(orientation) - 1] * np.sign(orientation), np.float64)


def as_stated(positions: NDArray[Any], orientation: Orientation) -> NDArray[np.float64]:
    """Undoes `oriented`."""
    return np.asarray((positions * np.sign(orientation))[:, np.abs(orientation) - 1], np.float64)


def format_orientation(orientation: Orientation) -> str:
    """Formats an orientation in terms of the stated axes, such as "(column, -row)"."""
    names = ("-" * (axis < 0) + ("row", "column")[abs(axis) - 1] for axis in orientation)
    return f"({', '.join(names)})"
