"""AdamW by torch's fused kernel. Its optimiser classes import its compiler, which takes seconds."""

from collections.abc import Mapping, Sequence

import torch
from torch.optim.adamw import adamw

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8


class Adam:
    """The parameters must have their gradients' memory already, and keep it."""

    # GradScaler then sets the two below for a step, and need not wait for the device.
    _step_supports_amp_scaling = True
    grad_scale: torch.Tensor
    found_inf: torch.Tensor

    def __init__(self, parameters: Sequence[torch.Tensor], weight_decay: float) -> None:
        self._parameters, self._weight_decay = list(parameters), weight_decay
        self._gradients = [p.grad for p in parameters if p.grad is not None]
        self.param_groups = [{"params": self._parameters}]  # for GradScaler
        self.state = {
            "means": [torch.zeros_like(p) for p in parameters],
            "squares": [torch.zeros_like(p) for p in parameters],
            "steps": [torch.zeros((), dtype=torch.float32, device=p.device) for p in parameters],
        }

    @torch.no_grad()
    def step(self, rate: float) -> None:
        adamw(
            self._parameters,
            self._gradients,
            self.state["means"],
            self.state["squares"],
            [],
            self.state["steps"],
            fused=True,
            grad_scale=getattr(self, "grad_scale", None),
            found_inf=getattr(self, "found_inf", None),
            amsgrad=False,
            beta1=BETA_1,
            beta2=BETA_2,
            lr=rate,
            weight_decay=self._weight_decay,
            eps=EPSILON,
            maximize=False,
        )

    def restore(self, state: Mapping[str, Sequence[torch.Tensor]]) -> None:
        for name, tensors in self.state.items():
            for ours, stored in zip(tensors, state[name], strict=True):
                ours.copy_(stored)
