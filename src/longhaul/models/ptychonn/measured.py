"""Selects the measured frames and the probes that a scan's image is checked against."""

from dataclasses import replace

import numpy as np
import torch

from longhaul.models.ptychonn.checking import Check
from longhaul.models.ptychonn.diffraction import (
    MISSING,
    Frames,
    Indices,
    is_in_corners,
    magnitudes_of,
)
from longhaul.models.ptychonn.prediction import Layout, frames_and_valid
from longhaul.models.ptychonn.search import Search, mean_frame
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.ptychonn.stitching import Picture
from longhaul.models.request import Request
from longhaul.prepare.geometry import Scale
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import FRAMES

# A crop below this fraction of a side is taken to cut the beam out of a whole detector image.
MIN_CROP_FRACTION = 0.25
INTEGRATED_FACTOR, MAX_INTEGRATED_MISFIT = 0.9, 0.5


def check_of(
    request: Request[ScanInference], stitched: tuple[Picture, Picture], layout: Layout
) -> Check:
    """Builds the check, on the frames from before any step that only adapts them to the network."""
    samples = request.measured or request.samples
    rows, columns = samples.fields[FRAMES].shape
    frames = Frames(
        lambda numbers: magnitudes_of(*frames_and_valid(samples, numbers)),
        np.flatnonzero(layout.lit),
        (rows, columns),
        request.device,
    )
    if is_in_corners(mean_frame(frames)[0]):
        # A network trained on user-supplied labels does not need centred frames.
        shifted = frames.read
        frames = replace(frames, read=lambda n: shifted(n).roll((rows // 2, columns // 2), (1, 2)))
    stored = request.origin.probes or request.trained_on.probes or ()
    probes = [each.unpacked() for each in stored if each.shape[1:] == frames.shape]
    positions, batches = layout.positions[layout.lit], request.batches

    trained_region = layout.under(layout.lit & ~layout.held_out)

    def check(frames: Frames) -> Check:
        search = Search.of(frames, positions, batches.stop_if_told, batches.remembered)
        near = search.starting_from(stitched[0].image, layout.canvas)
        guesses = probes or [near.without_probe().probe]
        averaged, integrated = (
            Check(
                request.settings,
                frames,
                positions,
                each,
                layout.canvas,
                trained_region,
                probes,
                guesses,
                search,
                batches,
            )
            for each in stitched
        )
        # Small gradient errors accumulate, so use the integrated phase only if it is clearly
        # better.
        is_better = integrated.misfit < INTEGRATED_FACTOR * min(
            averaged.misfit, MAX_INTEGRATED_MISFIT
        )
        return integrated if is_better else averaged

    # User-supplied labels may have the pixel size of the cropped frames, or of the uncropped ones.
    whole = None if probes else _uncropped(frames, Origin.of(samples.attributes))
    return min(map(check, filter(None, (frames, whole))), key=lambda each: each.misfit)


def _uncropped(frames: Frames, origin: Origin) -> Frames | None:
    """Pads cropped frames back to their raw size, with the padding marked as missing."""
    if len(origin.raw_frame_shape) != 2:
        return None
    scale = Scale(steps=origin.frame_steps)
    fractions = [scale.field_of_view(n, axis) / n for axis, n in enumerate(origin.raw_frame_shape)]
    rows, columns = (
        round(side / fraction) for side, fraction in zip(frames.shape, fractions, strict=True)
    )
    if (rows, columns) == frames.shape or min(fractions) < MIN_CROP_FRACTION:
        return None
    down, across = (
        torch.from_numpy(np.fft.fftfreq(side, 1 / side).round().astype(np.int64))
        for side in frames.shape
    )

    def read(numbers: Indices) -> torch.Tensor:
        padded = torch.full((len(numbers), rows, columns), MISSING)
        padded[:, down[:, None], across] = frames.read(numbers)
        return padded

    return replace(frames, read=read, shape=(rows, columns))
