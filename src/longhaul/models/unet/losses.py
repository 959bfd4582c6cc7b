"""The four losses. Each is a mean over samples, in float32."""

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

# In pixels. With it, a class that is rightly absent has a Dice of 1.
DICE_SMOOTHING = 1.0


def loss_of(name: str, logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """`logits` are (n, K, H, W), and `labels` are as the loader's `Labels` gives them."""
    logits = logits.float()
    if name in ("bce", "multilabel_bce"):
        return binary_cross_entropy_with_logits(logits, labels)
    # Torch's own cross-entropy of images has no deterministic kernel for CUDA.
    classes = torch.arange(logits.shape[1], device=logits.device)
    truth = (labels[:, None] == classes[:, None, None]).float()
    log_shares = logits.contiguous().log_softmax(1)
    entropy = -(truth * log_shares).sum(1).mean()
    if name == "ssce":
        return entropy
    shares = log_shares.exp()
    common, total = (shares * truth).sum((2, 3)), (shares + truth).sum((2, 3))
    return entropy + 1 - ((2 * common + DICE_SMOOTHING) / (total + DICE_SMOOTHING)).mean()
