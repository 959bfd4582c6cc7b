"""Scores a stitched image against a reference."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn.ambiguities import aligned
from longhaul.models.ptychonn.angles import Mask, wrapped
from longhaul.models.ptychonn.canvas import Canvas, Size
from longhaul.models.ptychonn.reconstruction import Reconstruction
from longhaul.models.ptychonn.stitching import Picture
from longhaul.report.frc import ring_correlation

SCORES = ("phase_mse", "amplitude_mse", "phase_correlation", "phase_variance")


def reference_image(
    whole: Reconstruction, labels: Reconstruction | None, size: Size
) -> NDArray[Any]:
    """Returns the whole scan's reconstruction, aligned to the labels that the network learned from.

    The two are aligned where the labels were made, and never to the network's output.
    """
    if labels is None or len(labels.positions) >= len(whole.positions):
        return whole.image
    region = whole.canvas.covered(labels.positions, size)
    return aligned(whole.image, whole.canvas.take(labels.image, labels.canvas), region)


def reference_picture(
    whole: Reconstruction, labels: Reconstruction | None, canvas: Canvas, size: Size
) -> Picture:
    image = canvas.take(reference_image(whole, labels, size), whole.canvas, np.nan)
    return Picture.of(image, canvas.covered(whole.positions, size))


def with_constant_of(found: Picture, reference: Picture, region: Mask) -> Picture:
    """Returns the reference, with its constant phase fitted to `found` in `region`.

    The frames do not determine that constant. If possible, `region` should hold no scored pixel.
    """
    difference = (found.phase - reference.phase)[region & found.known & reference.known]
    if not difference.size:
        return reference
    constant = np.angle(np.exp(1j * difference).sum(dtype=np.complex128))
    constant += 2 * np.pi * np.round((np.median(difference) - constant) / (2 * np.pi))
    return Picture(reference.amplitude, reference.phase + np.float32(constant))


def scores(found: Picture, reference: Picture, region: Mask) -> dict[str, Any]:
    """Returns error metrics over the region's pixels. A metric that is undefined there is None."""
    region = region & found.known & reference.known
    if not region.any():
        return dict.fromkeys(SCORES) | {"pixels": 0}
    phase, true_phase = (picture.phase[region].astype(np.float64) for picture in (found, reference))
    varies = np.ptp(phase) > 0 and np.ptp(true_phase) > 0
    amplitude_errors = found.amplitude[region].astype(np.float64) - reference.amplitude[region]
    return {
        "phase_mse": float(np.mean(wrapped(phase - true_phase) ** 2)),
        "amplitude_mse": float(np.mean(amplitude_errors**2)),
        "phase_correlation": float(np.corrcoef(phase, true_phase)[0, 1]) if varies else None,
        "phase_variance": float(true_phase.var()),
        "pixels": int(region.sum()),
    }


def resolutions(
    found: Picture, reference: Picture, region: Mask, pixel_size_m: float | None
) -> dict[str, float | None]:
    """Returns the full periods at which the Fourier ring correlation ends, as the report does."""
    periods = {}
    for quantity in ("phase", "amplitude"):
        rings = ring_correlation(getattr(found, quantity), getattr(reference, quantity), region)
        periods[f"{quantity}_resolution_px"] = period = rings.resolution_px if rings else None
        if pixel_size_m:
            periods[f"{quantity}_resolution_m"] = period and period * pixel_size_m
    return periods
