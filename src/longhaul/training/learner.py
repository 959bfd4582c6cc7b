"""One step: cut a batch into micro-batches, deal them to the ranks, and sum what they give.

The sum is one reduction of one flat buffer, and not torch's DistributedDataParallel. That regroups
its gradients after a process's first step, so with three ranks or more a resumed run would add
them in another order than an unbroken one. It also needs a backward pass of every rank, and keeps
the running statistics of rank 0 alone.
"""

import hashlib
import math
import random
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from longhaul.training.adam import Adam
from longhaul.training.devices import autocast
from longhaul.training.model import Model, running_statistics
from longhaul.training.ranks import Ranks
from longhaul.training.settings import TrainSettings

Tensors = Mapping[str, torch.Tensor]


class Learner:
    def __init__(
        self, model: Model, settings: TrainSettings, device: torch.device, ranks: Ranks
    ) -> None:
        self._model, self._settings, self._device, self._ranks = model, settings, device, ranks
        parameters = [p for p in model.to(device).parameters() if p.requires_grad]
        self._scaler = torch.GradScaler(device.type, enabled=settings.precision == "fp16")
        self._statistics = list(running_statistics(model).values())
        # The gradients, the changes of the running statistics, and the loss.
        summed = [*parameters, *self._statistics, torch.zeros(())]
        self._sums = torch.zeros(sum(each.numel() for each in summed), device=device)
        pieces = self._sums.split([each.numel() for each in summed])  # type: ignore[no-untyped-call]
        views = [p.as_strided(t.shape, t.stride()) for p, t in zip(pieces, summed, strict=True)]
        for parameter, view in zip(parameters, views, strict=False):
            parameter.grad = view
        self._optimiser = Adam(parameters, settings.weight_decay)
        self._changes: list[torch.Tensor] = views[len(parameters) : -1]
        self._loss: torch.Tensor = views[-1]
        # The scaler starts when it first scales, and a rank may have no sample in its first step.
        self._scaler.scale(self._loss)

    def micro_batches(self, samples: int) -> int:
        """How many a batch of that many samples is cut into."""
        count = math.ceil(samples / (self._settings.micro_batch_size or samples))
        if self._model.separable:
            return min(math.ceil(count / self._ranks.count) * self._ranks.count, samples)
        return count

    def share(self, samples: int) -> slice:
        """This rank's part of a batch of that many samples."""
        spans = list(self._own_spans(samples).values())
        return slice(spans[0].start, spans[-1].stop) if spans else slice(0, 0)

    def learn(self, share: Tensors, samples: int, step: int, rate: float) -> torch.Tensor:
        """Update the weights. Gives the whole batch's mean loss, which the next call overwrites."""
        self._sums.zero_()
        is_whole = self._ranks.count == self.micro_batches(samples) == 1
        before = [] if is_whole else [values.clone() for values in self._statistics]
        # Every micro-batch starts from the same statistics, whichever rank it falls to.
        statistics = list(zip(self._statistics, before, self._changes, strict=False))
        for loss, weight in self._losses(share, samples, step):
            self._scaler.scale(loss).backward()  # type: ignore[no-untyped-call]
            self._loss += loss.detach()
            for values, start, change in statistics:
                change.add_(values - start, alpha=weight)
                values.copy_(start)
        self._ranks.sum(self._sums)
        for values, _, change in statistics:
            values.add_(change if values.is_floating_point() else change.round().long())
        self._scaler.step(self._optimiser, rate)  # type: ignore[arg-type]
        self._scaler.update()
        return self._loss

    @torch.no_grad()
    def evaluate(self, share: Tensors, samples: int, step: int) -> torch.Tensor:
        """The whole batch's mean loss."""
        total = torch.zeros_like(self._loss)
        for loss, _ in self._losses(share, samples, step):
            total += loss
        self._ranks.sum(total)
        return total

    def state(self) -> dict[str, Any]:
        return {
            "weights": self._model.state_dict(),
            "optimiser": self._optimiser.state,
            "scaler": self._scaler.state_dict(),
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        self._model.load_state_dict(state["weights"])
        self._optimiser.restore(state["optimiser"])
        self._scaler.load_state_dict(state["scaler"])

    def _own_spans(self, samples: int) -> dict[int, slice]:
        count, rank, ranks = self.micro_batches(samples), self._ranks.rank, self._ranks.count
        numbers = range(count * rank // ranks, count * (rank + 1) // ranks)
        return {n: slice(samples * n // count, samples * (n + 1) // count) for n in numbers}

    def _losses(
        self, share: Tensors, samples: int, step: int
    ) -> Iterator[tuple[torch.Tensor, float]]:
        """For each of this rank's micro-batches, its part of the mean loss and of the samples."""
        first = self.share(samples).start
        for number, span in self._own_spans(samples).items():
            batch = {name: t[span.start - first : span.stop - first] for name, t in share.items()}
            reseed(self._device, self._settings.seed, step, number)
            with autocast(self._device, self._settings.precision):
                loss = self._model.loss(batch)
            weight = (span.stop - span.start) / samples
            yield loss.float() * weight, weight


def reseed(device: torch.device, *place: int) -> None:
    """Make all generators follow from a place in the training, so they have no state to save."""
    seed = int.from_bytes(hashlib.sha256(repr(place).encode()).digest()[:8], "little")
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    np.random.seed(divmod(seed, 2**32))
    random.seed(seed)
