"""Comparing a stitched image with a reference."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from longhaul.models.ptychonn.ambiguities import aligned
from longhaul.models.ptychonn.canvas import Canvas, Size, Stitcher
from longhaul.models.ptychonn.reconstruction import Reconstruction


@dataclass(frozen=True)
class Picture:
    """Both (rows, columns), with NaN where nothing is known."""

    amplitude: NDArray[np.float32]
    phase: NDArray[np.float32]

    def where(self, mask: NDArray[np.bool_], other: "Picture") -> "Picture":
        """This picture under the mask, and the other elsewhere."""
        return Picture(
            np.where(mask, self.amplitude, other.amplitude), np.where(mask, self.phase, other.phase)
        )


class PictureStitcher:
    def __init__(self, canvas: Canvas, size: Size) -> None:
        self._amplitude, self._phase = Stitcher(canvas, size), Stitcher(canvas, size)

    def totals(self, prefix: str) -> dict[str, NDArray[Any]]:
        return self._amplitude.totals(f"{prefix}_amplitude") | self._phase.totals(f"{prefix}_phase")

    def add(self, amplitude: NDArray[Any], phase: NDArray[Any], positions: NDArray[Any]) -> None:
        self._amplitude.add(amplitude, positions)
        self._phase.add(phase, positions)

    def picture(self) -> Picture:
        return Picture(self._amplitude.image(), self._phase.image())


def reference_image(
    whole: Reconstruction, labels: Reconstruction | None, size: Size
) -> NDArray[Any]:
    """The whole scan's reconstruction, on the scale that the network learned from its labels.

    The two are fitted to each other where the labels were made, never to the network's output.
    """
    if labels is None or len(labels.positions) >= len(whole.positions):
        return whole.image
    region = whole.canvas.covered(labels.positions, size)
    return aligned(whole.image, whole.canvas.take(labels.image, labels.canvas), region)


def reference_picture(
    whole: Reconstruction, labels: Reconstruction | None, canvas: Canvas, size: Size
) -> Picture:
    image = reference_image(whole, labels, size)
    image = np.where(
        canvas.covered(whole.positions, size), canvas.take(image, whole.canvas), np.nan
    )
    return Picture(np.abs(image).astype(np.float32), np.angle(image).astype(np.float32))


def scores(found: Picture, reference: Picture, region: NDArray[np.bool_]) -> dict[str, Any]:
    """Errors over the region's pixels. A figure that has no meaning there is None."""
    if not region.any():
        return {"pixels": 0}
    phase, true_phase = (picture.phase[region].astype(np.float64) for picture in (found, reference))
    varies = np.ptp(phase) > 0 and np.ptp(true_phase) > 0
    amplitude_errors = found.amplitude[region].astype(np.float64) - reference.amplitude[region]
    return {
        "phase_mse": float(np.mean((phase - true_phase) ** 2)),
        "amplitude_mse": float(np.mean(amplitude_errors**2)),
        "phase_correlation": float(np.corrcoef(phase, true_phase)[0, 1]) if varies else None,
        "phase_variance": float(true_phase.var()),
        "pixels": int(region.sum()),
    }
