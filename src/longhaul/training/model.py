"""The interface between a model and the training loop."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.batchnorm import _NormBase

from longhaul.loader.transforms import Transform
from longhaul.shards import Dataset
from longhaul.training.settings import TrainSettings

# The format of model.pt.
FILE_KIND, FILE_VERSION = "model", 2

Weights = dict[str, torch.Tensor]
# What a loss is computed from: the model's output, and then each target.
LossInputs = tuple[Any, ...]


@dataclass(frozen=True)
class Position:
    """Where the training is, for a user's own step. All three count from 0."""

    epoch: int = 0
    step: int = 0  # optimizer updates, over all epochs
    optimizer_idx: int = 0


class Model(torch.nn.Module):
    # The fields of a sample that `transforms` and `loss` read.
    fields: tuple[str, ...]
    # A sample's output depends on no other sample and on no random number, as it would with batch
    # norm or dropout. Several ranks can then share one micro-batch, and exchange their outputs.
    samplewise = False
    # The same holds, and the loss is a plain mean over samples. A batch can then be cut anywhere.
    separable = False
    # `loss` is called once for each optimizer, and reads `position.optimizer_idx`.
    has_loss_per_optimizer = False

    # The training step sets these two before it calls `loss`.
    position = Position()
    loss_inputs_hook: Callable[[LossInputs], LossInputs] | None = None

    def set_up(
        self, train: Dataset, settings: TrainSettings, device: torch.device, ranks: int
    ) -> None:
        """Called on every rank of every attempt, before any weights are loaded."""

    def calibrate(self, train: Dataset) -> None:
        """Measures the training samples once, before the first step, into persistent buffers.

        It cannot be preempted, so it should read a bounded number of them.
        """

    def transforms(self, training: bool) -> Sequence[Transform]:
        """What the loader does to training or validation batches before `loss` sees them.

        They run ahead of the step on another thread, so their only randomness is their `Draws`.
        """
        return ()

    def loss(self, batch: Mapping[str, torch.Tensor]) -> torch.Tensor | None:
        """The batch's loss. With mixed precision, it runs under autocast.

        Only a model with a loss per optimizer may return None, which skips that optimizer.
        """
        raise NotImplementedError

    @property
    def input_fields(self) -> tuple[str, ...]:
        """The fields that `predict_batch` takes."""
        return self.fields[:1]

    def predict_batch(
        self, *inputs: torch.Tensor, valid: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        """The outputs for `predict` and ONNX. `valid` masks the measured pixels of frames."""
        outputs = self(*inputs)
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def unwrapped(self) -> torch.nn.Module:
        """The module that users get from `TrainedModel.network()`."""
        return self

    def loss_inputs(self, output: Any, *targets: Any) -> LossInputs:
        """`loss` passes its output and targets through this, so that metrics can see them."""
        inputs = (output, *targets)
        return self.loss_inputs_hook(inputs) if self.loss_inputs_hook else inputs


def weights_of(model: Model) -> Weights:
    """A copy on the CPU, in the default layout."""
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in model.state_dict().items()
    }


def running_statistics(model: Model) -> Weights:
    """The buffers of the norm layers. These are the only buffers that ranks keep in sync."""
    return {
        name: buffer
        for prefix, module in model.named_modules()
        if isinstance(module, _NormBase)
        for name, buffer in module.named_buffers(prefix)
    }


def trained_tensors(model: Model) -> Weights:
    """The parameters and the running statistics, without the buffers that are calibrated."""
    return dict(model.named_parameters()) | running_statistics(model)
