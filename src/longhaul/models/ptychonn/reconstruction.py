"""The result of an iterative reconstruction, and its file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longhaul import durable
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.orientations import AS_STATED, Orientation
from longhaul.store.versions import stamp, unstamp

FILE, FIGURE = "reconstruction.npz", "labels.png"
VERSION = 2


@dataclass(frozen=True)
class Reconstruction:
    """A centred frame is Σ|fftshift(fft2(patch × mode))|², with an orthonormal transform."""

    image: NDArray[np.complex64]
    canvas: Canvas  # where the image lies in the scan
    probe: NDArray[np.complex64]  # (modes, rows, columns), centred
    frames: NDArray[np.int64]  # the indices of the frames that were used, ascending
    positions: NDArray[np.float64]  # (n, 2): their refined positions
    orientation: Orientation  # of those positions, relative to the stated ones
    valid: NDArray[np.bool_]  # (rows, columns): the pixels that any of the frames measured
    errors: NDArray[np.float64]  # for each pass, Σ(|Ψ| − √I)² / ΣI

    @property
    def frame_shape(self) -> tuple[int, ...]:
        return self.probe.shape[1:]

    def save(self, path: Path, guard: Callable[[], None]) -> None:
        arrays: dict[str, Any] = stamp("reconstruction", VERSION) | vars(self)
        arrays |= {
            "origin": arrays.pop("canvas").origin,
            "probe": self.probe[0],
            "modes": self.probe,
        }
        with durable.replacing(path, guard) as aside, aside.open("wb") as stream:
            np.savez(stream, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        """Version 1 had one mode, and used all frames at their stated positions."""
        with np.load(path) as stored:
            record = unstamp(
                {name: stored[name][()] for name in stored}, "reconstruction", VERSION, path
            )
        (top, left), probe = record["origin"].tolist(), record["probe"]
        row, column = map(int, record.get("orientation", AS_STATED))
        return cls(
            record["image"],
            Canvas((top, left), record["image"].shape),
            record.get("modes", probe[np.newaxis]),
            record.get("frames", np.arange(len(record["positions"]))),
            record["positions"],
            (row, column),
            record.get("valid", np.ones(probe.shape, bool)),
            record["errors"],
        )
