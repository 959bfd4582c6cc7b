"""A scan's held-out frames: their labels, which are stored as zeros, and their unseen pixels."""

from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn.canvas import Canvas, Size
from longhaul.models.ptychonn.leakage import seen_in_training
from longhaul.models.ptychonn.reconstruction import FILE, Reconstruction
from longhaul.models.ptychonn.scoring import reference_image
from longhaul.models.ptychonn.steps import RECONSTRUCTION, REFERENCE
from longhaul.models.request import Request
from longhaul.prepare.samples import FRAMES, LABELLED, LABELS, POSITIONS
from longhaul.shards import Dataset

# From positions to their labels.
Cutter = Callable[[NDArray[np.float64]], NDArray[Any]]
TRIED = 8


def lacks_labels(samples: Dataset, fields: Collection[str]) -> bool:
    """Any field but the scan's own may have been made from the labels, by a step."""
    if set(fields) <= {FRAMES, POSITIONS}:
        return False
    return LABELLED in samples.fields and not samples.read(slice(None), [LABELLED])[LABELLED].all()


def unseen_pixels(request: Request[Any], samples: Dataset) -> Cutter | None:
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


def from_reference(request: Request[Any], fields: Collection[str]) -> Cutter | None:
    """Cuts the whole scan's reconstruction; or None, if that is not what the model learned."""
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


def _cutter(canvas: Canvas, image: NDArray[Any], size: Size) -> Cutter:
    return lambda positions: np.stack([image[each] for each in canvas.windows(positions, size)])
