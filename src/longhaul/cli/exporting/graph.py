"""What goes into a model's graph: its inputs, the steps before the network, and its outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from longhaul.cli.exporting.frames import FrameSteps, can_trace
from longhaul.cli.exporting.images import Segmenting
from longhaul.config.dataset import Recipe
from longhaul.errors import LonghaulError
from longhaul.models.own.losses import named_outputs
from longhaul.models.own.network import OwnNetwork
from longhaul.models.ptychonn.network import PtychoNN
from longhaul.models.unet.network import CLASSES, CONFIDENCE, UNet
from longhaul.prepare.images import Cast
from longhaul.prepare.samples import FRAMES, IMAGE
from longhaul.prepare.step import describe
from longhaul.trained import TrainedModel

# Torch takes an axis of 1 for fixed.
TRACED_BATCH = 2

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Graph:
    module: nn.Module  # from the inputs to a tuple of the outputs
    inputs: Shapes  # of one sample
    outputs: tuple[str, ...]
    takes_raw_frames: bool = False
    complex_outputs: tuple[str, ...] = ()
    notes: list[str] = field(default_factory=list)  # what its user has to know, in sentences
    is_built_in: bool = True


def graph_of(model: TrainedModel) -> Graph:
    network = model.built()
    if isinstance(network, UNet):
        return _of_unet(network, model.shapes[IMAGE])
    fields = network.inputs if isinstance(network, OwnNetwork) else network.fields[:1]
    inputs, notes = {name: model.shapes[name] for name in fields}, []
    steps: dict[str, nn.Module] = {name: nn.Identity() for name in fields}
    if FRAMES in fields:
        raw_shape = model.origin.raw_frame_shape or inputs[FRAMES]
        frame_steps, note = _frame_steps(model, raw_shape)
        notes.append(note)
        if frame_steps is not None:
            inputs[FRAMES], steps[FRAMES] = raw_shape, frame_steps
    notes += [_prepared(name) for name in fields if name != FRAMES]
    chain = nn.ModuleList(steps.values())
    takes_raw_frames = isinstance(steps.get(FRAMES), FrameSteps)
    if not isinstance(network, OwnNetwork):
        module = _Chained(chain, network, ("output_0", "output_1"))
        return Graph(module, inputs, ("amplitude", "phase"), takes_raw_frames, (), notes)

    kept = _own_outputs(network)
    # A graph has one name for one thing, and an output may be called as an input is.
    names = {name: _unused(name, {*inputs, *kept}) if name in inputs else name for name in kept}
    pairs = tuple(names[name] for name, values in kept.items() if values.is_complex())
    notes += [f"{name} is complex: its last axis is (real, imaginary)." for name in pairs]
    module = _Chained(chain, network.module, tuple(kept))
    return Graph(
        module, inputs, tuple(names.values()), takes_raw_frames, pairs, notes, is_built_in=False
    )


def examples(shapes: Mapping[str, tuple[int, ...]], batch: int) -> tuple[torch.Tensor, ...]:
    draws = torch.Generator().manual_seed(0)
    return tuple(torch.rand((batch, *shape), generator=draws) for shape in shapes.values())


class _Chained(nn.Module):
    def __init__(self, steps: nn.ModuleList, network: nn.Module, kept: tuple[str, ...]) -> None:
        super().__init__()
        self.steps, self.network, self.kept = steps, network, kept

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # Copies, since a module may change what it is given.
        prepared, valid = [], None
        for steps, values in zip(self.steps, inputs, strict=True):
            if isinstance(steps, FrameSteps):
                values, valid = steps(values)
            prepared.append(values.clone())
        if isinstance(self.network, PtychoNN) and valid is not None:
            return self.network.predicted(prepared[0], valid)
        outputs = named_outputs(self.network(*prepared), "The model")
        kept = [outputs[name] for name in self.kept]
        return tuple(torch.view_as_real(each) if each.is_complex() else each for each in kept)


def _frame_steps(model: TrainedModel, shape: tuple[int, ...]) -> tuple[nn.Module | None, str]:
    """Them as a module, if all can be traced, and a note that says so."""
    steps = Recipe.model_validate({"prepare": model.origin.frame_steps}).frame_steps
    left = [step for step in steps if not can_trace(step)]
    if left and isinstance(left[-1], Cast):
        raise LonghaulError("It takes complex frames, and a graph's inputs are real. Use predict.")
    listed = ", ".join(step.step for step in steps)
    if steps and not model.origin.raw_frame_shape:
        return None, (
            "It takes PREPARED frames, since it learnt from a probe alone and the size of a raw "
            f"one is not known. Run all the steps first: {listed}."
        )
    if left:
        return None, (
            f"It takes PREPARED frames, not raw ones: the step {left[-1].step} cannot go into a "
            f"graph. Run all the steps first: {listed}."
        )
    note = f"It takes raw frames, and runs: {listed}." if steps else "It takes raw frames."
    return FrameSteps(steps, shape, model.detector), note


def _of_unet(network: UNet, shape: tuple[int | None, ...]) -> Graph:
    rows, columns = shape[-2:]
    image = (rows, columns) if rows and columns else network.settings.image_shape
    notes = [
        _prepared(IMAGE),
        f"Normalising and tiling are in the graph, for images of {describe(image)}.",
    ]
    if network.settings.normalise != "standard_score":
        notes.append("Divide 16-bit images by 257 first.")
    inputs: Shapes = {IMAGE: (network.channels, *image) if len(shape) == 3 else image}
    return Graph(Segmenting(network, image), inputs, (CLASSES, CONFIDENCE), notes=notes)


@torch.no_grad()
def _own_outputs(network: OwnNetwork) -> dict[str, Any]:
    """Those with a row for each sample. In one batch alone, another could have that by chance."""
    shapes = {name: network.shapes[name] for name in network.inputs}
    first, second = (
        network.outputs_of(network(*examples(shapes, batch)), batch)
        for batch in (TRACED_BATCH, TRACED_BATCH + 1)
    )
    return {name: values for name, values in first.items() if name in second}


def _prepared(name: str) -> str:
    return f"It takes PREPARED samples of {name}: the dataset's steps on it are not in the graph."


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_out"
    return name
