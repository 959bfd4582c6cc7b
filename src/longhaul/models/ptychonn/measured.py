"""The frames and the probes that a scan's picture is checked with."""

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
from longhaul.models.ptychonn.steps import MEASURED
from longhaul.models.ptychonn.stitching import Picture
from longhaul.models.request import Request
from longhaul.prepare.geometry import Scale
from longhaul.prepare.origin import Origin
from longhaul.prepare.samples import FRAMES
from longhaul.shards import Dataset

# A crop to less than this share of a side has cut the beam out of a whole detector.
LEAST_CROP_SHARE = 0.25
INTEGRATED_FACTOR, MOST_INTEGRATED = 0.9, 0.5


def check_of(
    request: Request[ScanInference], stitched: tuple[Picture, Picture], layout: Layout
) -> Check:
    """On the frames as they were before any step that only suits them to the network."""
    samples = Dataset(request.tasks[MEASURED]) if MEASURED in request.tasks else request.samples
    rows, columns = samples.fields[FRAMES].shape
    frames = Frames(
        lambda numbers: magnitudes_of(*frames_and_valid(samples, numbers)),
        np.flatnonzero(layout.lit),
        (rows, columns),
        request.device,
    )
    if is_in_corners(mean_frame(frames)[0]):
        # A network that learnt from given labels had no need of centred frames.
        shifted = frames.read
        frames = replace(frames, read=lambda n: shifted(n).roll((rows // 2, columns // 2), (1, 2)))
    stored = request.origin.probes or request.trained_on.probes or ()
    probes = [each.unpacked() for each in stored if each.shape[1:] == frames.shape]
    positions, sweeps = layout.positions[layout.lit], request.sweeps

    learnt = layout.under(layout.lit & ~layout.held_out)

    def check(frames: Frames) -> Check:
        search = Search.of(frames, positions, sweeps.stop_if_told, sweeps.remembered)
        near = search.starting_from(stitched[0].image, layout.canvas)
        guesses = probes or [near.without_probe().probe]
        averaged, integrated = (
            Check(
                request.settings,
                frames,
                positions,
                each,
                layout.canvas,
                learnt,
                probes,
                guesses,
                search,
                sweeps,
            )
            for each in stitched
        )
        # Small errors in the slopes add up, so their integral has to earn its place.
        is_better = integrated.misfit < INTEGRATED_FACTOR * min(averaged.misfit, MOST_INTEGRATED)
        return integrated if is_better else averaged

    # Labels that were given may be in the pixels of the cropped frames, or of the whole ones.
    whole = None if probes else _uncropped(frames, Origin.of(samples.attributes))
    return min(map(check, filter(None, (frames, whole))), key=lambda each: each.misfit)


def _uncropped(frames: Frames, origin: Origin) -> Frames | None:
    """With what the steps have cut off as missing pixels."""
    if len(origin.raw_frame_shape) != 2:
        return None
    scale = Scale(steps=origin.frame_steps)
    shares = [scale.field_of_view(n, axis) / n for axis, n in enumerate(origin.raw_frame_shape)]
    rows, columns = (round(side / share) for side, share in zip(frames.shape, shares, strict=True))
    if (rows, columns) == frames.shape or min(shares) < LEAST_CROP_SHARE:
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
