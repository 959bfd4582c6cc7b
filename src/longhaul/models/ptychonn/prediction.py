"""Runs the network over a scan, and stitches its predictions."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from longhaul.models.parallel_batches import in_parallel
from longhaul.models.ptychonn.angles import Mask
from longhaul.models.ptychonn.canvas import Canvas, Size
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.ptychonn.stitching import Picture, Stitcher
from longhaul.models.request import Request
from longhaul.models.resumable_batches import Arrays, Computed
from longhaul.prepare.samples import BLANK, FRAMES, LABELS, MISSING_COUNT, POSITIONS, VALID
from longhaul.shards import Dataset

OUTPUTS = ("amplitude", "phase")
NOTED = (POSITIONS, BLANK, MISSING_COUNT)


@dataclass(frozen=True)
class Layout:
    """Where a scan's measured frames lie in its stitched image."""

    positions: NDArray[np.float64]  # (n, 2)
    lit: Mask  # (n,): those that are not blank
    held_out: Mask  # (n,)
    size: Size  # of the central part of each patch that is stitched

    @cached_property
    def canvas(self) -> Canvas:
        return Canvas.around(self.positions[self.lit], self.size)

    def under(self, frames: Mask) -> Mask:
        return self.canvas.covered(self.positions[frames], self.size)


def frames_and_valid(
    samples: Dataset, rows: slice | NDArray[np.int64]
) -> tuple[NDArray[np.generic], Mask]:
    batch = samples.read(rows, [name for name in (FRAMES, VALID) if name in samples.fields])
    return batch[FRAMES], batch[VALID] if VALID in batch else np.ones(batch[FRAMES].shape, bool)


def accumulate(
    request: Request[ScanInference], name: str, totals: Arrays, add: Callable[[slice], None]
) -> None:
    """Calls `add` on each batch of the measured samples, resumably."""
    count, size = request.origin.measured, request.settings.batch_size
    request.batches.accumulate(name, count, size, totals, add)


@torch.inference_mode()
def predict_batch(
    network: Callable[..., tuple[torch.Tensor, ...]],
    device: torch.device,
    frames: NDArray[np.generic],
    valid: Mask,
    gain: float,
) -> Arrays:
    """Predicts each prepared frame's amplitude and phase. Blank frames give NaN."""
    scaled = torch.from_numpy(frames).to(device).float() * gain
    outputs = [each.cpu().numpy() for each in network(scaled, torch.from_numpy(valid).to(device))]
    for each in outputs:
        each[~valid.any(axis=(1, 2))] = np.nan
    return dict(zip(OUTPUTS, outputs, strict=True))


def predict(request: Request[ScanInference], gain: float) -> Computed:
    """Predicts the measured frames. It keeps their `NOTED` fields too, to read the scan once."""
    samples = request.samples
    names = [name for name in (FRAMES, VALID, *NOTED) if name in samples.fields]

    def make(rows: slice) -> Arrays:
        batch = samples.read(rows, names)
        frames = batch.pop(FRAMES)
        valid = batch.pop(VALID) if VALID in batch else np.ones(frames.shape, bool)
        return {**predict_batch(request.outputs, request.device, frames, valid, gain), **batch}

    count, size = request.origin.measured, request.settings.batch_size
    return request.batches.compute("predictions", count, size, make, in_parallel)


def stitched_predictions(
    request: Request[ScanInference], predicted: Computed, layout: Layout
) -> tuple[Picture, Picture]:
    """Returns the averaged and the integrated image. Under held-out frames, only those are used."""
    unseen, others = (Stitcher(layout.canvas, layout.size) for _ in range(2))

    def add(rows: slice) -> None:
        amplitude, phase = map(predicted.read(rows).__getitem__, OUTPUTS)
        is_known, is_unseen = np.isfinite(phase).all(axis=(1, 2)), layout.held_out[rows]
        for stitcher, some in ((unseen, is_known & is_unseen), (others, is_known & ~is_unseen)):
            stitcher.add(amplitude[some], phase[some], layout.positions[rows][some])

    accumulate(request, "stitching", {"unseen": unseen.sums, "others": others.sums}, add)
    np.copyto(unseen.sums, others.sums, where=unseen.sums[0] == 0)
    return unseen.averaged(), unseen.integrated(keeps_ramp=request.splits is not None)


def stitched_labels(request: Request[ScanInference], layout: Layout) -> Picture:
    stitcher = Stitcher(layout.canvas, layout.size)

    def add(rows: slice) -> None:
        labels = request.samples.read(rows, [LABELS])[LABELS][layout.lit[rows]]
        stitcher.add(np.abs(labels), np.angle(labels), layout.positions[rows][layout.lit[rows]])

    accumulate(request, "labels", {"labels": stitcher.sums}, add)
    return stitcher.averaged()
