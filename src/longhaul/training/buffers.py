"""Model state that the gradients do not cover: saving it, and checking that ranks agree on it."""

from collections.abc import Mapping

import torch

from longhaul.errors import LonghaulError
from longhaul.training.distributed import ProcessGroup
from longhaul.training.model import Model, Weights, running_statistics

# Nodes with different processors may round an optimizer's update differently.
RANKS_AGREE_WITHIN = 1e-3


def copy_buffers(module: torch.nn.Module) -> Weights:
    return {name: buffer.clone() for name, buffer in module.named_buffers()}


def changed_buffers(module: torch.nn.Module, before: Mapping[str, torch.Tensor]) -> set[str]:
    """By value, since an update through `.data` leaves no other trace."""
    return {
        name
        for name, now in module.named_buffers()
        if (was := before.get(name)) is None
        or now.shape != was.shape
        or not ((now == was) | (was != was)).all()
    }


def set_buffers(model: Model, buffers: Mapping[str, torch.Tensor], device: torch.device) -> None:
    modules = dict(model.named_modules())
    for name, values in buffers.items():
        owner, _, attribute = name.rpartition(".")
        current = getattr(modules[owner], attribute, None)
        if torch.is_tensor(current) and current.shape == values.shape and current.is_contiguous():
            current.detach().copy_(values)
        elif hasattr(modules[owner], attribute):
            setattr(modules[owner], attribute, values.to(device))


def non_persistent_buffers(model: Model) -> Weights:
    """`state_dict` leaves these out, but a model may still change them as it trains."""
    saved = model.state_dict()
    return {name: buffer for name, buffer in model.named_buffers() if name not in saved}


def refuse_changed_buffers(model: Model, before: Mapping[str, torch.Tensor], label: str) -> None:
    """For distributed training, where only the norm layers' buffers are kept in sync."""
    if changed := changed_buffers(model, before) - running_statistics(model).keys():
        raise LonghaulError(
            f"{label} changes its buffer {min(changed)} as it trains. Each rank would do so for "
            "itself, with any micro_batch_size, so the result would depend on the ranks and on "
            "any stop. Train it on one rank."
        )


class UnsyncedState:
    """Watches what ranks never exchange: frozen parameters, and buffers outside norm layers.

    A step that changes them, such as a teacher's moving average, does so once for each of its
    rank's micro-batches. The ranks may then agree with each other, and not with a single one.
    """

    def __init__(self, model: Model, label: str) -> None:
        self._model, self._label = model, label
        self._buffers, self._sums = copy_buffers(model), self._frozen_sums()

    def refuse_changes(self) -> None:
        refuse_changed_buffers(self._model, self._buffers, self._label)
        for name, total in self._frozen_sums().items():
            if name in self._sums and not total.allclose(self._sums[name], 0, 0, equal_nan=True):
                raise LonghaulError(
                    f"{self._label} changes its frozen weight {name} as it trains, so the result "
                    "would depend on the number of ranks. Train it on one rank."
                )

    def _frozen_sums(self) -> Weights:
        """Sums and not copies, since most of a large model may be frozen."""
        frozen = {name: p for name, p in self._model.named_parameters() if not p.requires_grad}
        return {name: each.abs().sum(dtype=torch.float64) for name, each in frozen.items()}


@torch.no_grad()
def refuse_diverged_ranks(model: Model, ranks: ProcessGroup, label: str) -> None:
    """Every rank calls this. It notices a forward pass that edits weights, as `max_norm` does."""
    names, parameters = zip(*model.named_parameters(), strict=True)
    own = torch.stack([each.abs().sum(dtype=torch.float64) for each in parameters]).cpu()
    agree = torch.isclose(own, ranks.broadcast(own), rtol=RANKS_AGREE_WITHIN, equal_nan=True)
    if not agree.all():
        raise LonghaulError(
            f"{label} changes its weight {names[int(agree.int().argmin())]} outside the "
            "optimizer, and the ranks no longer agree on it. Train it on one rank."
        )
