"""Small scans, and a config that takes one through every stage."""

import bz2
import io
import tempfile
import zipfile
from functools import cache
from pathlib import Path

import numpy as np

from longhaul.models.ptychonn.simulation import SimulatedScan


@cache
def simulated(seed=0, grid=(16, 12), step_px=3, frame_px=32, photons=1e6):
    """The members frames (n, rows, columns), positions, object and probe."""
    scan = SimulatedScan(
        name="ptychography",
        grid=grid,
        step_px=step_px,
        frame_px=frame_px,
        photons=photons,
        seed=seed,
    )
    with tempfile.TemporaryDirectory() as folder:
        arrays = {path.stem: np.load(path) for path in scan.write(Path(folder), lambda: None)}
    return arrays | {"frames": arrays["frames"].reshape(-1, frame_px, frame_px)}


def members(**options):
    """As a beamline might save it: the beam in the corner, and positions about zero."""
    scan = simulated(**options)
    return {
        "data": np.fft.ifftshift(scan["frames"], axes=(1, 2)).astype("uint16"),
        "scan": scan["positions"] - 40,
        "probe": scan["probe"],
    }


def npz(arrays):
    stream = io.BytesIO()
    np.savez(stream, **arrays)
    return stream.getvalue()


def packed(arrays):
    return bz2.compress(npz(arrays))


def miniature(source):
    return {
        "datasets": {
            "star": {
                "files": {"scan": source},
                "fields": {
                    "frames": {"file": "scan", "member": "data"},
                    "positions": {"file": "scan", "member": "scan"},
                },
                "prepare": steps(),
                "split": {"by": "region", "test": 0.4, "gap_px": 4, "val": 0.2},
                "samples_per_part": 64,
            }
        },
        "experiments": {
            "star": {
                "dataset": "star",
                "model": {"name": "ptychonn", "width": 2},
                "train": {"epochs": 3, "batch_size": 16, "lr": 1e-3},
                "resources": {"threads": 1},
            }
        },
    }


def steps(count=64, size=16, rows=(0, 0.6)):
    probe = {"file": "scan", "member": "probe"}
    return [
        "fftshift",
        {"reconstruct": {"probe": probe, "rows": list(rows), "passes": 6}},
        {"patches": {"size": size}},
        {"synthesise": {"count": count}},
        {"bin": {"factor": 2}},
    ]


def write_published_layout(folder, lines):
    """Files like the PtychoNN paper's, for a scan of lines × lines points, a line at a time."""
    random = np.random.default_rng(0)
    radius = np.hypot(*(np.mgrid[:256, :256] - 128))
    frames = random.poisson(300 * np.exp(-((radius / 25) ** 2)), (lines, 256, 256)).astype("<f4")
    labels = 0.5 * np.exp(1j * random.uniform(-1, 1, (lines, 64, 64)))

    def write(stream, line):
        # Every frame differs, or a pixel could look dead or stuck.
        header = {"descr": line.dtype.str, "fortran_order": False, "shape": (lines, *line.shape)}
        np.lib.format.write_array_header_1_0(stream, header)
        for number in range(lines):
            stream.write(np.roll(line, (number, number % 6 - 3), axis=(0, 1)).tobytes())

    paths = {"diffraction": folder / "diff.npz", "labels": folder / "labels.npy"}
    with (
        zipfile.ZipFile(
            paths["diffraction"], "w", zipfile.ZIP_DEFLATED, compresslevel=1
        ) as archive,
        archive.open("arr_0.npy", "w", force_zip64=True) as member,
    ):
        write(member, frames)
    with paths["labels"].open("wb") as stream:
        write(stream, labels.astype("<c8"))
    return paths
