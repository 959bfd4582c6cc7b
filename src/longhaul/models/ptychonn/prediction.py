"""Running the network over a scan in batches, and stitching as it goes."""

from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np
import torch
from numpy.typing import NDArray

from longhaul.models.ptychonn.canvas import Canvas, Size
from longhaul.models.ptychonn.scoring import Picture, PictureStitcher
from longhaul.models.request import Request
from longhaul.prepare.samples import FRAMES, LABELS
from longhaul.progress import Progress


def measured_batches(request: Request, field: str) -> Iterator[tuple[slice, NDArray[Any]]]:
    count, size = request.origin.measured, request.settings.batch_size
    for start in range(0, count, size):
        rows = slice(start, min(start + size, count))
        yield rows, request.samples.read(rows, [field])[field]


@torch.inference_mode()
def predict(
    request: Request,
    positions: NDArray[np.float64],
    held_out: NDArray[np.bool_],
    gain: float,
    size: Size,
    file: h5py.File,
) -> Picture:
    """Write each frame's amplitude and phase into `file`, and return them stitched.

    Under the held-out frames the picture comes from those alone: it is what gets scored.
    """
    canvas = Canvas.around(positions, size)
    everything, unseen = PictureStitcher(canvas, size), PictureStitcher(canvas, size)
    shape = (len(positions), *request.samples.fields[FRAMES].shape)
    stored = [file.create_dataset(name, shape, np.float32) for name in ("amplitude", "phase")]
    with Progress(f"infer {request.dataset}", len(positions), "frames") as bar:
        for rows, frames in measured_batches(request, FRAMES):
            outputs = request.network(torch.from_numpy(frames).to(request.device).float() * gain)
            amplitude, phase = (output.cpu().numpy() for output in outputs)
            stored[0][rows], stored[1][rows] = amplitude, phase
            everything.add(amplitude, phase, positions[rows])
            some = held_out[rows]
            unseen.add(amplitude[some], phase[some], positions[rows][some])
            bar.advance(len(frames))
    return unseen.picture().where(canvas.covered(positions[held_out], size), everything.picture())


def stitched_labels(request: Request, positions: NDArray[np.float64], size: Size) -> Picture:
    stitcher = PictureStitcher(Canvas.around(positions, size), size)
    for rows, labels in measured_batches(request, LABELS):
        stitcher.add(np.abs(labels), np.angle(labels), positions[rows])
    return stitcher.picture()
