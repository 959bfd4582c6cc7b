"""What a model gives to the ONNX exporter."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import nn

# Tracing takes an axis of length 1 for a constant.
TRACED_BATCH = 2

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Graph:
    """A model's graph takes prepared samples. The exporter puts the steps on frames before it."""

    module: nn.Module  # from the inputs to a tuple of the outputs
    inputs: Shapes  # of one sample
    outputs: tuple[str, ...]
    complex_outputs: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)  # sentences for the user of the file
    takes_valid: bool = False  # the module accepts the frames' mask, as the keyword `valid`
    takes_raw_frames: bool = False
    # If not, it goes through `torch.export`, which refuses what the faster tracer gets wrong.
    is_traceable: bool = False


def examples(shapes: Mapping[str, tuple[int, ...]], batch: int) -> tuple[torch.Tensor, ...]:
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.rand((batch, *shape), generator=generator) for shape in shapes.values())
