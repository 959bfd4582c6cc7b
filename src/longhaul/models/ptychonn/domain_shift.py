"""Measures how much a scan's frames differ from the training frames."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn.angles import Mask
from longhaul.models.ptychonn.prediction import frames_and_valid
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.request import Request
from longhaul.prepare.origin import FLUX_TOLERANCE
from longhaul.prepare.samples import FRAMES
from longhaul.training.model import Model

MIN_BEAM_SIMILARITY = 0.9
# They give the flux to about 1%, without a pass over the whole scan before its predictions.
SAMPLED_FRAMES = 1024


@dataclass(frozen=True)
class DomainShift:
    flux_ratio: float
    gain: float  # the factor applied to its frames
    warnings: list[str]


def measure_shift(request: Request[ScanInference]) -> DomainShift:
    flux_ratio, similarity = compare_frames(request.network, _sampled(request))
    if request.splits is not None:
        # In a joined dataset, all but the first were scaled to its flux before training.
        is_first = request.origin.detector == request.trained_on.detector
        is_scaled = not is_first and abs(flux_ratio - 1) > FLUX_TOLERANCE
        return DomainShift(flux_ratio, 1 / (flux_ratio or 1) if is_scaled else 1.0, [])
    shift = shift_of(flux_ratio, similarity, match_flux=request.settings.match_flux)
    return replace(shift, warnings=request.origin.differences(request.trained_on) + shift.warnings)


def shift_of(flux_ratio: float, similarity: float, *, match_flux: bool) -> DomainShift:
    """Returns the shift of a new scan, from what `compare_frames` has found."""
    warnings, gain = [], 1.0
    if abs(flux_ratio - 1) > FLUX_TOLERANCE:
        if match_flux:
            gain = 1 / (flux_ratio or 1)
        else:
            warnings.append(
                f"its flux is {flux_ratio:.3g} times that in training (infer.match_flux scales it)"
            )
    if similarity < MIN_BEAM_SIMILARITY:
        warnings.append(
            f"its mean frame is unlike that in training (similarity {similarity:.2f}): the beam "
            "has moved or changed, or the frames are centred in another way"
        )
    return DomainShift(flux_ratio, gain, warnings)


def _sampled(request: Request[ScanInference]) -> NDArray[np.float64]:
    """Returns the `frame_totals` of frames spread at random over the scan, or of a small scan."""
    count = request.origin.measured
    chosen = np.sort(np.random.default_rng(count).permutation(count)[:SAMPLED_FRAMES])
    totals = np.zeros((2, *request.samples.fields[FRAMES].shape))

    def add(rows: slice) -> None:
        totals[...] += frame_totals(*frames_and_valid(request.samples, chosen[rows]))

    size = request.settings.batch_size
    request.batches.accumulate("flux", len(chosen), size, {"totals": totals}, add)
    return totals


def frame_totals(frames: NDArray[np.generic], valid: Mask) -> NDArray[np.float64]:
    """Returns (2, rows, columns): each pixel's counts, and in how many frames it is valid."""
    counts = (frames.astype(np.float32).clip(min=0) * valid).sum(axis=0, dtype=np.float64)
    return np.stack([counts, valid.sum(axis=0)])


def compare_frames(network: Model, totals: NDArray[np.float64]) -> tuple[float, float]:
    """Returns the ratio of mean counts, and the cosine similarity of the mean frames' square roots.

    Both use only the pixels that are valid here and in training.
    """
    known, shares, flux = (
        network.get_buffer(name).cpu().numpy() for name in ("seen", "shares", "flux")
    )
    counts, seen = totals
    ours, theirs = counts * known, seen * known * shares * flux
    if not (ours.any() and theirs.any()):
        return 0.0, 0.0
    similarity = np.sqrt(ours * theirs).sum() / np.sqrt(ours.sum() * theirs.sum())
    return float(ours.sum() / theirs.sum()), float(similarity)
