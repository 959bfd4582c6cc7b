"""Accumulates gradients over micro-batches, and sums them over the ranks.

The sum is one all-reduce of one flat buffer. Torch's DistributedDataParallel is not used, because
it regroups its buckets after a process's first step: with three ranks or more, a resumed run would
add in another order than an unbroken one. It also needs a backward pass on every rank, and keeps
the running statistics of rank 0 alone.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from longhaul.training.distributed import ProcessGroup


class GradientBuffer:
    """Holds the gradients, the changes of the norm layers' running statistics, and the loss."""

    def __init__(
        self,
        parameters: Sequence[torch.Tensor],
        statistics: Sequence[torch.Tensor],
        device: torch.device,
        *,
        tracks_use: bool,
    ) -> None:
        """With `tracks_use`, a parameter that no rank's loss reached ends with `grad = None`."""
        # A complex view must start at an even offset.
        self.parameters = sorted(parameters, key=lambda each: not each.is_complex())
        tensors = [*self.parameters, *statistics, torch.zeros(())]
        sizes = [each.numel() * (1 + each.is_complex()) for each in tensors]
        self._flat = torch.zeros(sum(sizes), device=device)
        pieces = self._flat.split(sizes)  # type: ignore[no-untyped-call]
        views = [_viewed_as(piece, like) for piece, like in zip(pieces, tensors, strict=True)]
        self._gradients, self.loss = views[: len(parameters)], views[-1]
        self._changes, self._statistics = views[len(parameters) : -1], statistics
        self._tracked: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = []
        # Kept on the CPU, so that no step waits for the GPU to learn it.
        self._uses = np.zeros(len(parameters), np.int32) if tracks_use else None
        for index, parameter in enumerate(self.parameters) if tracks_use else ():
            hook = partial(_mark_used, self._uses, index)
            parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]

    def zero(self, *, is_one_pass: bool) -> None:
        """With one forward pass on one rank, the norm layers update their own statistics."""
        self._flat.zero_()
        if self._uses is not None:
            self._uses[:] = 0
        for parameter, gradient in zip(self.parameters, self._gradients, strict=True):
            if parameter.grad is not gradient:  # An optimizer may have replaced it.
                parameter.grad = gradient
        before = [] if is_one_pass else [values.clone() for values in self._statistics]
        self._tracked = list(zip(self._statistics, before, self._changes, strict=False))

    @property
    def is_attached(self) -> bool:
        """Whether the parameters' gradients still lie in this buffer."""
        return all(p.grad is g for p, g in zip(self.parameters, self._gradients, strict=True))

    def collect_statistics(self, weight: float) -> None:
        """Takes back a micro-batch's update, so that each starts from the same statistics."""
        for values, start, change in self._tracked:
            change.add_(values - start, alpha=weight)
            values.copy_(start)

    def all_reduce(self, ranks: ProcessGroup) -> None:
        ranks.sum(self._flat)
        for values, _, change in self._tracked:
            values.add_(change if values.is_floating_point() else change.round().long())
        if self._uses is not None:
            ranks.sum(torch.from_numpy(self._uses))
            for index in np.flatnonzero(self._uses == 0):
                self.parameters[index].grad = None


def _mark_used(uses: Any, index: int, _: torch.Tensor) -> None:
    uses[index] = 1


def _viewed_as(piece: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    values = torch.view_as_complex(piece.view(-1, 2)) if like.is_complex() else piece
    return values.as_strided(like.shape, like.stride())
