"""Tries a user's module on a few samples: can it resume, and can ranks share a micro-batch?"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch.nn.modules.batchnorm import _BatchNorm

from longhaul.errors import LonghaulError
from longhaul.loader.pytree import tree_leaves
from longhaul.training import buffers
from longhaul.training.devices import without_tf32
from longhaul.training.model import Model, Weights
from longhaul.training.seeding import reseed
from longhaul.usercode.seeding import with_rng_check

T = TypeVar("T")

EQUAL_WITHIN = 1e-4
# Not 0, since TorchScript fuses operations after its first calls.
REPEATS_WITHIN = 1e-5
WEIGHT_NOISE = 0.5


@torch.no_grad()
def is_samplewise(model: Model, inputs: Sequence[torch.Tensor], label: str) -> bool:
    """Whether each sample gets the same output alone as in a batch. It leaves the model as it was.

    Raises if the model changes a buffer that ranks do not keep in sync.
    """
    with _restoring(model, inputs[0].device) as before, without_tf32():
        # A layer that starts at zero would hide all that comes before it.
        generator = torch.Generator().manual_seed(0)
        for parameter in model.parameters():
            scale = WEIGHT_NOISE / max(parameter.shape[1:].numel(), 1) ** 0.5
            noise = scale * torch.randn(parameter.shape, generator=generator)
            parameter.add_(noise.to(parameter))
        verdict = all(_outputs_are_independent(model.train(mode), inputs) for mode in (True, False))
        buffers.refuse_changed_buffers(model, before, label)
        return verdict and not buffers.changed_buffers(model, before)


@torch.no_grad()
def is_repeatable(model: Model, loss: Callable[[], Any], device: torch.device) -> bool:
    """Whether the same weights, buffers and seed give the same `loss()` twice, in training mode.

    If not, it depends on something that a checkpoint lacks, such as a counter in an attribute.
    """
    losses = []
    for _ in range(2):
        with _restoring(model.train(), device):
            reseed(device, 0)
            try:
                found = loss()
            except LonghaulError:  # It may need a whole batch. If not, the first step says why.
                return True
            losses.append(torch.zeros(()) if found is None else found.detach().float().cpu())
    return torch.allclose(losses[0], losses[1], REPEATS_WITHIN, 0, equal_nan=True)


@contextmanager
def _restoring(model: Model, device: torch.device) -> Iterator[Weights]:
    """Yields a copy of the buffers, and restores them and the weights afterwards."""
    before = buffers.copy_buffers(model)
    weights = [(each, each.clone()) for each in model.parameters()]
    try:
        yield before
    finally:
        buffers.set_buffers(model, before, device)
        for parameter, original in weights:
            parameter.copy_(original)


def watching_draws(work: Callable[[], T], device: torch.device) -> tuple[T, bool]:
    """The result, and whether `work` drew a random number, on the CPU or on the GPU."""
    on_gpu = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    result, has_drawn = with_rng_check(work)
    return result, has_drawn or not (
        on_gpu is None or on_gpu.equal(torch.cuda.get_rng_state(device))
    )


def _outputs_are_independent(model: Model, inputs: Sequence[torch.Tensor]) -> bool:
    samples = len(inputs[0])
    if samples < 2 or any(isinstance(layer, _BatchNorm) for layer in model.modules()):
        return False

    def outputs(rows: slice) -> list[Any]:
        found = tree_leaves(model(*(each[rows].clone() for each in inputs)))
        return [each.clone() if torch.is_tensor(each) else each for each in found]

    whole, has_drawn = watching_draws(lambda: outputs(slice(None)), inputs[0].device)
    if has_drawn or not all(torch.is_tensor(t) and t.shape[:1] == (samples,) for t in whole):
        return False
    try:
        alone = [outputs(slice(row, row + 1)) for row in range(samples)]
    except LonghaulError:  # It may need several samples.
        return False
    return all(
        len(found) == len(whole) and all(map(_are_close, found, (t[row : row + 1] for t in whole)))
        for row, found in enumerate(alone)
    )


def _are_close(found: torch.Tensor, expected: torch.Tensor) -> bool:
    if found.shape != expected.shape or not (found.is_floating_point() or found.is_complex()):
        return found.equal(expected)
    return bool((found - expected).abs().sum() <= EQUAL_WITHIN * expected.abs().sum())
