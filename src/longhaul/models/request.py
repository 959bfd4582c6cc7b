"""What a model's `infer` is given."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from longhaul.models.settings import InferSettings
from longhaul.models.sweeps import Sweeps
from longhaul.prepare.origin import Origin
from longhaul.shards import Dataset
from longhaul.training.model import Model


@dataclass(frozen=True)
class Request:
    experiment: str
    dataset: str
    settings: InferSettings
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
