"""A user's metrics: functions, and classes with torchmetrics' interface.

Rank 0 alone updates them, with each batch's outputs and targets from all ranks. So any metric is
right on any number of ranks, whether or not its state could be merged.
"""

import inspect
import math
import warnings
from collections import namedtuple
from collections.abc import Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.nn import Module

from longhaul.errors import LonghaulError
from longhaul.loader.pytree import tree_leaves, tree_map
from longhaul.training.distributed import ProcessGroup
from longhaul.training.model import LossInputs
from longhaul.training.tensors import plain_state
from longhaul.usercode import running
from longhaul.usercode.seeding import seeded
from longhaul.usercode.settings import Named
from longhaul.usercode.values import describe_array

Scores = dict[str, float | None]
# Copying batches to the CPU waits for the GPU, so it is done only when this much has gathered.
BYTES_KEPT_ON_DEVICE = 2**27


class Metrics:
    def __init__(
        self, specs: Mapping[str, Named], device: torch.device, ranks: ProcessGroup
    ) -> None:
        self._specs, self._device, self._ranks = dict(sorted(specs.items())), device, ranks
        self._recorded: list[LossInputs] = []
        self._functions: dict[str, Any] = {}
        self._objects: dict[str, Any] = {}
        # A function is called once, on the whole split: few metrics are a mean over batches.
        self._batches: list[LossInputs] = []
        self._on_device: list[LossInputs] = []  # the batches after those
        self._bytes_on_device = 0
        for name, spec in self._specs.items() if ranks.is_main else ():
            seeded(partial(self._add, name, spec), 0)

    def __bool__(self) -> bool:
        return bool(self._specs)

    def record(self, inputs: LossInputs) -> LossInputs:
        """A `Model.loss_inputs_hook` that keeps a copy of one micro-batch's output and targets."""
        output, *targets = inputs
        self._recorded.append(
            tree_map(_copied, (dict(output) if isinstance(output, Mapping) else output, *targets))
        )
        return inputs

    def take_recorded(self) -> LossInputs | None:
        """Every rank calls this after a batch. Rank 0 gets the whole batch's output and targets."""
        own, self._recorded = [storable(each) for each in self._recorded], []
        pieces = self._ranks.gather(_moved(own, "cpu") if self._ranks.count > 1 else own)
        if not self._ranks.is_main:
            return None
        if not any(pieces):
            raise LonghaulError("This model gives no output to metrics. Remove train.metrics.")
        return _concatenated([from_storable(piece) for of_a_rank in pieces for piece in of_a_rank])

    @torch.no_grad()
    def update(self, batch: LossInputs) -> None:
        if self._functions:
            self._on_device.append(batch)
            self._bytes_on_device += sum(each.nbytes for each in tree_leaves(batch))
            if self._bytes_on_device > BYTES_KEPT_ON_DEVICE:
                self._move_to_cpu()
        for name, metric in self._objects.items():
            with running.user_errors(self._specs[name].name, partial(_described, batch)):
                # A copy, since one metric may change what the next is given.
                given = tree_map(torch.clone, _moved(batch, self._device))
                is_builtin = type(metric).__module__.startswith("torchmetrics.")
                metric.update(*_aligned(*given) if is_builtin else given)

    @torch.no_grad()
    def compute(self) -> Scores:
        """Every rank calls this at the end of a split, and gets the scores. It resets the state."""
        scores: Scores = {}
        self._move_to_cpu()
        for name, spec in self._specs.items() if self._ranks.is_main else ():
            scores |= dict(_numbers(name, seeded(partial(self._compute, name), 0), spec))
        self._batches = []
        return dict(self._ranks.broadcast(scores))

    def state_dict(self) -> dict[str, Any]:
        if not self._ranks.is_main or not self:
            return {}
        self._move_to_cpu()
        states = {
            name: plain_state(metric.state_dict(), self._specs[name].name)
            for name, metric in self._objects.items()
        }
        return {"objects": states, "batches": [storable(each) for each in self._batches]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not self._ranks.is_main or not self:
            return
        self._batches = [from_storable(each) for each in state["batches"]]
        for name, metric in self._objects.items():
            with running.user_errors(self._specs[name].name):
                metric.load_state_dict(_moved(state["objects"][name], self._device))

    def _move_to_cpu(self) -> None:
        self._batches += [_moved(batch, "cpu") for batch in self._on_device]
        self._on_device, self._bytes_on_device = [], 0

    def _add(self, name: str, spec: Named) -> None:
        target = running.load(spec)
        if not inspect.isclass(target):
            self._functions[name] = partial(target, **spec.params)
            return
        metric = running.build(spec)
        if not hasattr(metric, "update") and callable(metric):
            self._functions[name] = metric
            return
        methods = ("update", "compute", "reset", "state_dict", "load_state_dict")
        if missing := [method for method in methods if not hasattr(metric, method)]:
            raise LonghaulError(
                f"{spec.name} has no method {missing[0]}. Name a function of the output and the "
                "target, or a subclass of torchmetrics.Metric."
            )
        modules: Any = metric.to(self._device).modules() if isinstance(metric, Module) else ()
        for module in modules:
            if hasattr(module, "distributed_available_fn"):
                # Otherwise torchmetrics would wait for the other ranks, and save no state.
                module.distributed_available_fn = lambda: False
                module.persistent(True)
        self._objects[name] = metric

    def _compute(self, name: str) -> Any:
        reference = self._specs[name].name
        if name in self._functions:
            whole = _concatenated(self._batches)
            with running.user_errors(reference, partial(_described, whole)):
                return self._functions[name](*whole)
        with running.user_errors(reference), warnings.catch_warnings():
            if not self._objects[name].state_dict():
                raise LonghaulError(
                    f"{reference} has an empty state_dict, so a resumed run would lose its "
                    "updates. Keep its state in buffers, or use torchmetrics' add_state."
                )
            # torchmetrics does not count a loaded state as an update.
            warnings.filterwarnings("ignore", ".*was called before the ``update`` method")
            result = self._objects[name].compute()
            result = tree_map(lambda x: x.clone() if torch.is_tensor(x) else x, result)
            self._objects[name].reset()
        return result


def _aligned(output: Any, *targets: Any) -> LossInputs:
    """torchmetrics refuses an output of (n, 1) for a target of (n,), which the losses accept."""
    if torch.is_tensor(output) and targets and output.squeeze().shape == targets[0].squeeze().shape:
        output = output.reshape(targets[0].shape) if output.ndim > targets[0].ndim else output
    return output, *targets


def _copied(values: torch.Tensor) -> torch.Tensor:
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return values.detach().to(torch.float32 if is_half else values.dtype, copy=True)


def _moved(tree: Any, device: torch.device | str) -> Any:
    return tree_map(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, tree)


def _concatenated(pieces: Sequence[LossInputs]) -> LossInputs:
    """Along the first axis. A scalar becomes a vector, with an entry for each piece."""

    def concatenate(*tensors: torch.Tensor) -> torch.Tensor:
        if len(shapes := {tuple(each.shape[1:]) for each in tensors}) > 1:
            raise LonghaulError(
                f"train.metrics got samples of the shapes {min(shapes)} and {max(shapes)}, which "
                "cannot be joined. Have the model return one shape."
            )
        return torch.cat([each if each.ndim else each[None] for each in tensors])

    whole: LossInputs = tree_map(concatenate, *pieces)
    return whole


def storable(batch: LossInputs) -> dict[str, Any]:
    """A checkpoint cannot hold the class of a named tuple, so its field names stand in for it."""
    output, *targets = batch
    fields = list(getattr(output, "_fields", ()))
    return {"fields": fields, "output": tuple(output) if fields else output, "targets": targets}


def from_storable(stored: Mapping[str, Any]) -> LossInputs:
    output = stored["output"]
    if stored["fields"]:
        output = _named_tuple(tuple(stored["fields"]))(*output)
    return output, *stored["targets"]


@cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    return namedtuple("Output", fields)


def _described(batch: LossInputs) -> str:
    output, *targets = (", ".join(map(describe_array, tree_leaves(each))) for each in batch)
    return f"It was given an output of {output}, and targets of {', '.join(targets) or 'none'}."


def _numbers(name: str, result: Any, spec: Named) -> Iterator[tuple[str, float | None]]:
    """A dict's values are named `name_key`, and a vector's `name_0`, `name_1` and so on."""
    value = result.squeeze().tolist() if hasattr(result, "tolist") else result
    if isinstance(value, int | float):
        yield name, float(value) if math.isfinite(value) else None
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _numbers(f"{name}_{key}", item, spec)
    else:
        raise LonghaulError(
            f"{spec.name} returned something {running.kind_of(value)}. Return a real number, or a "
            "vector or dict of them."
        )
