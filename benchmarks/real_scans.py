"""Two scans of real objects, each with the recipe of config/examples/siemens_star.yaml."""

import bz2
import io

import numpy as np
import yaml

from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.simulation import measure
from tests.project import REAL_DATA, REPOSITORY, Project

NAME = "siemens_star"
STAR = REAL_DATA / "ptychography" / "siemens-star-small.npz.bz2"
RUN_1084 = REAL_DATA / "ptychography" / "Run1084_recon3_postPC.npz"
PHOTONS = 1e6


def measured_star():
    """Its frames, centred; its positions; and its first guess of the probe."""
    with np.load(io.BytesIO(bz2.decompress(STAR.read_bytes()))) as scan:
        frames, positions, probe = (scan[name].squeeze() for name in ("data", "scan", "probe"))
    frames = np.fft.fftshift(frames, (1, 2))
    return {"frames": frames, "positions": positions.astype(float), "probe": probe}


def example(path):
    config = yaml.safe_load((REPOSITORY / "config/examples/siemens_star.yaml").read_text())
    config["datasets"][NAME]["files"]["scan"] = {"path": str(path)}
    return config


def star(folder):
    return Project.create(folder, example(STAR))


def run_1084(folder):
    """Frames of 64×64 from its object and probe, at every third position, so 363 in all."""
    with np.load(RUN_1084) as real:
        image, probe = real["objectGuess"], real["probeGuess"]
        positions = np.column_stack([real["ycoords"], real["xcoords"]])[::3].round()
    probe = probe * np.sqrt(PHOTONS / np.sum(np.abs(probe) ** 2))
    windows = Canvas((0, 0), image.shape).windows(positions, probe.shape)
    random = np.random.default_rng(0)
    frames = np.array([measure(image[window], probe, random) for window in windows], np.float32)
    np.savez(folder / "scan.npz", data=frames, scan=positions, probe=probe)

    config = example(folder / "scan.npz")
    dataset = config["datasets"][NAME]
    dataset["prepare"] = [s for s in dataset["prepare"] if s != "fftshift" and "crop" not in s]
    dataset["split"]["gap_px"] = 16
    return Project.create(folder, config)


def steps_of(project):
    config = yaml.safe_load((project.folder / "config" / "config.yaml").read_text())
    return config["datasets"][NAME]["prepare"]


def without_synthesis(project):
    """The setting that leaves the measured frames alone, with labels of their size."""
    steps = [step for step in steps_of(project) if "synthesise" not in step]
    steps = [{"patches": {"size": 64}} if "patches" in step else step for step in steps]
    return {f"datasets.{NAME}.prepare": steps}
