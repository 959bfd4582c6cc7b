"""What a model's `infer` is given."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import h5py
import torch

from longhaul import durable
from longhaul.errors import LonghaulError
from longhaul.models.settings import InferSettings
from longhaul.models.sweeps import Sweeps
from longhaul.prepare.origin import Origin
from longhaul.shards import Dataset
from longhaul.shards.hdf5 import Output
from longhaul.training.devices import autocast
from longhaul.training.model import Model

log = logging.getLogger(__name__)

PREDICTIONS, METRICS, FIGURE = "predictions.h5", "metrics.json", "reconstruction.png"
# What a task leaves to look at, when its picture does not explain the measurement.
REJECTED = "rejected.png"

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
    sweeps: Sweeps  # for all work that grows with the number of samples
    guard: Callable[[], None]

    @property
    def to_score(self) -> list[tuple[str, Dataset]]:
        """The splits by name, the fairest first. A further dataset has the one split `all`."""
        splits = self.splits or {"all": self.samples}
        return [(name, splits[name]) for name in ("test", "val", "train", "all") if name in splits]

    def warned(self, doubts: Sequence[str]) -> list[str]:
        """Log each doubt about the dataset, and give the sentences for its metrics.

        Those leave its name out, as all outputs must: a task serves every name that it has.
        """
        for text in doubts:
            log.warning("datasets.%s: %s.", self.dataset, text)
        return [f"This dataset: {text}." for text in doubts]

    @contextmanager
    def hdf5(self, path: Path) -> Iterator[h5py.File]:
        """A new file, which appears whole or not at all."""
        with (
            durable.replacing(path, self.guard) as aside,
            Output(aside, "x+") as output,
        ):
            try:
                with h5py.File(output, "w") as file:
                    yield file
            finally:
                # After a failed write, whatever else goes wrong follows from that.
                output.check()

    def outputs(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The network's, on its device."""
        precision = self.settings.computes_in
        with autocast(self.device, precision):
            found: tuple[torch.Tensor, ...] = self.network(*(x.to(self.device) for x in inputs))
        if precision == "fp16" and not all(each.isfinite().all() for each in found):
            raise LonghaulError(
                f"experiments.{self.experiment}.infer.precision is fp16, which the samples of "
                f"datasets.{self.dataset} overflow. Set it to bf16 or float32."
            )
        return found
