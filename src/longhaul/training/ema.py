"""An exponential moving average (EMA) of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from longhaul.training.model import Model, Weights, running_statistics


class WeightAverage:
    """Averages as torch's `AveragedModel` does with `use_buffers`, without copying the module."""

    def __init__(self, model: Model, decay: float) -> None:
        self._model, self._update = model, get_ema_multi_avg_fn(decay)  # type: ignore[no-untyped-call]
        self._average = {name: each.detach().clone() for name, each in self._live().items()}

    @torch.no_grad()
    def update(self, *, is_first: bool) -> None:
        if is_first:
            self.load_state_dict(self._live())
        else:
            self._update(list(self._average.values()), list(self._live().values()), None)

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Gives the model the averaged weights for a while. Nothing is copied."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def state_dict(self) -> Weights:
        return self._average

    def load_state_dict(self, state: Weights) -> None:
        for name, average in self._average.items():
            average.copy_(state[name])

    def _live(self) -> Weights:
        statistics = running_statistics(self._model).items()
        trained: Weights = {n: p for n, p in self._model.named_parameters() if p.requires_grad}
        return trained | {name: each for name, each in statistics if each.is_floating_point()}

    def _swap(self) -> None:
        for name, live in self._live().items():
            live.data, self._average[name] = self._average[name], live.data
