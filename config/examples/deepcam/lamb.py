"""LAMB (You et al., ICLR 2020, arXiv:1904.00962): Adam's update, scaled to each layer's norm."""

import torch


class Lamb(torch.optim.Optimizer):
    def __init__(self, params, lr, weight_decay=0.0, betas=(0.9, 0.999), eps=1e-6):
        defaults = {"lr": lr, "weight_decay": weight_decay, "betas": betas, "eps": eps}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, group)

    def _update(self, parameter, group):
        state, (beta_1, beta_2) = self.state[parameter], group["betas"]
        if not state:
            state.update(
                step=0, mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter)
            )
        state["step"] += 1
        mean = state["mean"].lerp_(parameter.grad, 1 - beta_1) / (1 - beta_1 ** state["step"])
        square = state["square"].lerp_(parameter.grad**2, 1 - beta_2) / (
            1 - beta_2 ** state["step"]
        )
        update = mean / (square.sqrt() + group["eps"]) + group["weight_decay"] * parameter
        size, length = parameter.norm(), update.norm()
        # A layer that starts at zero takes Adam's step.
        trust = torch.where((size > 0) & (length > 0), size / length, 1.0)
        parameter.sub_(group["lr"] * trust * update)
