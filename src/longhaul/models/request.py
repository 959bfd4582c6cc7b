"""What a model's `infer` is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch

from longhaul.errors import LonghaulError
from longhaul.models.settings import InferSettings
from longhaul.models.sweeps import Sweeps
from longhaul.prepare.origin import Origin
from longhaul.shards import Dataset
from longhaul.training.devices import autocast
from longhaul.training.model import Model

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

    def outputs(self, inputs: torch.Tensor, precision: str) -> tuple[torch.Tensor, ...]:
        """The network's, on its device."""
        with autocast(self.device, precision):
            found: tuple[torch.Tensor, ...] = self.network(inputs.to(self.device))
        if precision == "fp16" and not all(each.isfinite().all() for each in found):
            raise LonghaulError(
                f"experiments.{self.experiment}.infer.precision is fp16, which the samples of "
                f"datasets.{self.dataset} overflow. Set it to bf16 or float32."
            )
        return found
