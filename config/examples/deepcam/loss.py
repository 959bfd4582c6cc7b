import torch
from torch.nn.functional import one_hot


def weighted_cross_entropy(logits, labels, frequencies):
    """Weights each pixel by the inverse square root of its class's frequency, as the paper does.

    It is written out because torch's own `cross_entropy` of images is not deterministic on CUDA.
    """
    weights = torch.tensor(frequencies, device=logits.device) ** -0.5
    truth = one_hot(labels, len(frequencies)) * weights
    return -(truth * logits.float().log_softmax(1).movedim(1, -1)).sum() / truth.sum()
