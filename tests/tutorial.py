"""What docs/tutorial.md has its reader write, and the scan that they bring."""

import re

import hdf5plugin
import numpy as np
from h5py import File, SoftLink
from scipy.ndimage import gaussian_filter

from tests.project import REPOSITORY

PAGE = (REPOSITORY / "docs" / "tutorial.md").read_text()
DATASET, EXPERIMENT = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
(MODEL,) = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)
SIDE, ENERGY_KEV, DISTANCE_M, PIXEL_M = 32, 9.0, 1.5, 172e-6


def write_scan(path, points=18):
    """A CXI file with positions in metres, a hot pixel under a mask, and bitshuffle."""
    draw = np.random.default_rng(0)
    phase = gaussian_filter(draw.normal(size=(128, 128)), 3)
    phase *= 0.5 / phase.std()
    image = (0.85 + 0.1 * np.tanh(phase)) * np.exp(1j * phase)
    squared = ((np.indices((SIDE, SIDE)) - SIDE // 2) ** 2).sum(axis=0)
    probe = 100 * np.exp(squared * (0.06j - 1 / 40))
    corners = 4 * np.indices((points, points)).reshape(2, -1).T + draw.integers(
        0, 3, (points**2, 2)
    )
    waves = np.stack([probe * image[y : y + SIDE, x : x + SIDE] for y, x in corners])
    counts = np.abs(np.fft.fftshift(np.fft.fft2(waves, norm="ortho"), (1, 2))) ** 2
    frames, mask = draw.poisson(counts).astype("uint32"), np.zeros((SIDE, SIDE), "uint32")
    frames[:, 3, 5], mask[3, 5] = 2**32 - 1, 0x4
    step_m = 1.23984198e-9 / ENERGY_KEV * DISTANCE_M / (SIDE * PIXEL_M)

    path.parent.mkdir(parents=True, exist_ok=True)
    with File(path, "w") as file:
        file["cxi_version"] = 160
        detector = file.create_group("entry_1/instrument_1/detector_1")
        detector.create_dataset("data", data=frames, **hdf5plugin.Bitshuffle())
        detector.update(mask=mask, distance=DISTANCE_M, x_pixel_size=PIXEL_M, y_pixel_size=PIXEL_M)
        source = file.create_group("entry_1/instrument_1/source_1")
        source.update(energy=ENERGY_KEV * 1.602176634e-16, illumination=probe.astype("complex64"))
        metres = np.pad(corners[:, ::-1] * step_m, ((0, 0), (0, 1))) + np.array([1e-3, -3e-4, 0])
        file["entry_1/sample_1/geometry_1/translation"] = metres
        file["entry_1/data_1/data"] = SoftLink(f"{detector.name}/data")
