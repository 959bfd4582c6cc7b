"""Measures how much a scan's frames differ from the training frames."""

from dataclasses import dataclass

import numpy as np

from longhaul.models.ptychonn.prediction import accumulate, frames_and_valid
from longhaul.models.ptychonn.settings import ScanInference
from longhaul.models.request import Request
from longhaul.prepare.origin import FLUX_TOLERANCE

MIN_BEAM_SIMILARITY = 0.9


@dataclass(frozen=True)
class DomainShift:
    flux_ratio: float
    gain: float  # the factor applied to its frames
    warnings: list[str]


def measure_shift(request: Request[ScanInference]) -> DomainShift:
    flux_ratio, similarity = _compare_frames(request)
    if request.splits is not None:
        # In a joined dataset, all but the first were scaled to its flux before training.
        is_first = request.origin.detector == request.trained_on.detector
        is_scaled = not is_first and abs(flux_ratio - 1) > FLUX_TOLERANCE
        return DomainShift(flux_ratio, 1 / (flux_ratio or 1) if is_scaled else 1.0, [])
    warnings, gain = request.origin.differences(request.trained_on), 1.0
    if abs(flux_ratio - 1) > FLUX_TOLERANCE:
        if request.settings.match_flux:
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


def _compare_frames(request: Request[ScanInference]) -> tuple[float, float]:
    """Returns the ratio of mean counts, and the cosine similarity of the mean frames' square roots.

    Both use only the pixels that are valid here and in training.
    """
    known, shares, flux = (
        request.network.get_buffer(name).cpu().numpy() for name in ("seen", "shares", "flux")
    )
    counts, seen = np.zeros((2, *known.shape))

    def add(rows: slice) -> None:
        frames, valid = frames_and_valid(request.samples, rows)
        counts[...] += (frames.astype(np.float32).clip(min=0) * valid).sum(axis=0, dtype=np.float64)
        seen[...] += valid.sum(axis=0)

    accumulate(request, "flux", {"counts": counts, "seen": seen}, add)
    ours, theirs = counts * known, seen * known * shares * flux
    if not (ours.any() and theirs.any()):
        return 0.0, 0.0
    similarity = np.sqrt(ours * theirs).sum() / np.sqrt(ours.sum() * theirs.sum())
    return float(ours.sum() / theirs.sum()), float(similarity)
