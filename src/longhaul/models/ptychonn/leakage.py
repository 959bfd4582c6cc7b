"""Finds the pixels of a scan that a model may have seen in training, which metrics must exclude."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn.canvas import Canvas, Size
from longhaul.models.ptychonn.reconstruction import Reconstruction
from longhaul.prepare.samples import POSITIONS
from longhaul.shards import Dataset


def seen_in_training(
    canvas: Canvas, splits: Mapping[str, Dataset], labels: Reconstruction | None, window: Size
) -> NDArray[np.bool_]:
    """Returns the pixels in the window of any frame used for training, validation or the labels."""
    seen = [labels.positions] if labels else []
    seen += [
        split.read(slice(None), [POSITIONS])[POSITIONS]
        for name, split in splits.items()
        if name != "test"
    ]
    # An even-sized window extends one pixel further on one side, and a mirrored patch on the other.
    return canvas.covered(np.concatenate(seen), tuple(n + 1 for n in window))
