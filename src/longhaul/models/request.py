"""The argument of a model's `infer` function."""

import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import h5py
import torch

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.models.hooks import ByPosition, DatasetHooks
from longhaul.models.resumable_batches import ResumableBatches
from longhaul.models.settings import InferSettings
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import FRAMES, LABELLED, POSITIONS
from longhaul.shards import Dataset
from longhaul.shards.hdf5 import DeferredErrorFile
from longhaul.training.devices import autocast
from longhaul.training.model import Model

log = logging.getLogger(__name__)

PREDICTIONS, METRICS, FIGURE = "predictions.h5", "metrics.json", "reconstruction.png"
# The figure that a failed task leaves, when its image does not fit the measured data.
REJECTED = "rejected.png"
NOTHING_HELD_OUT = (
    "every pixel of its test frames lies in the window of a frame that trained, so there are no "
    "scores (hold out a wider part of the scan, with a split by region)"
)

Infer = TypeVar("Infer", bound=InferSettings)


@dataclass(frozen=True)
class Request(Generic[Infer]):
    experiment: str
    dataset: str
    settings: Infer
    network: Model
    device: torch.device
    trained_on: Origin
    samples: Dataset
    origin: Origin
    # The splits of the dataset that the model was trained on; None for any other dataset.
    splits: Mapping[str, Dataset] | None
    tasks: Mapping[str, Path]  # the folders of earlier tasks, by role
    folder: Path  # for the outputs
    batches: ResumableBatches  # for all work that grows with the number of samples
    guard: Callable[[], None]
    hooks: Sequence[DatasetHooks] = ()  # those that apply to the dataset
    # The samples after `ModelSettings.measured_steps`, if those differ from `samples`.
    measured: Dataset | None = None

    @property
    def to_score(self) -> list[tuple[str, Dataset]]:
        """The splits by name, most held-out first. An inference dataset has the one split `all`."""
        splits = self.splits or {"all": self.samples}
        return [(name, splits[name]) for name in ("test", "val", "train", "all") if name in splits]

    def held_out_labels(self, fields: Collection[str]) -> ByPosition | None:
        return next(filter(None, (each.held_out_labels(self, fields) for each in self.hooks)), None)

    def unseen_pixels(self, test: Dataset) -> ByPosition | None:
        return next(filter(None, (each.unseen_pixels(self, test) for each in self.hooks)), None)

    def warned(self, warnings: Sequence[str]) -> list[str]:
        """Log warnings about the dataset, and return them as sentences for metrics.json.

        No output may hold the dataset's name, since datasets with other names share the task.
        """
        for text in warnings:
            log.warning("datasets.%s: %s.", self.dataset, text)
        return [f"This dataset: {text}." for text in warnings]

    @contextmanager
    def hdf5(self, path: Path) -> Iterator[h5py.File]:
        """Open a new HDF5 file, which is written atomically."""
        with (
            durable.replacing(path, self.guard) as aside,
            DeferredErrorFile(aside, "x+") as output,
        ):
            try:
                with h5py.File(output, "w") as file:
                    yield file
            finally:
                # Report a failed write, and not the errors that follow from it.
                output.check()

    def outputs(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Run the network on its device, in the configured precision."""
        precision = self.settings.computes_in
        with autocast(self.device, precision):
            found: tuple[torch.Tensor, ...] = self.network(*(x.to(self.device) for x in inputs))
        if precision == "fp16" and not all(each.isfinite().all() for each in found):
            raise LonghaulError(
                f"experiments.{self.experiment}.infer.precision is fp16, which the samples of "
                f"datasets.{self.dataset} overflow. Set it to bf16 or float32."
            )
        return found


def lacks_labels(samples: Dataset, fields: Collection[str]) -> bool:
    """Whether a scan's held-out labels, stored as zeros, may have reached one of the fields."""
    if set(fields) <= {FRAMES, POSITIONS}:
        return False
    return LABELLED in samples.fields and not samples.read(slice(None), [LABELLED])[LABELLED].all()
