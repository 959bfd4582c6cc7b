"""What goes into a model's graph: its inputs, the steps before the network, and its outputs."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from longhaul import registry
from longhaul.cli.exporting.frames import FrameSteps, can_trace
from longhaul.errors import LonghaulError
from longhaul.importing import import_object
from longhaul.models.graph import Graph
from longhaul.prepare.images import Cast
from longhaul.prepare.samples import FRAMES
from longhaul.trained import TrainedModel
from longhaul.training.model import Model


def graph_of(model: TrainedModel) -> Graph:
    graph = _of_the_network(model)
    inputs, notes = dict(graph.inputs), []
    steps: dict[str, nn.Module] = {name: nn.Identity() for name in inputs}
    if FRAMES in inputs:
        raw_shape = model.origin.raw_frame_shape or inputs[FRAMES]
        frame_steps, note = _frame_steps(model, raw_shape)
        notes.append(note)
        if frame_steps is not None:
            inputs[FRAMES], steps[FRAMES] = raw_shape, frame_steps
    notes += [_prepared(name) for name in inputs if name != FRAMES]
    return replace(
        graph,
        module=_WithSteps(nn.ModuleList(steps.values()), graph),
        inputs=inputs,
        notes=[*notes, *graph.notes],
        takes_raw_frames=isinstance(steps.get(FRAMES), FrameSteps),
    )


def _of_the_network(model: TrainedModel) -> Graph:
    spec, network = registry.model(model.settings.name), model.built()
    if spec.export:
        graph: Graph = import_object(spec.export)(network, model.shapes)
        return graph
    inputs = {name: model.shapes[name] for name in network.input_fields}
    # The built-in networks are tested with the tracer. A plugin's may branch on its values.
    is_traceable = not model.settings.PLUGIN_VERSION
    return Graph(
        _Predicting(network), inputs, spec.outputs, takes_valid=True, is_traceable=is_traceable
    )


class _Predicting(nn.Module):
    def __init__(self, network: Model) -> None:
        super().__init__()
        self.network = network

    def forward(
        self, *inputs: torch.Tensor, valid: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, ...]:
        return self.network.predict_batch(*inputs, valid=valid)


class _WithSteps(nn.Module):
    """Runs each input's steps, and then the network's graph."""

    def __init__(self, steps: nn.ModuleList, graph: Graph) -> None:
        super().__init__()
        self.steps, self.network, self.takes_valid = steps, graph.module, graph.takes_valid

    def forward(self, *inputs: torch.Tensor) -> Any:
        prepared, valid = [], None
        for steps, values in zip(self.steps, inputs, strict=True):
            if isinstance(steps, FrameSteps):
                values, valid = steps(values)
            # A copy, since a module may change its input in place.
            prepared.append(values.clone())
        return self.network(*prepared, valid=valid) if self.takes_valid else self.network(*prepared)


def _frame_steps(model: TrainedModel, shape: tuple[int, ...]) -> tuple[nn.Module | None, str]:
    """The steps on frames as a module, or None if one cannot be traced; and a note for the user."""
    steps = model.frame_steps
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


def _prepared(name: str) -> str:
    return f"It takes PREPARED samples of {name}: the dataset's steps on it are not in the graph."
