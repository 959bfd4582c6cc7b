"""What the trainer asks of a model."""

from collections.abc import Mapping

import torch

from longhaul.shards import Dataset


class Model(torch.nn.Module):
    # The fields of a sample that `loss` reads.
    fields: tuple[str, ...]

    def calibrate(self, train: Dataset) -> None:
        """Measure the training samples once, before the first step, into buffers."""

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The mean loss over the batch's samples."""
        raise NotImplementedError
