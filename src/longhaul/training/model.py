"""What the trainer asks of a model."""

from collections.abc import Mapping, Sequence

import torch
from torch.nn.modules.batchnorm import _NormBase

from longhaul.loader.transforms import Transform
from longhaul.shards import Dataset

# Of a model.pt.
FILE_KIND, FILE_VERSION = "model", 2

Weights = dict[str, torch.Tensor]


class Model(torch.nn.Module):
    # The fields of a sample that `transforms` and `loss` read.
    fields: tuple[str, ...]
    # Whether a sample's loss depends on no other sample and on no random number, as it would with
    # batch norm or dropout. A batch can then be cut anywhere, to suit the number of ranks.
    separable = False

    def calibrate(self, train: Dataset) -> None:
        """Measure the training samples once, before the first step, into persistent buffers.

        It cannot be paused, so it should read a bounded number of them.
        """

    def transforms(self, training: bool) -> Sequence[Transform]:
        """What the loader does to training or validation batches before `loss` sees them.

        They run ahead of the step on another thread, so their only randomness is their `Draws`.
        """
        return ()

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
        """The mean loss over the batch's samples. With mixed precision, it runs under autocast."""
        raise NotImplementedError


def weights_of(model: Model) -> Weights:
    """A copy on the CPU, in the default layout."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
    }


def running_statistics(model: Model) -> Weights:
    """The buffers of its norm layers, which are the only ones that a step may change."""
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if isinstance(module, _NormBase)
        for name, buffer in module.named_buffers(prefix)
    }


def learnt(model: Model) -> Weights:
    """All that training changes, and so nothing that is calibrated."""
    return dict(model.named_parameters()) | running_statistics(model)
