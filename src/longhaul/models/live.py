"""The interface of a model that stitches a scan while its frames arrive."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, Protocol

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from longhaul.formats.members import Files
from longhaul.models.request import Infer, Request
from longhaul.models.resumable_batches import Arrays, ResumableBatches
from longhaul.models.settings import ModelSettings
from longhaul.prepare.in_place import InPlaceDataset
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import Batch
from longhaul.prepare.step import Context, Maker, Transform
from longhaul.shards import Dataset
from longhaul.training.model import Model


@dataclass(frozen=True)
class LiveRequest(Generic[Infer]):
    """The argument of a model's `live`."""

    model: ModelSettings
    settings: Infer
    network: Model
    device: torch.device
    trained_on: Origin
    origin: Origin  # of the raw scan, as far as it is known before its frames
    # The training's steps. The first `measured` give the frames that an image is checked against.
    steps: Sequence[Transform]
    measured: int
    masked: NDArray[np.bool_] | None = None  # the detector's bad pixels, (rows, columns)
    saturation: float | None = None  # the lowest value that is not a valid count

    def transformed(self, batch: Batch, start: int, stop: int | None = None) -> Batch:
        for step in self.steps[start:stop]:
            batch = step(batch)
        return batch

    def dataset(self, read: Maker, count: int, steps: int | None = None) -> Dataset:
        """The samples that `read` gives, which have been through so many steps, or all."""
        known = {"grid": (count,), "frame_steps": self.trained_on.frame_steps[:steps]}
        origin = self.origin.model_copy(update=known)
        return InPlaceDataset(read, origin, (), Context(Files("", {}), {}))

    def inference(
        self,
        name: str,
        samples: Dataset,
        measured: Dataset | None,
        folder: Path,
        batches: ResumableBatches,
        guard: Callable[[], None] = lambda: None,
    ) -> Request[Infer]:
        """The request that the `infer` stage would make for these samples."""
        origin = Origin(**samples.attributes, geometry=self.origin.geometry)
        return Request(
            experiment=name,
            dataset=name,
            settings=self.settings,
            network=self.network,
            device=self.device,
            trained_on=self.trained_on,
            samples=samples,
            measured=measured,
            origin=origin,
            splits=None,
            tasks={},
            folder=folder,
            batches=batches,
            guard=guard,
        )


@dataclass(frozen=True)
class Preview:
    """Images by quantity, with NaN where nothing was scanned. They may be subsampled."""

    images: Arrays
    shape: tuple[int, int]  # at full resolution


@dataclass(frozen=True)
class Fit:
    """How well the image explains the latest frames. Above `limit`, it should not be trusted."""

    misfit: float
    limit: float
    warnings: list[str]


class LiveImage(Protocol):
    """Its images do not depend on how the frames are grouped as they are added."""

    def __init__(self, request: LiveRequest[Any]) -> None: ...

    @property
    def count(self) -> int:
        """The number of frames that were added with their positions."""

    def add(self, frames: ArrayLike | None = None, positions: ArrayLike | None = None) -> None:
        """Adds the next raw frames (n, rows, columns), the next positions (m, 2), or both."""

    def preview(self, max_px: int | None = None) -> Preview | None:
        """Returns the images quickly and unchecked, or None if there are none yet."""

    def image(self) -> Any:
        """Returns the full image. Raises if it does not fit the frames."""

    def fit_later(self) -> Callable[[], Fit] | None:
        """Returns a function that measures the fit as it is now, and may run in another thread."""

    def state(self) -> tuple[int, Arrays]:
        """Returns a copy of what `restore` needs, and its number of frames, which may be fewer."""

    def restore(self, state: Arrays) -> None:
        """Continues from a state. `count` then says which frame comes next."""

    @staticmethod
    def finish(request: Request[Any]) -> list[Path]:
        """Writes the results of the finished scan, as the model's `infer` does."""
