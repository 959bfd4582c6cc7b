"""The result of an iterative reconstruction, and its file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from longhaul import durable
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.store.versions import stamp, unstamp

FILE = "reconstruction.npz"
VERSION = 1


@dataclass(frozen=True)
class Reconstruction:
    """A centred frame is |fftshift(fft2(patch × probe))|², with an orthonormal transform."""

    image: NDArray[np.complex64]
    probe: NDArray[np.complex64]  # centred, and as large as a frame
    positions: NDArray[np.float64]  # (n, 2), of the frames that it was made from
    errors: NDArray[np.float64]  # for each pass, Σ(|Ψ| − √I)² / ΣI

    @property
    def canvas(self) -> Canvas:
        return Canvas.around(self.positions, self.probe.shape)

    def save(self, path: Path, guard: Callable[[], None]) -> None:
        arrays: dict[str, Any] = stamp("reconstruction", VERSION) | vars(self)
        with durable.replacing(path, guard) as aside, aside.open("wb") as stream:
            np.savez(stream, origin=self.canvas.origin, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as stored:
            record = {name: stored[name][()] for name in stored if name != "origin"}
        return cls(**unstamp(record, "reconstruction", VERSION, path))
