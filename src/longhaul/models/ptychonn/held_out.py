"""Scoring a user's model on a scan's test split, whose labels are stored as zeros."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.hooks import ByPosition
from longhaul.models.ptychonn.canvas import Canvas, Size
from longhaul.models.ptychonn.leakage import seen_in_training
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.models.ptychonn.scoring import reference_image
from longhaul.models.ptychonn.steps import RECONSTRUCTION, REFERENCE
from longhaul.models.request import Request
from longhaul.prepare.samples import FRAMES, LABELS, POSITIONS
from longhaul.shards import Dataset

TRIED = 8


def unseen_pixels(request: Request[Any], samples: Dataset) -> ByPosition | None:
    """For a scan's test split: which pixels of each label lie outside every training window."""
    if not (request.splits and request.origin.detector and LABELS in samples.fields):
        return None
    size, window = (samples.fields[name].shape for name in (LABELS, FRAMES))
    if len(size) != 2 or len(window) != 2:
        return None
    folder = request.tasks.get(RECONSTRUCTION)
    labels = Reconstruction.load(folder / FILE) if folder else None
    canvas = Canvas.around(samples.read(slice(None), [POSITIONS])[POSITIONS], size)
    seen = seen_in_training(
        canvas, request.splits, labels, labels.frame_shape if labels else window
    )
    return _cutter(canvas, ~seen, size)


def from_reference(request: Request[Any], fields: Collection[str]) -> ByPosition | None:
    """Labels cut from the whole scan's reconstruction. None if later steps changed the labels."""
    if set(fields) - {FRAMES, POSITIONS} != {LABELS} or not request.splits:
        return None
    if not {RECONSTRUCTION, REFERENCE} <= request.tasks.keys():
        return None
    part, whole = (
        Reconstruction.load(request.tasks[r] / FILE) for r in (RECONSTRUCTION, REFERENCE)
    )
    train = request.splits["train"]
    # Synthetic samples come last.
    measured = int(np.searchsorted(train.indices, request.origin.measured))
    known = train.read(slice(min(measured, TRIED)), [POSITIONS, LABELS])
    size = known[LABELS].shape[1:]
    if len(size) != 2 or not measured or not part.canvas.holds(known[POSITIONS], size).all():
        return None
    if not np.array_equal(_cutter(part.canvas, part.image, size)(known[POSITIONS]), known[LABELS]):
        return None
    # As PtychoNN is scored by default, the fit leaves out each patch's dim rim.
    centre = tuple(side // 2 for side in part.frame_shape)
    return _cutter(whole.canvas, reference_image(whole, part, centre).astype(np.complex64), size)


def _cutter(canvas: Canvas, image: NDArray[Any], size: Size) -> ByPosition:
    return lambda positions: np.stack([image[each] for each in canvas.windows(positions, size)])
