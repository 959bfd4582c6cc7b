"""What a model's `infer` is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

import torch

from longhaul.models.settings import InferSettings
from longhaul.models.sweeps import Sweeps
from longhaul.prepare.origin import Origin
from longhaul.shards import Dataset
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
