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
    return entropy + 1 - _soft_dice(log_shares.exp(), truth)


def masked_loss_of(
    name: str, ignore_label: int, logits: torch.Tensor, labels: torch.Tensor
) -> torch.Tensor:
    """As `loss_of`, for `labels` (n, H, W) whose pixels of `ignore_label` do not count.

    Each image is averaged over its own labelled pixels. Averaging over the batch's, as torch's
    `ignore_index` does, would make the loss depend on how a batch is cut for ranks.
    """
    logits, labels = logits.float().contiguous(), labels[:, None]
    counted = (labels != ignore_label).float()
    classes = torch.arange(logits.shape[1], device=logits.device) + (name == "bce")
    truth = (labels == classes[:, None, None]).float()

    def mean(losses: torch.Tensor) -> torch.Tensor:
        return ((losses * counted).sum((2, 3)) / counted.sum((2, 3)).clamp(min=1)).mean()

    if name in ("bce", "multilabel_bce"):
        return mean(binary_cross_entropy_with_logits(logits, truth, reduction="none"))
    log_shares = logits.log_softmax(1)
    entropy = mean(-(truth * log_shares).sum(1, keepdim=True))
    if name == "ssce":
        return entropy
    return entropy + 1 - _soft_dice(log_shares.exp() * counted, truth)


def _soft_dice(probabilities: torch.Tensor, truth: torch.Tensor) -> torch.Tensor:
    common, total = (probabilities * truth).sum((2, 3)), (probabilities + truth).sum((2, 3))
    return ((2 * common + DICE_SMOOTHING) / (total + DICE_SMOOTHING)).mean()
