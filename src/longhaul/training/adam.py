"""The default optimizer: AdamW, by torch's fused kernel.

Constructing any `torch.optim.Optimizer` imports `torch._dynamo`, which nearly doubles a job's
start-up time. This class has just the part of that interface which the training step uses.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim.adamw import adamw

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-8


class Adam:
    # GradScaler then sets the two attributes below, and need not wait for the GPU.
    _step_supports_amp_scaling = True
    grad_scale: torch.Tensor
    found_inf: torch.Tensor

    def __init__(self, parameters: Sequence[torch.Tensor], lr: float, weight_decay: float) -> None:
        self._parameters, self._weight_decay = list(parameters), weight_decay
        self.param_groups: list[dict[str, Any]] = [{"params": self._parameters, "lr": lr}]
        self.state = {
            "means": [torch.zeros_like(p) for p in parameters],
            "squares": [torch.zeros_like(p) for p in parameters],
            "steps": [torch.zeros((), dtype=torch.float32, device=p.device) for p in parameters],
        }

    @torch.no_grad()
    def step(self) -> None:
        adamw(
            self._parameters,
            [p.grad for p in self._parameters if p.grad is not None],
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
            lr=self.param_groups[0]["lr"],
            weight_decay=self._weight_decay,
            eps=EPSILON,
            maximize=False,
        )

    def state_dict(self) -> dict[str, list[torch.Tensor]]:
        return self.state

    def load_state_dict(self, state: Mapping[str, Sequence[torch.Tensor]]) -> None:
        for name, tensors in self.state.items():
            for ours, stored in zip(tensors, state[name], strict=True):
                ours.copy_(stored)
