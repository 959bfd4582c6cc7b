"""The pixels of a scan that a model may have learnt, and that no score may count."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn.canvas import Canvas, Size
from longhaul.models.ptychonn.reconstruction import Reconstruction
from longhaul.prepare.samples import POSITIONS
from longhaul.shards import Dataset

NOTHING_HELD_OUT = (
    "every pixel of its test frames lies in the window of a frame that trained, so there are no "
    "scores (hold out a wider part of the scan, with a split by region)"
)


def seen_in_training(
    canvas: Canvas, splits: Mapping[str, Dataset], labels: Reconstruction | None, window: Size
) -> NDArray[np.bool_]:
    """Those in the window of a frame that trained, validated or helped to make the labels."""
    seen = [labels.positions] if labels else []
    seen += [
        split.read(slice(None), [POSITIONS])[POSITIONS]
        for name, split in splits.items()
        if name != "test"
    ]
    # A window of an even size reaches a pixel further one way, and a mirrored patch the other.
    return canvas.covered(np.concatenate(seen), tuple(n + 1 for n in window))
