"""Writes TIFF images that ImageJ opens with the right pixel size."""

import io
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray


def write_tiff(path: Path, image: NDArray[Any], pixel_size_m: float | None) -> None:
    """Writes unscaled float32 values. The pixel size is metadata; no scale bar is drawn."""
    per_um = 1e-6 / pixel_size_m if pixel_size_m else None
    # Writing straight to a file, tifffile misses a full disk in the last few kilobytes.
    content = io.BytesIO()
    tifffile.imwrite(
        content,
        image.astype(np.float32),
        imagej=True,
        resolution=(per_um, per_um) if per_um else None,
        metadata={"unit": "um"} if per_um else {},
    )
    path.write_bytes(content.getbuffer())
