"""Other iterative solvers. Each takes a scan and a number of passes, and returns an `Estimate`."""

import importlib
import logging
import shutil
import subprocess
import sys
from contextlib import redirect_stderr
from dataclasses import replace
from functools import cache
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from scipy import fft

from benchmarks.epochs import SCRATCH
from longhaul.models.ptychonn import cdtools_engine, pie
from longhaul.models.ptychonn.canvas import Canvas
from longhaul.models.ptychonn.probes import with_counts

PACKAGES, NEEDS = SCRATCH / "solver_peers", Path(__file__).with_suffix(".txt")


def first_probe(scan):
    return with_counts(scan["probe"][np.newaxis].copy(), scan["frames"].sum((1, 2)).mean())


def _estimate(image, canvas, probe, positions):
    start = pie.Estimate.clear(positions.astype(float), probe)
    return replace(start, image=start.canvas.take(image, canvas, 1))


def plain(scan, passes):
    """rPIE in NumPy and SciPy, a frame at a time, at whole pixels that it does not correct.

    This is the solver of longhaul 0.1.0, and runs on one core.
    """
    magnitudes = fft.ifftshift(np.sqrt(scan["frames"], dtype=np.float32), (1, 2))
    probe, canvas = first_probe(scan)[0], Canvas.around(scan["positions"], scan["probe"].shape)
    image, errors = np.ones(canvas.shape, np.complex64), np.zeros(passes)
    windows = canvas.windows(scan["positions"], probe.shape)
    for number in range(passes):
        alpha, step, probe_step = (0.25, 1, 0.5) if number < 0.75 * passes else (1, 0.5, 0.1)
        for frame in np.random.default_rng([0, number]).permutation(len(windows)):
            patch = image[windows[frame]]
            wave = fft.fft2(patch * probe, norm="ortho", overwrite_x=True)
            modulus = np.abs(wave)
            residual = magnitudes[frame] - modulus
            errors[number] += np.square(residual).sum()
            wave *= residual / (modulus + np.float32(1e-9))
            change = fft.ifft2(wave, norm="ortho", overwrite_x=True)
            light = np.square(np.abs(probe))
            update = probe.conj() * change * (step / ((1 - alpha) * light + alpha * light.max()))
            if number >= 2:
                probe += patch.conj() * change * (probe_step / np.abs(patch).max() ** 2)
            patch += update
    return _estimate(image, canvas, probe[np.newaxis], np.floor(scan["positions"] + 0.5))


def cdtools(scan, passes):
    """As `engine: cdtools` runs it."""
    frames, positions = scan["frames"], scan["positions"]
    image, probe, moved = cdtools_engine.solve(
        frames,
        np.ones(frames.shape, bool),
        positions,
        first_probe(scan),
        passes=passes,
        seed=0,
        refine_positions=True,
        device="cpu",
        between_passes=lambda: None,
    )
    return _estimate(image, Canvas.around(positions, frames.shape[1:]), probe, moved)


@cache
def import_ptychi():
    """Installs it without its dependencies, so that it runs on the same torch as the others."""
    installed = PACKAGES / NEEDS.name
    if not installed.exists() or installed.read_bytes() != NEEDS.read_bytes():
        options = ["--quiet", "--no-deps", "--upgrade", "--target", PACKAGES, "-r", NEEDS]
        subprocess.run([sys.executable, "-m", "pip", "install", *options], check=True)
        shutil.copy(NEEDS, installed)
    sys.path.append(str(PACKAGES))
    # torchvision would bring its own torch. Pty-Chi needs it only for a guess that we skip.
    sys.modules["torchvision.transforms"] = SimpleNamespace(GaussianBlur=None)
    logging.getLogger("ptychi").setLevel(logging.ERROR)
    return importlib.import_module("ptychi.api"), importlib.import_module("ptychi.api.task")


def ptychi(scan, passes):
    """LSQML in batches of 16, with position correction. Its rPIE converges more slowly."""
    api, tasks = import_ptychi()
    options = api.LSQMLOptions()
    settings = options.reconstructor_options
    settings.default_device, settings.random_seed = api.Devices.CPU, 0
    settings.num_epochs, settings.batch_size = passes, 16
    options.probe_position_options.optimizable = True
    options.probe_position_options.optimization_plan.start = passes // 5
    # Its positions count from the object's centre.
    half = np.ceil(np.abs(scan["positions"]).max(axis=0)).astype(int) + scan["probe"].shape[0] // 2
    canvas = Canvas(tuple(-half - 8), tuple(2 * half + 16))
    with redirect_stderr(StringIO()):
        task = tasks.PtychographyTask(
            options,
            diffraction_data=scan["frames"],
            object_data=np.ones((1, *canvas.shape), np.complex64),
            probe_data=first_probe(scan)[np.newaxis] / scan["probe"].size ** 0.5,
            probe_position_y_px=scan["positions"][:, 0],
            probe_position_x_px=scan["positions"][:, 1],
        )
        task.run()
    image, probe, positions = (
        task.get_data_to_cpu(name, as_numpy=True) for name in ("object", "probe", "probe_positions")
    )
    # Its transform is not orthonormal.
    return _estimate(image[0], canvas, probe[0] * scan["probe"].size ** 0.5, positions)
