"""Converts stored images and masks to the network's inputs, for training and inference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.errors import LonghaulError
from longhaul.loader.transforms import Normalise
from longhaul.models.unet.settings import IGNORED
from longhaul.prepare.samples import IMAGE, LABEL, MEMBER, Batch
from longhaul.prepare.segmentation import member_names

WHITE = 255


def one_sample(batch: Batch, row: int) -> Batch:
    """One sample as a batch of plain arrays, even if its fields are ragged."""
    return {name: values[row][np.newaxis] for name, values in batch.items()}


def normalised(images: NDArray[Any], method: str) -> NDArray[np.float32]:
    """(n, H, W) or (n, C, H, W) → (n, C, H, W). 16-bit images are scaled to the 8-bit range."""
    images = images.reshape(len(images), -1, *images.shape[-2:])
    if images.dtype.kind == "f" and not np.isfinite(images).all():
        raise LonghaulError("An image holds NaN or infinity. Replace those values.")
    if images.dtype.type is np.uint16:
        images = images / np.float32(257)
    return np.asarray(Normalise(method)({IMAGE: images})[IMAGE])


def class_indices(
    batch: Batch, num_classes: int, ignore_label: int | None = None
) -> NDArray[np.uint8]:
    """The batch's masks as (n, H, W), with `IGNORED` where they hold `ignore_label`.

    With two classes, a mask may hold 255 in place of 1.
    """
    masks = batch[LABEL].reshape(-1, *batch[LABEL].shape[-2:])
    indices = np.empty(masks.shape, np.uint8)
    for row, mask in enumerate(masks):
        if ignore_label is not None:
            is_ignored = mask == ignore_label
            mask = np.where(is_ignored, 0, mask)
        if num_classes == 2 and mask.max() == WHITE and not (mask == 1).any():
            mask = np.where(mask == WHITE, 1, mask)
        indices[row] = mask.clip(0, num_classes - 1)
        if (wrong := mask[indices[row] != mask]).size:
            of = f"The mask of {member_names(batch)[row]}" if MEMBER in batch else "A mask"
            raise LonghaulError(
                f"{of} holds {wrong[0]}, and with model.num_classes: {num_classes} the classes "
                f"are 0 to {num_classes - 1}. Raise num_classes, name each class's value in "
                "a classes step, or set model.ignore_label."
            )
        if ignore_label is not None:
            indices[row][is_ignored] = IGNORED
    return indices
