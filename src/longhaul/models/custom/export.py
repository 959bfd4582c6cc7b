"""The ONNX graph of a user's module."""

import torch
from torch import nn

from longhaul.errors import LonghaulError
from longhaul.models.custom.losses import named_outputs
from longhaul.models.custom.network import CustomModel
from longhaul.models.graph import TRACED_BATCH, Graph, Shapes, examples


def graph(network: CustomModel, shapes: Shapes) -> Graph:
    if ragged := list(network.collator.axes):
        raise LonghaulError(
            f"The model takes the ragged field {ragged[0]}, and an export needs fixed shapes. Use "
            "torch.onnx.export on load_model(…).network(), with dynamic axes."
        )
    inputs = {name: shapes[name] for name in network.input_fields}
    kept = _per_sample_outputs(network, inputs)
    # ONNX needs unique names, and an output may have the name of an input.
    names = {name: _unused(name, {*inputs, *kept}) if name in inputs else name for name in kept}
    pairs = tuple(names[name] for name, values in kept.items() if values.is_complex())
    notes = [f"{name} is complex: its last axis is (real, imaginary)." for name in pairs]
    module = _RealOutputs(network.module, tuple(kept))
    return Graph(module, inputs, tuple(names.values()), pairs, notes)


class _RealOutputs(nn.Module):
    def __init__(self, network: nn.Module, kept: tuple[str, ...]) -> None:
        super().__init__()
        self.network, self.kept = network, kept

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        outputs = named_outputs(self.network(*inputs), "The model")
        kept = [outputs[name] for name in self.kept]
        return tuple(torch.view_as_real(each) if each.is_complex() else each for each in kept)


@torch.no_grad()
def _per_sample_outputs(network: CustomModel, inputs: Shapes) -> dict[str, torch.Tensor]:
    """Two batch sizes are tried, since another output's length may match one by chance."""
    first, second = (
        network.outputs_of(network(*examples(inputs, batch)), batch)
        for batch in (TRACED_BATCH, TRACED_BATCH + 1)
    )
    return {name: values for name, values in first.items() if name in second}


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_out"
    return name
