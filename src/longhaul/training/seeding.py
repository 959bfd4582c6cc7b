"""Seeds the global random number generators, so that a checkpoint need not hold their state."""

import random

import numpy as np
import torch

from longhaul.usercode.seeding import seed_of


def reseed(device: torch.device, *position: int) -> None:
    """Seeds torch, CUDA, NumPy and Python from a position such as (seed, step, micro-batch)."""
    seed = seed_of(*position)
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed(seed)
    np.random.seed(divmod(seed, 2**32))
    random.seed(seed)
